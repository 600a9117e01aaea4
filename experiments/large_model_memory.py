"""Memory per device of a gradient step on a model of Qwen3-8B's shape, sharded over 8 devices.

python experiments/large_model_memory.py

Nothing is allocated. The figures are the CPU compiler's, so an accelerator's will differ somewhat.
"""

from dataclasses import replace

import jax
import numpy as np
from random_model import CONFIGS

from mtrl_jax import Batch, Objective
from mtrl_jax.algorithms.packing import pack
from mtrl_jax.model.config import read_config
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import initial_weights, split_trainable
from mtrl_jax.records import Sample
from mtrl_jax.training.passes import ACCELERATOR_TILING
from mtrl_jax.training.rows import add_row_gradient, empty_totals, empty_trunk, pad_row, pad_targets

ROW, TRUNK = 4096, 8192


def gigabytes_per_device(lora_rank):
    config = replace(
        read_config(CONFIGS["qwen3-8b"]), dtype="bfloat16", remat=True, lora_rank=lora_rank
    )
    placement = Placement.local(sharded=True)

    def placed(shapes):
        return jax.tree.map(
            lambda s, where: s.update(sharding=where), shapes, placement.shardings(shapes)
        )

    def as_loaded(shape):
        narrow = np.uint16 if shape.ndim == 3 else "bfloat16"
        return (
            jax.ShapeDtypeStruct(shape.shape, narrow)
            if min(shape.shape[-2:]) > 1000 and shape.ndim > 1
            else shape
        )

    trainable, frozen = split_trainable(
        jax.eval_shape(lambda: initial_weights(config, jax.random.key(0)))
    )
    trainable, frozen = placed(trainable), placed(jax.tree.map(as_loaded, frozen))
    zero = np.float32(0)
    trunk = placed(jax.eval_shape(lambda: empty_trunk(config, TRUNK, zero)))
    totals = placed(jax.eval_shape(empty_totals, trainable, trunk, zero))
    batch = Batch.of_samples([[Sample([0], [0], [0.0])]])
    (row,) = pack(batch.sequences, ROW)
    padded = pad_row(row, ROW, TRUNK, *ACCELERATOR_TILING), pad_targets(row, ROW, batch.tokens)
    inputs = trainable, frozen, np.float32(1), *padded
    step = placement.jit(add_row_gradient, config, Objective(), False, donate=(6,))
    memory = step.lower(*inputs, trunk, totals).compile().memory_analysis()
    moments = sum(8 * np.prod(s.sharding.shard_shape(s.shape)) for s in jax.tree.leaves(trainable))
    sizes = {
        "inputs": memory.argument_size_in_bytes,
        "temporaries": memory.temp_size_in_bytes,
        "Adam": moments,
    }
    return {name: round(float(size) / 1e9, 1) for name, size in sizes.items()}


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    for rank in (32, 0):
        print(f"lora_rank={rank}", gigabytes_per_device(rank))

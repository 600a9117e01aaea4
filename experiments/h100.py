"""Memory per device of the large recipes' steps, sharded over four devices.

python experiments/large_model_memory.py [RECIPE ...] [KEY=VALUE ...]

Nothing is allocated. The figures are the CPU compiler's, so an accelerator's will differ somewhat.
The learner's row lies beneath a trunk as long as the recipe allows.
"""

import sys
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from random_model import CONFIGS

from mtrl_jax import Batch, Objective, load_recipe
from mtrl_jax.algorithms.packing import pack
from mtrl_jax.model.config import read_config
from mtrl_jax.model.huggingface import param_shapes
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import initial_weights, split_trainable
from mtrl_jax.records import Sample, Sampling
from mtrl_jax.sampling import decoder, kv_pool
from mtrl_jax.sampling.request import Request
from mtrl_jax.training.passes import ACCELERATOR_TILING
from mtrl_jax.training.rows import add_row_gradient, empty_totals, empty_trunk, pad_row, pad_targets

DEVICES = 4
ZERO = np.float32(0)


def placed(placement, make):
    shapes = jax.eval_shape(make)
    return jax.tree.map(lambda s, at: s.update(sharding=at), shapes, placement.shardings(shapes))


def bytes_per_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(s.dtype.itemsize * np.prod(s.sharding.shard_shape(s.shape)) for s in leaves)


def temporaries(step, *inputs):
    return step.lower(*inputs).compile().memory_analysis().temp_size_in_bytes


def learner_memory(config, recipe, placement, weights):
    length, depth = recipe.micro_batch_tokens, recipe.max_sequence_length
    trainable, frozen = split_trainable(weights)
    trunk = placed(placement, partial(empty_trunk, config, depth, 2 * depth // length, ZERO))
    totals = placed(placement, lambda: empty_totals(trainable, trunk, ZERO))
    batch = Batch.of_samples([[Sample([0], [0], [0.0])]])
    (row,) = pack(batch.sequences, length)
    padded = pad_row(config, row, length, depth, *ACCELERATOR_TILING)
    inputs = trainable, frozen, ZERO, padded, pad_targets(row, length, batch.tokens), trunk, totals
    step = placement.jit(add_row_gradient, config, Objective(), False, donate=(6,))
    return {
        "gradient and Adam": 3 * bytes_per_device(trainable),
        "trunk and its gradient": 2 * bytes_per_device(trunk),
        "learner's temporaries": temporaries(step, *inputs),
    }


def sampler_memory(config, recipe, placement, weights):
    shapes = decoder.ACCELERATOR_SHAPES
    engine = decoder.Decoder(config, (), recipe.kv_cache_tokens, placement, shapes)
    pool = placed(
        placement, partial(kv_pool.empty_pool, config, engine.capacity, engine.state_count)
    )
    *_, new, _ = engine.plan([Request([0] * max(shapes.tiles), Sampling(1), 0)])
    step = placement.jit(kv_pool.extend_pool, config, donate=(2,))
    return {
        "cache": bytes_per_device(pool),
        "sampler's temporaries": temporaries(step, weights, new, pool),
    }


def gigabytes_per_device(name, **keys):
    recipe, placement = load_recipe(name, **keys), Placement.local(sharded=True)
    config = read_config(CONFIGS[name])
    config = replace(config, dtype="bfloat16", remat=True, lora_rank=recipe.lora_rank)
    shapes = param_shapes(config, frozen=bool(config.lora_rank))

    def make_weights():
        params = {path: jax.numpy.zeros(s.shape, s.dtype) for path, s in shapes.items()}
        return initial_weights(config, jax.random.key(0)) | {"params": unflatten_dict(params)}

    weights = placed(placement, make_weights)
    sizes = {"weights": bytes_per_device(weights)}
    for measure in (learner_memory, sampler_memory):
        sizes |= measure(config, recipe, placement, weights)
    sizes["sum"] = sum(sizes.values())
    sizes["billion parameters"] = sum(shape.size for shape in shapes.values())
    return {name: round(float(size) / 1e9, 1) for name, size in sizes.items()}


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    keys = dict(word.split("=", 1) for word in sys.argv[1:] if "=" in word)
    names = [word for word in sys.argv[1:] if "=" not in word]
    for name in names or ("gpt-oss-20b", "gemma-4-31b", "qwen3.6-27b"):
        print(name, gigabytes_per_device(name, **keys), flush=True)

"""The real sampler and learner, compiled for H100s on a machine that has none. Nothing is run.

pip install --no-deps --target CUDA jax-cuda12-pjrt==YOUR_JAX_VERSION nvidia-cuda-nvcc-cu12
python experiments/h100.py CUDA [RECIPE ...] [KEY=VALUE ...]

It gives each recipe's memory per device, with the learner's row beneath the longest trunk that the
recipe allows, and what one token costs 96 requests. It uses private calls of JAX.
"""

import json
import os
import re
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from random_model import CONFIGS

from mtrl_jax import Batch, Objective, load_recipe
from mtrl_jax.algorithms.optimizer import adam
from mtrl_jax.algorithms.packing import pack
from mtrl_jax.model.config import read_config
from mtrl_jax.model.huggingface import param_shapes
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import initial_weights, split_trainable
from mtrl_jax.records import Sample, Sampling
from mtrl_jax.sampling.decoder import MAX_REQUESTS, Decoder
from mtrl_jax.sampling.request import Request
from mtrl_jax.sampling.stages import Draws
from mtrl_jax.training.learner import apply_update, check_update
from mtrl_jax.training.passes import ACCELERATOR_TILING
from mtrl_jax.training.rows import add_row_gradient, empty_totals, empty_trunk, pad_row, pad_targets

RECIPES = ("qwen3-4b", "gpt-oss-20b", "gemma-4-31b", "qwen3.6-27b")
REQUESTS, SHARED_TOKENS, OWN_TOKENS = 96, 1000, 1250
H100_BYTES = 80e9
ZERO = np.float32(0)


@dataclass(frozen=True)
class Compiling(Placement):
    """Its programs are compiled and noted when called, and give only the shapes of results."""

    calls: list = field(default_factory=list, compare=False)
    compiled: dict = field(default_factory=dict, compare=False)

    @property
    def memory(self):
        return H100_BYTES * len(self.devices)

    def put(self, tree):
        def abstract(array, sharding):
            return jax.ShapeDtypeStruct(np.shape(array), array.dtype, sharding=sharding)

        return jax.tree.map(abstract, tree, self.shardings(tree))

    def jit(self, function, *static, donate=()):
        step = super().jit(function, *static, donate=donate)

        def call(*inputs):
            if not inputs:
                return self.put(step.eval_shape())
            inputs = jax.tree.map(lambda x: x if hasattr(x, "sharding") else self.put(x), inputs)
            key = step, str(jax.tree.map(np.shape, inputs))
            if key not in self.compiled:
                self.compiled[key] = (
                    step.trace(*inputs).lower(lowering_platforms=("cuda",)).compile()
                )
            self.calls.append(self.compiled[key])
            return self.put(step.eval_shape(*inputs))

        return call

    def programs_of(self, work):
        self.calls.clear()
        work()
        return list(self.calls)


def load_compiler(folder):
    """Gives a function from a number of H100s to their descriptions."""
    from jax._src.lib import xla_client

    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={folder}/nvidia/cuda_nvcc"
    jax.config.update("jax_platforms", "cpu")
    plugin = folder / "jax_plugins" / "xla_cuda12" / "xla_cuda_plugin.so"
    api = xla_client.load_pjrt_plugin_dynamically("cuda", str(plugin))
    target = Path(__file__).with_suffix(".txtpb").read_text()

    def devices(count):
        options = {"target_config": target, "topology": f"1x1x{count}"}
        return tuple(
            xla_client.make_c_api_device_topology(
                api, "h100", **options
            )._make_compile_only_devices()
        )

    return devices


def bytes_per_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(s.dtype.itemsize * np.prod(s.sharding.shard_shape(s.shape)) for s in leaves)


def working_memory(programs):
    """The most that any of them needs beyond its arguments."""
    sizes = (program.memory_analysis() for program in programs)
    return max(s.temp_size_in_bytes + s.output_size_in_bytes - s.alias_size_in_bytes for s in sizes)


def learner_memory(config, recipe, placement, weights):
    length, depth = recipe.micro_batch_tokens, recipe.max_sequence_length
    trainable, frozen = split_trainable(weights)
    trunk = placement.put(
        jax.eval_shape(partial(empty_trunk, config, depth, 2 * depth // length, ZERO))
    )
    totals = placement.put(jax.eval_shape(empty_totals, trainable, trunk, ZERO))
    state = placement.put(jax.eval_shape((optimizer := adam(recipe)).init, trainable))
    batch = Batch.of_samples([[Sample([0], [0], [0.0])]])
    (row,) = pack(batch.sequences, length)
    padded = pad_row(config, row, length, depth, *ACCELERATOR_TILING)

    def learn():
        targets = pad_targets(row, length, batch.tokens)
        step = placement.jit(add_row_gradient, config, Objective(), False, donate=(6,))
        step(trainable, frozen, ZERO, padded, targets, trunk, totals)
        inputs = trainable, state, totals.weights, ZERO
        placement.jit(check_update, optimizer)(*inputs)
        placement.jit(apply_update, optimizer, donate=() if config.lora_rank else (1, 2))(*inputs)

    return {
        "gradient and Adam": bytes_per_device((trainable, state)),
        "trunk and its gradient": 2 * bytes_per_device(trunk),
        "learner's temporaries": working_memory(placement.programs_of(learn)),
    }


def queue_step(decoder, new):
    """As `Decoder.step`, which would go on to wait for the results."""
    ones, rows = np.ones(MAX_REQUESTS, np.float32), np.zeros(MAX_REQUESTS, np.int32)
    draws = Draws(ones, ones, rows, np.zeros((MAX_REQUESTS, 2), np.float32))
    decoder.model.draw(decoder.model.extend(new), rows, draws)


def decoding(decoder):
    """The programs and the plan of a step in which each request draws a token."""
    prompts = ([0] * SHARED_TOKENS + [1 + number] * OWN_TOKENS for number in range(REQUESTS))
    requests = [Request(prompt, Sampling(2), 0) for prompt in prompts]
    while waiting := [request for request in requests if request.pending]:
        decoder.plan(waiting)
    for request in requests:
        request.add_token(0)
    _, new, _ = decoder.plan(requests)
    return decoder.placement.programs_of(partial(queue_step, decoder, new)), new


def token_costs(programs, new):
    texts = [program.as_text() for program in programs]
    rounds = new.rounds[0]
    scores = sum(plan.queries[0].size * plan.keys.shape[-1] for plan in rounds)
    loops = [line for text in texts for line in re.findall(r" while\(.*", text)]
    return {
        "useful share of full attention's scores": round(
            REQUESTS * (SHARED_TOKENS + OWN_TOKENS + 1) / scores, 2
        ),
        "keys read by such a layer": sum(plan.keys[0].size for plan in rounds),
        "programs queued": len(programs),
        # The device asks the host at each branch and each turn of such a loop, and at the end.
        "host round trips outside loops": 1 + sum(text.count(" conditional(") for text in texts),
        "loops of unknown length": sum("known_trip_count" not in line for line in loops),
    }


def measure(devices, name, **keys):
    recipe = load_recipe(name, **keys)
    is_sharded = recipe.parallelism == "sharded"
    placement = Compiling(devices(4 if is_sharded else 1), is_sharded)
    config = read_config(CONFIGS[name])
    config = replace(config, dtype="bfloat16", remat=True, lora_rank=recipe.lora_rank)
    config = replace(config, lora_alpha=recipe.lora_alpha)
    shapes = param_shapes(config, frozen=bool(config.lora_rank))
    weights = jax.eval_shape(partial(initial_weights, config), jax.random.key(0))
    weights = placement.put(weights | {"params": unflatten_dict(shapes)})
    sizes = {"weights": bytes_per_device(weights)}
    sizes |= learner_memory(config, recipe, placement, weights)

    decoder = Decoder(config, (), recipe.kv_cache_tokens, placement)
    decoder.model.load(weights)
    _, prompt, _ = decoder.plan([Request([9999] * recipe.max_sequence_length, Sampling(1), 0)])
    programs = placement.programs_of(partial(queue_step, decoder, prompt))
    costs = {}
    if decoder.capacity >= SHARED_TOKENS + REQUESTS * (OWN_TOKENS + 1):
        of_token, new = decoding(decoder)
        programs, costs = programs + of_token, token_costs(of_token, new)
    layers = [own for stack in decoder.model.layers for own, _ in stack]
    is_copied = len(jax.tree.leaves(layers)[0]) == 1
    sizes["sampler's copy of the layers"] = bytes_per_device(layers) * is_copied
    sizes["cache"] = bytes_per_device((decoder.model.pools, decoder.model.desks))
    sizes["sampler's temporaries"] = working_memory(programs)
    sizes["sum"] = sum(sizes.values())
    gigabytes = {part: round(float(size) / 1e9, 1) for part, size in sizes.items()}
    return {"devices": len(placement.devices), "GB on each": gigabytes, "one token": costs}


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    devices, words = load_compiler(Path(sys.argv[1]).absolute()), sys.argv[2:]
    keys = dict(word.split("=", 1) for word in words if "=" in word)
    for name in [word for word in words if "=" not in word] or RECIPES:
        print(name, json.dumps(measure(devices, name, **keys)), flush=True)

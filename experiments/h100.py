"""The real sampler and learner, compiled for H100s on a machine that has none. Nothing is run.

It needs Python 3.12, the JAX that the H100 was run with, and that JAX's compiler in a folder CUDA:

pip install . jax==0.11.2
pip install --no-deps --target CUDA jax-cuda13-{pjrt,plugin}==0.11.2 \\
    nvidia-{cuda-nvcc,cuda-crt,cuda-runtime,nvvm}=='13.0.*'
python experiments/h100.py CUDA [RECIPE ...] [KEY=VALUE ...]

It gives each recipe's memory per device, with the learner's micro-batch beneath the longest prefix
that the recipe allows. For each kind of pass, it counts launches, waits for the host, and copies.
It uses private calls of JAX.
"""

import json
import math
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
from mtrl_jax.model import runtime
from mtrl_jax.model.config import read_config
from mtrl_jax.model.huggingface import param_shapes
from mtrl_jax.model.loading import needs_remat, with_gpu_kernels
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import initial_weights, split_trainable
from mtrl_jax.records import Sample, Sampling
from mtrl_jax.sampling.decoder import Decoder
from mtrl_jax.sampling.request import Request
from mtrl_jax.training import prefix_stack
from mtrl_jax.training.learner import apply_update
from mtrl_jax.training.passes import GPU_TILING
from mtrl_jax.training.rows import add_row_gradient, empty_totals, pad_row, pad_targets

RECIPES = ("qwen3-4b", "gpt-oss-20b", "gemma-4-31b", "qwen3.6-27b")
REQUESTS, SHARED_TOKENS, OWN_TOKENS = 256, 3350, 60
H100_BYTES = 80e9
ZERO = np.float32(0)
MOVES = {"copy", "slice", "dynamic-slice", "transpose", "concatenate", "pad", "convert"}
"""Operations that make a new array out of one that exists."""
FREE = {"parameter", "bitcast", "reshape", "constant", "tuple", "get-tuple-element"}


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
                traced = step.trace(*inputs)
                program = traced.lower(lowering_platforms=("cuda",)).compile()
                self.compiled[key] = program, self.put(traced.out_info)
            self.calls.append(self.compiled[key][0])
            return self.compiled[key][1]

        return call

    def programs_of(self, work):
        self.calls.clear()
        work()
        return list(self.calls)


def load_compiler(folder):
    """Gives a function from a number of H100s to their descriptions."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn
    from jax._src.lib import xla_client

    os.environ["MOSAIC_GPU_RUNTIME_LIB_PATH"] = (
        f"{folder}/jax_cuda13_plugin/libmosaic_gpu_runtime.so"
    )
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={folder}/nvidia/cu13"
    jax.config.update("jax_platforms", "cpu")
    plugin = folder / "jax_plugins" / "xla_cuda13" / "xla_cuda_plugin.so"
    api = xla_client.load_pjrt_plugin_dynamically("cuda", str(plugin))
    target = Path(__file__).with_suffix(".txtpb").read_text()
    # These ask the machine's own device.
    runtime.on_cpu = lambda: False
    cudnn.check_cudnn_version = lambda: 91900
    cudnn.check_compute_capability = lambda least: float(least) <= 9

    def devices(count):
        options = {"target_config": target, "topology": f"1x1x{count}"}
        topology = xla_client.make_c_api_device_topology(api, "h100", **options)
        return tuple(topology._make_compile_only_devices())

    return devices


def bytes_per_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(s.dtype.itemsize * np.prod(s.sharding.shard_shape(s.shape)) for s in leaves)


def working_memory(programs):
    """The most that any of them needs beyond its arguments."""
    sizes = (program.memory_analysis() for program in programs)
    return max(s.temp_size_in_bytes + s.output_size_in_bytes - s.alias_size_in_bytes for s in sizes)


def host_waits(programs):
    """The device asks the host at each branch, and at each turn of a loop of unknown length."""
    text = "".join(program.as_text() for program in programs)
    loops = re.findall(r" while\(.*", text)
    return text.count(" conditional(") + sum("known_trip_count" not in loop for loop in loops)


def copies(program, least_size):
    """The shapes of large bfloat16 arrays that an operation makes only by moving data."""
    text = program.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.S | re.M))
    fused = set(re.findall(r"calls=%([\w.-]+)", "".join(bodies.values())))
    found_copies = set()
    for line in "".join(body for name, body in bodies.items() if name not in fused).splitlines():
        if not (found := re.search(r" = \(*bf16\[([\d,]+)\].*? ([a-z][\w-]*)\(%", line)):
            continue
        operations = {found[2]}
        if callee := re.search(r"calls=%([\w.-]+)", line):
            operations = set(re.findall(r"\S ([a-z][\w-]*)\(", bodies[callee[1]]))
        size = math.prod(map(int, found[1].split(",")))
        if operations & MOVES and operations <= MOVES | FREE and size >= least_size:
            found_copies.add(found[1])
    return sorted(found_copies)


def learner_programs(config, recipe, placement, weights):
    length, depth = recipe.micro_batch_tokens, recipe.max_sequence_length
    trainable, frozen = split_trainable(weights)
    stack, stack_gradients = (
        placement.put(
            jax.eval_shape(partial(prefix_stack.empty_stack, config, depth, 16, dtype, ZERO))
        )
        for dtype in (config.dtype, "float32")
    )
    totals = placement.put(jax.eval_shape(empty_totals, trainable, ZERO))
    state = placement.put(jax.eval_shape((optimizer := adam(recipe)).init, trainable))
    batch = Batch.of_samples([[Sample([0], [0], [0.0])]])
    (row,) = pack(batch.sequences, length)
    place = prefix_stack.place_of(row, length)
    prefix = placement.jit(prefix_stack.read_prefix, depth)(stack, place)
    from_beneath = placement.jit(prefix_stack.read_top)(stack_gradients, place)

    def learn():
        padded = pad_row(config, row, length, depth, GPU_TILING)
        inputs = padded, pad_targets(row, length, batch.tokens), prefix, from_beneath, totals
        step = placement.jit(add_row_gradient, config, Objective(), False, donate=(7,))
        step(trainable, frozen, ZERO, *inputs)
        update = placement.jit(apply_update, optimizer, donate=() if config.lora_rank else (1, 2))
        update(trainable, state, totals.weights, ZERO)

    return placement.programs_of(learn), {
        "gradient and Adam": bytes_per_device((trainable, state)),
        "prefix and its gradient": bytes_per_device((stack, stack_gradients, prefix, from_beneath)),
    }


def sampler_programs(decoder):
    """For each kind of pass, its programs. The device's draws are made up."""
    placement, launch, rng = (
        decoder.runner.placement,
        decoder.runner.launch,
        np.random.default_rng(0),
    )
    passes, latest = {}, []

    def note(inputs, draws):
        latest[:] = inputs, draws
        if draws is None:
            return None
        drawn = np.zeros((len(inputs.slots), 3, len(draws.distributions)), np.float32)
        drawn[:, 0] = rng.integers(1000, 100_000, size=drawn[:, 0].shape)
        return drawn

    def compile_latest(name):
        passes[name] = placement.programs_of(partial(launch, *latest))

    decoder.runner.launch = note
    shared = rng.integers(1000, size=SHARED_TOKENS).tolist()
    prompts = [shared + rng.integers(1000, size=OWN_TOKENS).tolist() for _ in range(REQUESTS)]
    requests = [Request(prompt, Sampling(60), 0) for prompt in prompts]
    for _ in range(3):
        decoder.step(requests)
    compile_latest("prompts")
    while min(len(request.ids) for request in requests) < 20:
        decoder.step([request for request in requests if not request.done])
    compile_latest("replies")
    return passes


def measure(devices, name, **keys):
    recipe = load_recipe(name, **keys)
    is_sharded = recipe.parallelism == "sharded"
    placement = Compiling(devices(4 if is_sharded else 1), is_sharded)
    config = read_config(CONFIGS[name])
    config = replace(config, dtype="bfloat16", lora_rank=recipe.lora_rank)
    config = replace(config, lora_alpha=recipe.lora_alpha)
    config = replace(config, remat=needs_remat(config, recipe, recipe.kv_cache_tokens, placement))
    config = with_gpu_kernels(config, 9.0) if recipe.kernels == "auto" else config
    shapes = param_shapes(config, frozen=bool(config.lora_rank))
    weights = jax.eval_shape(partial(initial_weights, config), jax.random.key(0))
    weights = placement.put(weights | {"params": unflatten_dict(shapes)})
    learner, learner_sizes = learner_programs(config, recipe, placement, weights)

    decoder = Decoder(config, recipe.kv_cache_tokens, placement, recipe.draft_tokens)
    decoder.load(weights, 0)
    passes = sampler_programs(decoder)
    layers = decoder.runner.weights.layers
    sizes = {"weights": bytes_per_device(weights), **learner_sizes}
    sizes["learner's temporaries"] = working_memory(learner)
    sizes["sampler's copy of the layers"] = bytes_per_device(layers)
    sizes["cache"] = bytes_per_device(decoder.runner.caches)
    sizes["sampler's temporaries"] = max(map(working_memory, passes.values()))
    sizes["sum"] = sum(sizes.values())
    smallest_matrix = config.width * config.lora_rank // len(placement.devices)
    costs = {
        kind: {
            "launches": len(programs),
            "waits for the host": host_waits(programs),
            "copies": copies(programs[0], smallest_matrix),
        }
        for kind, programs in passes.items()
    }
    return {
        "devices": len(placement.devices),
        "GB on each": {part: round(float(size) / 1e9, 1) for part, size in sizes.items()},
        "learner's waits for the host": host_waits(learner),
        "a pass of": costs,
    }


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    devices, words = load_compiler(Path(sys.argv[1]).absolute()), sys.argv[2:]
    keys = dict(word.split("=", 1) for word in words if "=" in word)
    for name in [word for word in words if "=" not in word] or RECIPES:
        print(name, json.dumps(measure(devices, name, **keys)), flush=True)

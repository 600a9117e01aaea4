"""Where arrays live among a host's devices, and how hosts combine theirs.

Within a host the model is either copied to each device, which then works on rows of its own (a
*lane*), or sharded, so that all devices work on one row. Between hosts it is always copied.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mtrl_jax.model.families import QKV, RECURRENT_INPUTS

AXIS = "devices"
# Megatron's layout: the first product of each pair splits its outputs, and the second its inputs.
_SPLITS_OUTPUTS = QKV | RECURRENT_INPUTS | {"gate_proj", "up_proj", "input_linear"}
_SPLITS_OUTPUTS |= {"embed_tokens", "lm_head"}
_SPLITS_INPUTS = {"o_proj", "out_proj", "down_proj", "output_linear"}
_HEADS_AXES = {"kv": -2, "memory": -3, "keys": -3, "values": -3}
"""Of what layers keep about earlier tokens."""
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # XLA stops at 256 even where there is more
_GPU_OPTIONS = {
    # XLA would join products that share an operand by copying their weights together at each call.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Timing many kernels for each product takes minutes. cuBLAS chooses one without that.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
}


@dataclass(frozen=True)
class Placement:
    devices: tuple[Any, ...]
    sharded: bool = False

    @classmethod
    def local(cls, sharded: bool = False) -> "Placement":
        return cls(tuple(jax.local_devices()), sharded)

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def on_gpu(self) -> bool:
        return self.devices[0].platform == "gpu"

    @property
    def memory(self) -> int:
        """Bytes in all devices together; 0 for CPUs."""
        return (self.devices[0].memory_stats() or {}).get("bytes_limit", 0) * len(self.devices)

    @property
    def lanes(self) -> int:
        return 1 if self.sharded else len(self.devices)

    def lane(self, index: int) -> "Placement":
        return self if self.lanes == 1 else Placement((self.devices[index],))

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (AXIS,))

    def shardings(self, tree: Any) -> Any:
        """For weights, and for anything shaped and named like them: gradients, Adam's moments."""

        def sharding(path: Any, array: Any) -> NamedSharding:
            names = [getattr(entry, "key", None) for entry in path]
            return self.sharding(names, np.shape(array))

        return jax.tree_util.tree_map_with_path(sharding, tree)

    def sharding(self, names: Any, shape: tuple[int, ...]) -> NamedSharding:
        axis = _split_axis(set(names), len(shape)) if self.sharded else None
        if axis is None or len(shape) < -axis or shape[axis] % len(self.devices):
            return NamedSharding(self.mesh, PartitionSpec())
        return NamedSharding(self.mesh, PartitionSpec(*[None] * (len(shape) + axis), AXIS))

    def put(self, tree: Any) -> Any:
        return jax.device_put(tree, self.shardings(tree))

    def put_in_lanes(self, tree: Any) -> list[Any]:
        """Each lane's own copy.

        All at once, because JAX's list of an array's shards is spoilt if two threads ask first.
        """
        tree = self.put(tree)
        if self.lanes == 1:
            return [tree]
        shardings = [self.lane(index).sharding((), ()) for index in range(self.lanes)]
        return [jax.tree.map(partial(_reassemble, sharding=own), tree) for own in shardings]

    @cache  # noqa: B019
    def jit(self, function: Callable[..., Any], *static: Any, donate: tuple[int, ...] = ()) -> Any:
        """`function` with its first arguments fixed, and its results placed as its inputs are."""

        def placed(*arguments: Any) -> Any:
            # The experts read from the mesh how they are spread.
            mesh = self.mesh.abstract_mesh
            with jax.sharding.use_abstract_mesh(mesh) if self.sharded else nullcontext():
                results = function(*static, *arguments)
            return jax.lax.with_sharding_constraint(results, self.shardings(results))

        placed.__name__ = function.__name__
        options = _CPU_OPTIONS if self.on_cpu else _GPU_OPTIONS if self.on_gpu else None
        return jax.jit(placed, donate_argnums=donate, compiler_options=options)

    @cache  # noqa: B019
    def map_lanes(
        self,
        function: Callable[..., Any],
        *static: Any,
        axes: tuple[int | None, ...],
        donate: tuple[int, ...] = (),
    ) -> Any:
        """Like `jit`, but results, and arguments whose `axes` is 0, have an entry per lane."""
        if self.lanes == 1:
            return self.jit(function, *static, donate=donate)
        fixed = partial(function, *static)
        return jax.pmap(fixed, in_axes=axes, donate_argnums=donate, devices=self.devices)

    def stack(self, per_lane: list[Any]) -> Any:
        return per_lane[0] if self.lanes == 1 else jax.tree.map(lambda *x: np.stack(x), *per_lane)

    def total(self, tree: Any) -> Any:
        """The sum of `map_lanes`' results over all lanes of all hosts."""
        if self.lanes > 1:
            tree = self.put(_sum_first_axis(tree))
        if jax.process_count() == 1:
            return tree
        stacked = jax.tree.map(partial(_on_all_hosts, stack=True), tree)
        everywhere = jax.tree.map(lambda array: _global_sharding(array.sharding.spec), tree)
        summed = jax.jit(_sum_first_axis, out_shardings=everywhere)(stacked)
        return jax.tree.map(_reassemble, summed, self.shardings(tree))


def compile_all(programs: Iterable[Any]) -> None:
    """Compiles lowered programs side by side. Given a generator, it starts while that lowers."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda program: program.compile(), programs))


def by_heads(attend: Callable[..., Any], kv_heads: int, in_axes: Any, out_axes: Any) -> Any:
    """`attend`, which each device of a sharded model runs on its own heads.

    The axes are those of the heads in each argument and result, or None where there are none.
    """
    devices = jax.sharding.get_abstract_mesh().shape.get(AXIS, 1)
    if devices == 1:
        return attend

    def spec(axis: int | None) -> PartitionSpec:
        if axis is None or kv_heads % devices:
            return PartitionSpec()
        return PartitionSpec(*[None] * axis, AXIS)

    in_specs, out_specs = jax.tree.map(spec, (in_axes, out_axes), is_leaf=lambda x: x is None)
    return jax.shard_map(attend, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def as_global(tree: Any) -> Any:
    """Arrays of which every host has a copy, as arrays that span the hosts. Nothing is moved."""
    return tree if jax.process_count() == 1 else jax.tree.map(_on_all_hosts, tree)


def _split_axis(names: set[Any], rank: int) -> int | None:
    if "experts" in names:
        return 1 - rank  # whole experts, after the axis of layers
    if kept := names & _HEADS_AXES.keys():
        return _HEADS_AXES[kept.pop()]
    if names & _SPLITS_OUTPUTS and "A" not in names:
        return -1 if "bias" in names else -2
    return -1 if names & _SPLITS_INPUTS and not names & {"B", "bias"} else None


@jax.jit
def _sum_first_axis(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.sum(0), tree)


def _global_sharding(spec: Any) -> NamedSharding:
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    grid = np.array(devices).reshape(jax.process_count(), -1)
    return NamedSharding(Mesh(grid, ("hosts", AXIS)), PartitionSpec(*spec))


def _on_all_hosts(array: jax.Array, stack: bool = False) -> jax.Array:
    spec = array.sharding.spec  # type: ignore[attr-defined]
    if not stack:
        return _reassemble(array, _global_sharding(spec))
    shards = [shard.data[None] for shard in array.addressable_shards]
    shape = jax.process_count(), *array.shape
    return jax.make_array_from_single_device_arrays(
        shape, _global_sharding(("hosts", *spec)), shards
    )


def _reassemble(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    shards = [s.data for s in array.addressable_shards if s.device in sharding.device_set]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)

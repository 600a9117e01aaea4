"""The processes of a job that spans hosts. Each runs the same loop on its share of the tasks."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from mtrl_jax.errors import RunError, UserError

HEARTBEAT_TIMEOUT_S = 30


def join(coordinator: str, processes: int | None, process_id: int | None) -> None:
    """`coordinator` is HOST:PORT of process 0, or "auto" on a cluster that JAX can detect."""
    settings: dict[str, Any] = {"heartbeat_timeout_seconds": HEARTBEAT_TIMEOUT_S}
    if coordinator != "auto":
        if processes is None or process_id is None or not 0 <= process_id < processes:
            raise UserError("--coordinator needs --processes N and a --process-id below N.")
        if not coordinator.rpartition(":")[2].isdecimal():
            raise UserError("--coordinator should be HOST:PORT, or auto.")
        settings |= {
            "coordinator_address": coordinator,
            # JAX would listen on every address.
            "coordinator_bind_address": coordinator,
            "num_processes": processes,
            "process_id": process_id,
            "cluster_detection_method": "deactivate",
        }
    try:
        jax.distributed.initialize(**settings)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Cannot join the other processes: {error}") from error
    if coordinator == "auto" and _is_alone_under_slurm():
        # JAX would give it one GPU.
        for maker in ("cuda", "rocm"):
            jax.config.update(f"jax_{maker}_visible_devices", "all")
    gather(None)  # connects them while they are in step


def share() -> slice:
    """This process's items of a list."""
    return slice(jax.process_index(), None, jax.process_count())


def is_leader() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every process's `value`, which travels as JSON. Waits for them all."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    with _watching_others():
        sizes = multihost_utils.process_allgather(np.int32(len(data)))
        # A power of two, so that few shapes are ever compiled.
        padded = np.pad(data, (0, 2 ** int(sizes.max()).bit_length() - len(data)))
        parts = multihost_utils.process_allgather(padded)
        return [json.loads(part.tobytes().rstrip(b"\0")) for part in parts]


def total(array: np.ndarray) -> np.ndarray:
    """The sum of every process's `array`, [rows, columns]."""
    if jax.process_count() == 1:
        return array
    columns = array.shape[1]
    padded = np.pad(array, ((0, 0), (0, 2 ** columns.bit_length() - columns)))
    with _watching_others():
        return np.asarray(multihost_utils.process_allgather(padded)).sum(0)[:, :columns]


@contextmanager
def _watching_others() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise RunError(f"Another process of this job has stopped: {error}") from error


def _is_alone_under_slurm() -> bool:
    """Whether each host has one task, for which the user has chosen no devices."""
    tasks, nodes = os.environ.get("SLURM_NTASKS"), os.environ.get("SLURM_STEP_NUM_NODES")
    return bool(tasks) and tasks == nodes and "JAX_LOCAL_DEVICE_IDS" not in os.environ

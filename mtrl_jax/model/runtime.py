"""Settings of the process that a job needs. A user's own cache and memory settings win."""

import ctypes
import gc
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def prepare() -> None:
    # Only its tokenizers are used, yet without torch it warns that models won't be available.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if not any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_")) for name in os.environ):
        # JAX would take three quarters of a GPU at once, and never more. Jobs should share one.
        os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_CLIENT_MEM_FRACTION="0.95")
    if not jax.config.values["jax_compilation_cache_dir"]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "mtrl_jax" / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if jax.distributed.is_initialized():
        # A program records its callers, and a collective hangs if the hosts' programs differ.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        # XLA allocates its temporaries anew for each call, and fresh pages are slow: reuse them.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Keeps the garbage collector off all that exists now, such as the libraries' own objects.

    Going through them takes about 0.3 s, which a fast device would wait for in most steps.
    """
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cuda_capability() -> float:
    """The compute capability of an NVIDIA GPU, such as 9.0 for an H100. 0 for other devices."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0


def fastest_dtype() -> str:
    """bfloat16 where the hardware multiplies in it."""
    if not on_cpu():
        return "bfloat16"
    cpu = Path("/proc/cpuinfo")
    return "bfloat16" if cpu.exists() and "avx512_bf16" in cpu.read_text() else "float32"


def hardware() -> str:
    """In words, for the record of a measurement."""
    if not on_cpu():
        return f"{jax.device_count()} {jax.devices()[0].device_kind}"
    cpu = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpu.read_text() if cpu.exists() else "")
    precision = "with" if fastest_dtype() == "bfloat16" else "without"
    cores = f"{os.cpu_count()} cores of {name[1].strip() if name else 'a CPU'} {precision} bfloat16"
    return cores + (f", as {jax.device_count()} devices" if jax.device_count() > 1 else "")

"""Named tensors in a folder's safetensors files, read and written one at a time."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from mtrl_jax.errors import UserError
from mtrl_jax.io.files import read_json_object

WHOLE, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 4 << 30

NamedTensors = Iterable[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class StoredTensor:
    file: Any
    name: str

    @property
    def dtype(self) -> str:
        """As safetensors names it, such as BF16."""
        return self.file.get_slice(self.name).get_dtype()

    def read(self) -> np.ndarray:
        return self.file.get_tensor(self.name)

    def sample(self) -> np.ndarray:
        """Its first, middle and last row, in float32. Nothing else is read from the file."""
        lazy = self.file.get_slice(self.name)
        leading = lazy.get_shape()[:-1]
        if not leading:
            return self.read().astype(np.float32)
        count = math.prod(leading)
        rows = [np.unravel_index(row, leading) for row in (0, count // 2, count - 1)]
        return np.stack([lazy[tuple(map(int, row))] for row in rows]).astype(np.float32)


def shard_names(folder: Path) -> list[str]:
    if (folder / WHOLE).exists() or not (folder / SHARD_INDEX).exists():
        return [WHOLE]
    return sorted(set(read_json_object(folder / SHARD_INDEX).get("weight_map", {}).values()))


@contextmanager
def open_tensors(folder: Path) -> Iterator[dict[str, StoredTensor]]:
    tensors: dict[str, StoredTensor] = {}
    with ExitStack() as stack:
        for shard in shard_names(folder):
            try:
                file = stack.enter_context(safe_open(folder / shard, framework="numpy"))
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot read the weights {folder / shard}: {error}") from error
            tensors |= {name: StoredTensor(file, name) for name in list(file.keys())}
        yield tensors


def save_file_of(tensors: NamedTensors, path: Path) -> None:
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors}
    save_file(contiguous, path, {"format": "pt"})
    # safetensors lets only the owner read, which would lock out a server under another user.
    path.chmod(path.parent.stat().st_mode & 0o666)


def save_tensors(folder: Path, tensors: NamedTensors) -> None:
    """In shards, so that only one is in memory at a time."""
    homes: dict[str, str] = {}
    shard: dict[str, np.ndarray] = {}
    files: list[str] = []
    total = 0

    def flush() -> None:
        files.append(f"model-{len(files) + 1:05}.safetensors")
        save_file_of(shard.items(), folder / files[-1])
        homes.update(dict.fromkeys(shard, files[-1]))
        shard.clear()

    for name, tensor in tensors:
        if shard and total >= SHARD_BYTES * (len(files) + 1):
            flush()
        shard[name], total = tensor, total + tensor.nbytes
    flush()
    if len(files) == 1:
        (folder / files[0]).rename(folder / WHOLE)
    else:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / SHARD_INDEX).write_text(json.dumps(index, indent=1) + "\n")

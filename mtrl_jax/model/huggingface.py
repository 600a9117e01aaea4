"""Our weights to and from the names and layouts of Hugging Face's checkpoints."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from mtrl_jax.errors import UserError
from mtrl_jax.io.files import read_json_object
from mtrl_jax.model.config import ModelConfig, read_config
from mtrl_jax.model.families import ATTENTION, FUSED_MLP, MLP, RECURRENT_INPUTS
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.precision import storage_dtype
from mtrl_jax.model.tensor_files import NamedTensors, StoredTensor, open_tensors, save_tensors
from mtrl_jax.model.transformer import Weights, initial_weights

WeightPath = tuple[str, ...]
MODELOPT_CONFIG = "hf_quant_config.json"
"""Where NVIDIA's checkpoints say that they are quantised."""
READERS = 8
"""So many layers' tensors are read, unpacked and transposed at once."""

_NAMES = {
    **{name: f"self_attn.{name}" for name in ATTENTION | {"q_norm", "k_norm", "sinks"}},
    **{name: f"linear_attn.{name}" for name in RECURRENT_INPUTS | {"out_proj", "norm"}},
    **{name: f"linear_attn.{name}" for name in ("A_log", "dt_bias")},
    **{name: f"mlp.{name}" for name in MLP | {"router", "experts", "shared_expert_gate"}},
    **{name: f"shared_mlp.{name}" for name in FUSED_MLP},
    "conv1d": "linear_attn.conv1d.weight",
}
_MATRICES = ATTENTION | MLP | FUSED_MLP | RECURRENT_INPUTS | {"out_proj"}
_EMBEDDINGS = ("embed_tokens", "lm_head")
_EXPERTS = re.compile(r"(.*\.mlp\.experts)\.(gate_up|down)_proj")
_FLOATS = ("F64", "F32", "F16", "BF16")
_IN_TEXT_MODEL = re.compile(
    r"(model|lm_head)\.(?!visual|vision|audio|embed_vision|embed_audio|multi_modal|.*\.inv_freq$)"
)
"""Not other modalities, other heads such as `mtp`, or RoPE's frequencies, which are computed."""
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


@dataclass(frozen=True)
class Checkpoint:
    """The text model's tensors, by the names that it would have on its own, and in our layout."""

    folder: Path
    config: ModelConfig
    tensors: dict[str, StoredTensor]

    def stored_names(self, name: str) -> list[str]:
        """The tensors that hold `name`: itself, MXFP4's two, or those of each expert."""
        experts = _EXPERTS.fullmatch(name)
        if not (experts and self.config.experts) or name in self.tensors:
            return [name]
        if f"{name}_blocks" in self.tensors:
            return [f"{name}_blocks", f"{name}_scales"]
        return [part for parts in _one_by_one(experts, self.config.experts.count) for part in parts]

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        names = self.stored_names(name)
        parts = [self.stored(part).read() for part in names]
        if names == [name]:
            is_transposed = _EXPERTS.fullmatch(name) and _is_transposed(self.config)
            tensor = parts[0].swapaxes(1, 2) if is_transposed else parts[0]
        elif names[0].endswith("_blocks"):
            tensor = unpack_mxfp4(*parts)
        else:
            tensor = np.concatenate(parts).reshape(shape[0], -1, parts[0].shape[-1])
        if tensor.shape != shape:
            raise UserError(
                f"{self.folder}: {name} is {tensor.shape}; config.json implies {shape}."
            )
        return tensor

    def stored(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise UserError(f"The weights in {self.folder} have no tensor {name}.")
        tensor = self.tensors[name]
        if tensor.dtype not in _FLOATS and not name.endswith(("_blocks", "_scales")):
            raise UserError(
                f"{self.folder}: a quantised model is not supported, and {name} is {tensor.dtype}."
            )
        return tensor

    def used_tensors(self) -> dict[str, StoredTensor]:
        """All that the model is loaded from."""
        return {
            part: self.stored(part)
            for path in param_shapes(self.config, frozen=False)
            for name, _ in tensors_at(self.config, path)
            for part in self.stored_names(name)
        }

    def refuse_unused_tensors(self) -> None:
        """With them, the checkpoint is another model than the one that we would load from it."""
        used = self.used_tensors()
        for name in sorted(self.tensors):
            if name in used or not _IN_TEXT_MODEL.match(name):
                continue
            if name != "lm_head.weight":
                raise UserError(
                    f"{self.folder}: the weights have the tensor {self.tensors[name].name}, which "
                    "the model that config.json describes would ignore."
                )
            embedding = used["model.embed_tokens.weight"].read()
            if not np.array_equal(self.stored(name).read(), embedding):
                raise UserError(
                    f"{self.folder}: config.json ties lm_head to the embedding, but the weights "
                    "have another lm_head.weight. Set tie_word_embeddings to false there."
                )


@contextmanager
def open_checkpoint(folder: Path, config: ModelConfig) -> Iterator[Checkpoint]:
    with open_tensors(folder) as tensors:
        renamed = {name.replace("language_model.", "", 1): tensors[name] for name in tensors}
        yield Checkpoint(folder, config, renamed)


def load_config(folder: Path) -> ModelConfig:
    if (folder / MODELOPT_CONFIG).exists():
        raise UserError(f"{folder / MODELOPT_CONFIG}: a quantised model is not supported.")
    config = read_json_object(folder / "config.json")
    try:
        return read_config(config)
    except UserError as error:
        raise UserError(f"{folder / 'config.json'}: {error}") from error


def param_shapes(config: ModelConfig, frozen: bool) -> dict[WeightPath, jax.ShapeDtypeStruct]:
    """Frozen matrices take `config.dtype`, and the rest float32. See `precision` for the uint16."""
    plain = replace(config, lora_rank=0)
    shapes = flatten_dict(
        jax.eval_shape(lambda: initial_weights(plain, jax.random.key(0)))["params"]
    )
    for path, shape in shapes.items() if frozen and config.dtype == "bfloat16" else ():
        if path[0] in _EMBEDDINGS:
            shapes[path] = shape.update(dtype=jnp.bfloat16)
        elif path[-1].endswith("_proj") or (path[-1] == "weight" and path[-2] in _MATRICES):
            shapes[path] = shape.update(dtype=storage_dtype(config.dtype))
    return shapes


def load_params(
    folder: Path, config: ModelConfig, placement: Placement, frozen: bool
) -> dict[str, Any]:
    """The "params" collection. The host holds only one stack of one weight at a time."""
    params = {}

    def read_into(values: np.ndarray, name: str, layer: tuple[int, ...]) -> None:
        values[layer] = checkpoint.read(name, values[layer].shape)

    with open_checkpoint(folder, config) as checkpoint, ThreadPoolExecutor(READERS) as pool:
        checkpoint.refuse_unused_tensors()
        for path, shape in param_shapes(config, frozen).items():
            values = np.empty(
                shape.shape, jnp.bfloat16 if shape.dtype.itemsize == 2 else np.float32
            )
            for read in [pool.submit(read_into, values, *at) for at in tensors_at(config, path)]:
                read.result()
            placed = jax.device_put(values.view(shape.dtype), placement.sharding(path, shape.shape))
            params[path] = jax.block_until_ready(placed)
    return unflatten_dict(params)


def save_params(folder: Path, config: ModelConfig, tensors: NamedTensors) -> None:
    def as_published() -> NamedTensors:
        for name, tensor in tensors:
            if not (experts := _EXPERTS.fullmatch(name)):
                yield name, tensor
            elif _is_transposed(config):
                yield name, tensor.swapaxes(1, 2)
            else:
                for names, expert in zip(_one_by_one(experts, len(tensor)), tensor, strict=True):
                    yield from zip(names, np.split(expert, len(names)), strict=True)

    save_tensors(folder, as_published())


def named_tensors(config: ModelConfig, collection: Weights) -> NamedTensors:
    """A collection's arrays under Hugging Face's names, one per layer."""
    for path, array in flatten_dict(collection).items():
        for name, layer in tensors_at(config, path):
            yield name, np.asarray(array[layer])


def tensors_at(config: ModelConfig, path: WeightPath) -> list[tuple[str, tuple[int, ...]]]:
    """The checkpoint's names for one of our arrays, each with its index in that array."""
    for stack in config.stacks:
        if path[: len(stack.path)] == stack.path:
            module, *leaf = in_layer = path[len(stack.path) :]
            names = {**_NAMES, **config.family.names}
            name = names.get(".".join(in_layer)) or ".".join([names.get(module, module), *leaf])
            return [(f"model.layers.{n}.{name}", (i,)) for i, n in enumerate(stack.layers)]
    return [("lm_head.weight" if path[0] == "lm_head" else f"model.{path[0]}.weight", ())]


def unpack_mxfp4(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """A block is 32 four-bit values, the low half of each byte first, times a power of two."""
    values, codes = np.concatenate([_FP4, -_FP4]), np.arange(256)
    pairs = np.stack([values[codes % 16], values[codes // 16]], axis=-1)[blocks]
    pairs *= np.exp2(scales.astype(np.float32) - 127)[..., None, None]
    return pairs.reshape(*scales.shape[:-1], -1)


def _one_by_one(experts: re.Match[str], count: int) -> list[list[str]]:
    """Each expert's names, where a checkpoint keeps them, and their gate and up, apart."""
    parts = experts[2].split("_")
    return [[f"{experts[1]}.{n}.{part}_proj.weight" for part in parts] for n in range(count)]


def _is_transposed(config: ModelConfig) -> bool:
    """GPT-OSS stores its experts as [inputs, outputs], except in MXFP4."""
    return bool(config.experts and config.experts.clamp)

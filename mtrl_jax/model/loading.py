"""A model ready to use: its shape, chat format and place on the devices, and then its weights."""

from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np

from mtrl_jax.chat.format import ChatFormat
from mtrl_jax.errors import UserError
from mtrl_jax.model import runtime
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.hub import find_model
from mtrl_jax.model.huggingface import load_config, load_params, param_shapes
from mtrl_jax.model.kept import TOKENS_PER_STATE, kept_values
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import Weights, initial_weights
from mtrl_jax.settings import ModelSettings

DEFAULT_WINDOW = 32_768
MAX_DEFAULT_CACHE_TOKENS = 262_144
CPU_CACHE_BYTES = 2 << 30
CPU_ACTIVATION_BYTES = 2 << 30


@dataclass(frozen=True)
class Model:
    folder: Path
    revision: str | None
    config: ModelConfig
    chat: ChatFormat
    window: int
    cache_tokens: int
    placement: Placement

    @classmethod
    def open(
        cls, settings: ModelSettings, folder: Path | None = None, as_in_format_1: bool = False
    ) -> "Model":
        """Reads no weights and compiles nothing. `folder` is where a model from scratch lies."""
        if not (name := settings.model_name_or_path):
            raise UserError("Set model_name_or_path to a folder or a Hugging Face Hub name.")
        runtime.prepare()
        folder, revision = (folder, None) if folder else find_model(name, settings.model_revision)
        config = load_config(folder)
        chat = ChatFormat.load(folder, as_in_format_1, settings.chat_template_kwargs)
        if _can_write_ids_from(chat, config.vocab_size):
            raise UserError(
                f"{folder}: the tokenizer has {chat.token_count} tokens, and the model only "
                f"{config.vocab_size}."
            )
        window = settings.max_sequence_length or min(config.window, DEFAULT_WINDOW)
        if window > config.window:
            raise UserError(f"max_sequence_length={window}, but {name} holds only {config.window}.")
        automatic = "float32" if config.needs_float32 else runtime.fastest_dtype()
        config = replace(
            config,
            token_count=min(chat.token_count, config.vocab_size),
            dtype=automatic if settings.compute_dtype == "auto" else settings.compute_dtype,
            lora_rank=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
        )
        if settings.kernels == "auto":
            config = with_gpu_kernels(config, runtime.cuda_capability())
        cache_tokens = settings.kv_cache_tokens or max(window, _affordable_cache_tokens(config))
        if cache_tokens < window:
            raise UserError(
                f"kv_cache_tokens should be at least max_sequence_length ({window}). Raise the "
                "first, or lower the second."
            )
        placement = Placement.local(sharded=settings.parallelism == "sharded")
        config = replace(config, remat=needs_remat(config, settings, cache_tokens, placement))
        return cls(folder, revision, config, chat, window, cache_tokens, placement)

    def load_weights(self, seed: int = 0, trains: bool = True) -> Weights:
        """The base model, with a new adapter that changes nothing yet."""
        is_frozen = bool(self.config.lora_rank) or not trains
        weights = {"params": load_params(self.folder, self.config, self.placement, is_frozen)}
        return weights | self.new_adapter(seed)

    def new_adapter(self, seed: int) -> Weights:
        """The "lora" collection, if the rank is above 0."""
        if not self.config.lora_rank:
            return {}
        return {"lora": self.placement.jit(_new_adapter, self.config)(np.uint32(seed))}


def _can_write_ids_from(chat: ChatFormat, first: int) -> bool:
    """Gemma 3's text models lack the image token, which only a template could put in a prompt."""
    added, template = chat.tokenizer.added_tokens_decoder, str(chat.tokenizer.chat_template)
    return any(
        not (token := added.get(number)) or not token.special or token.content in template
        for number in range(first, chat.token_count)
    )


def with_gpu_kernels(config: ModelConfig, capability: float) -> ModelConfig:
    """For an NVIDIA GPU of that compute capability: 8 is Ampere, and 9 is Hopper."""
    if config.dtype != "bfloat16" or capability < 8:
        return config
    return replace(
        config,
        cudnn_head_size=256 if capability >= 9 else 128,
        has_hopper_kernel=capability == 9,
    )


def _new_adapter(config: ModelConfig, seed: jax.Array) -> Weights:
    return initial_weights(config, jax.random.key(seed))["lora"]


def needs_remat(
    config: ModelConfig, settings: ModelSettings, cache_tokens: int, placement: Placement
) -> bool:
    """Whether a micro-batch's activations are too large to keep for the backward pass."""
    per_token = 4 * config.layers * (8 * config.width + 3 * config.mlp_width)
    activations = settings.micro_batch_tokens * per_token
    if placement.on_cpu:
        return activations > CPU_ACTIVATION_BYTES
    shapes = param_shapes(config, frozen=bool(config.lora_rank)).values()
    weights = sum(shape.size * shape.dtype.itemsize for shape in shapes)
    # The sampler has a copy. Trained weights also have two gradients and Adam's two moments.
    copies = 2 if config.lora_rank else 6
    # The longest prefix is held with its gradient in float32, and a copy of each.
    tokens = cache_tokens + 3 * (settings.max_sequence_length or DEFAULT_WINDOW)
    used = copies * weights + tokens * _cache_bytes_per_token(config)
    # Sharding splits what is used, but not every activation.
    spare = (placement.memory - placement.lanes * used) / len(placement.devices)
    return activations > spare / 2


def _cache_bytes_per_token(config: ModelConfig) -> int:
    keys_and_values = kept_values(config, 1, 0) * (2 if config.dtype == "bfloat16" else 4)
    return keys_and_values + kept_values(config, 0, 1) * 4 // TOKENS_PER_STATE


def _affordable_cache_tokens(config: ModelConfig) -> int:
    memory = jax.local_devices()[0].memory_stats() or {}
    budget = memory["bytes_limit"] // 5 if "bytes_limit" in memory else CPU_CACHE_BYTES
    limit = MAX_DEFAULT_CACHE_TOKENS if "bytes_limit" in memory else MAX_DEFAULT_CACHE_TOKENS // 8
    return min(budget // _cache_bytes_per_token(config), limit)

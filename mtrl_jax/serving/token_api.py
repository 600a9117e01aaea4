"""The part of vLLM's protocol that a trainer uses: completions of token ids, and adapters."""

import secrets
import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from mtrl_jax.errors import UserError
from mtrl_jax.records import Sampling
from mtrl_jax.rollouts.responders import ModelResponder
from mtrl_jax.serving.openai_api import usage


class UnloadRequest(BaseModel):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class LoadRequest(UnloadRequest):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]


class CompletionRequest(BaseModel):
    """Each field is honoured or refused."""

    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")

    prompt: Annotated[list[NonNegativeInt], Field(min_length=1)]
    model: str | None = None
    max_tokens: PositiveInt = 16
    temperature: Annotated[float, Field(ge=0, le=100)] = 1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    seed: int | None = None
    ignore_eos: bool = False
    stop_token_ids: list[int] = []
    return_token_ids: bool = False
    logprobs: Literal[0, None] = None
    top_k: Literal[0, -1] = 0
    min_p: Annotated[float, Field(ge=0, le=0)] = 0
    repetition_penalty: Annotated[float, Field(ge=1, le=1)] = 1
    watermarking: Literal[False] = False
    n: Literal[1] = 1
    stream: Literal[False] = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _refuse_text(cls, prompt: Any) -> Any:
        if isinstance(prompt, str):
            raise ValueError("give token ids here, or send text to /v1/chat/completions")
        return prompt


async def complete_ids(
    responder: ModelResponder, token_count: int, asked: CompletionRequest
) -> dict[str, Any]:
    if max(asked.prompt) >= token_count:
        raise UserError(f"prompt: there are only {token_count} tokens.")
    if (length := len(asked.prompt) + asked.max_tokens) > responder.window:
        raise UserError(
            f"The prompt and max_tokens make {length} tokens, and this server's "
            f"max_sequence_length is {responder.window}."
        )
    stop_ids = {*asked.stop_token_ids, *(() if asked.ignore_eos else responder.chat.stop_ids)}
    sampling = Sampling(asked.max_tokens, asked.temperature, asked.top_p, stop_ids=stop_ids)
    seed = secrets.randbits(63) if asked.seed is None else asked.seed
    sample = await responder.sampler.generate(asked.prompt, sampling, seed, None, seed, 0)
    choice = {
        "index": 0,
        "text": responder.chat.tokenizer.decode(sample.ids, skip_special_tokens=True),
        "finish_reason": "stop" if sample.ids[-1] in stop_ids else "length",
        "token_ids": sample.ids if asked.return_token_ids else None,
        "logprobs": None if asked.logprobs is None else {"token_logprobs": sample.logprobs},
    }
    return {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": asked.model or "default",
        "choices": [choice],
        "usage": usage([sample]),
    }

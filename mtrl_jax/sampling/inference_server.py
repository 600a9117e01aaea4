"""One server that samples for us, through vLLM's routes for token ids and adapters."""

import asyncio
import contextlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from mtrl_jax.errors import UserError
from mtrl_jax.io.http_client import (
    INTERRUPTED,
    ErrorBody,
    bearer,
    check_url,
    is_outage_status,
    public_part,
    quotable,
    send,
    under,
)
from mtrl_jax.records import Sample, Sampling

API_KEY_VARIABLE = "MTRL_SAMPLER_KEY"
_PLAIN_SAMPLING = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "watermarking": False}
"""vLLM would otherwise take these from the model's generation_config.json, or its own flags."""
SILENCE_S = 30.0
"""A request that takes this long makes us ask for the models, which must come as quickly."""
MAX_DRAWS = 8
"""Of one turn. A sound model gives the embedding's spare rows almost no probability."""


@dataclass(eq=False)
class Version:
    """Published weights: an adapter that is known by its folder's name, or else the base model."""

    number: int
    folder: Path | None
    open_requests: int = 0


class InferenceServer:
    """It raises ConnectionError for what may pass, and UserError for what will not."""

    def __init__(self, url: str, token_count: int) -> None:
        self._token_count = token_count
        self._url = check_url(url, "sampler_url")
        self.name = public_part(url.strip())
        self._loaded: set[Version] = set()
        self._loading = asyncio.Lock()
        self._takes_adapters = False

    async def require_window(self, window: int) -> None:
        """A shorter one would fail only the long episodes, and so bias the training."""
        reply = await asyncio.wait_for(self._send("models"), SILENCE_S)
        if reply.status_code == 404:
            raise UserError(f"{self._problem(reply)} sampler_url should end in /v1.")
        self._require_success(reply)
        server_window = window
        with contextlib.suppress(ValueError, LookupError, TypeError):
            server_window = int(reply.json()["data"][0]["max_model_len"])
        if server_window < window:
            raise UserError(
                f"{self.name} holds {server_window} tokens, and max_sequence_length is {window}. "
                "Lower that, or raise vLLM's --max-model-len or `mtrl serve`'s max_sequence_length."
            )

    async def complete(
        self,
        version: Version,
        prompt_ids: Sequence[int],
        sampling: Sampling,
        seed: int,
        stop_ids: Collection[int],
    ) -> Sample:
        body = _PLAIN_SAMPLING | {
            "model": version.folder and version.folder.name,
            "prompt": list(prompt_ids),
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "logprobs": 0,
            "return_token_ids": True,
            "ignore_eos": True,
            "stop_token_ids": sorted(stop_ids),
        }
        for draw in range(MAX_DRAWS):
            reply = await self._completion(version, body | {"seed": (seed + draw) % 2**63})
            sample = self._sample(reply, prompt_ids, version, sampling.max_tokens)
            # vLLM draws from all rows of the embedding. The policy is only those that are tokens.
            if all(0 <= token < self._token_count for token in sample.ids):
                return sample
        raise UserError(
            f"{self.name} sampled ids beyond the tokenizer's {self._token_count} in {MAX_DRAWS} "
            "draws of one turn. Check that it serves this model."
        )

    async def unload(self, version: Version) -> None:
        if version.folder and version in self._loaded:
            self._loaded.discard(version)
            await self._request("unload_lora_adapter", {"lora_name": version.folder.name})

    async def _completion(self, version: Version, body: dict[str, Any]) -> httpx.Response:
        await self._load(version)
        reply = await self._request("completions", body)
        if reply.status_code == 404 and version.folder:  # it was restarted
            self._loaded.discard(version)
            await self._load(version)
            reply = await self._request("completions", body)
        self._require_success(reply)
        return reply

    async def _load(self, version: Version) -> None:
        async with self._loading:
            if not version.folder or version in self._loaded:
                return
            body = {"lora_name": version.folder.name, "lora_path": str(version.folder)}
            reply = await self._request("load_lora_adapter", body)
            # A name that is loaded already gets the same status and type as other bad requests.
            if not (reply.status_code == 400 and await self._serves(version.folder.name)):
                self._require_loaded(reply, version.folder)
            self._loaded.add(version)
            self._takes_adapters = True

    async def _serves(self, name: str) -> bool:
        reply = await self._request("models", None)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return any(model["id"] == name for model in reply.json()["data"])
        return False

    def _require_loaded(self, reply: httpx.Response, folder: Path) -> None:
        if reply.status_code == 404 and ErrorBody.of(reply).type == "NotFoundError":
            raise UserError(
                f"{self._problem(reply)} Set sampler_adapter_dir to a folder that the server can "
                f"read. It is {folder.parent}."
            )
        if reply.status_code == 404:
            raise UserError(
                f"{self._problem(reply)} Start vLLM with --enable-lora and "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, or `mtrl serve` with --adapters-from."
            )
        # vLLM answers 500 to any adapter that its engine rejects. All of a job's have one shape,
        # so once a server has taken one, a 500 is an outage.
        if reply.status_code == 500 and not self._takes_adapters:
            raise UserError(
                f"{self._problem(reply)} vLLM needs --enable-lora, and a --max-lora-rank of at "
                "least lora_rank."
            )
        self._require_success(reply)

    async def _request(self, route: str, body: dict[str, Any] | None) -> httpx.Response:
        """A reply may take any time, so long as the server shows that it is alive."""
        sending = asyncio.ensure_future(self._send(route, body))
        try:
            while not (await asyncio.wait([sending], timeout=SILENCE_S))[0]:
                await asyncio.wait_for(self._send("models"), SILENCE_S)
            return sending.result()
        except TimeoutError as error:
            raise ConnectionError(f"{self.name} has stopped answering.") from error
        finally:
            sending.cancel()

    async def _send(self, route: str, body: dict[str, Any] | None = None) -> httpx.Response:
        return await send(under(self._url, route), body, bearer(API_KEY_VARIABLE))

    def _require_success(self, reply: httpx.Response) -> None:
        if is_outage_status(reply.status_code):
            raise ConnectionError(self._problem(reply))
        if reply.status_code == 401:
            raise UserError(f"{self._problem(reply)} Set {API_KEY_VARIABLE}.")
        if not reply.is_success:
            raise UserError(self._problem(reply))

    def _problem(self, reply: httpx.Response) -> str:
        message = quotable(ErrorBody.of(reply).message, API_KEY_VARIABLE)
        return f"{self.name} answered {reply.status_code}: {message}"

    def _sample(
        self, reply: httpx.Response, prompt_ids: Sequence[int], version: Version, most: int
    ) -> Sample:
        try:
            choice = (body := reply.json())["choices"][0]
            if (reason := choice.get("finish_reason")) in INTERRUPTED:
                raise ConnectionError(f"{self.name} ended a reply with '{reason}'.")
            ids = [int(token) for token in choice["token_ids"]]
            logprobs = [float(value) for value in choice["logprobs"]["token_logprobs"]]
            details = (body.get("usage") or {}).get("prompt_tokens_details") or {}
            cached = int(details.get("cached_tokens") or 0)
            if not (0 < len(ids) == len(logprobs) <= most and math.isfinite(sum(logprobs))):
                raise ValueError
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{self.name} sent no token ids with a log-prob for each.") from error
        return Sample(list(prompt_ids), ids, logprobs, version.number, cached_tokens=cached)

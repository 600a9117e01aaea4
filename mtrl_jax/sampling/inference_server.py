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
_NO_ADAPTER_ROUTES = (
    "Start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, or `mtrl serve` with "
    "--adapters-from."
)


@dataclass(eq=False)
class Version:
    """Published weights: an adapter that is known by its folder's name, or else the base model."""

    number: int
    folder: Path | None
    open_requests: int = 0


class InferenceServer:
    """It raises ConnectionError for what may pass, and UserError for what will not."""

    def __init__(self, url: str) -> None:
        self._url = check_url(url, "sampler_url")
        self.name = public_part(url.strip())
        self._loaded: set[Version] = set()
        self._loading = asyncio.Lock()

    async def require_window(self, window: int) -> None:
        """A shorter one would fail only the long episodes, and so bias the training."""
        reply = await asyncio.wait_for(self._send("models"), SILENCE_S)
        self._require_success(reply, {404: "sampler_url should end in /v1."})
        its = window
        with contextlib.suppress(ValueError, LookupError, TypeError):
            its = int(reply.json()["data"][0]["max_model_len"])
        if its < window:
            raise UserError(
                f"{self.name} holds {its} tokens, and max_sequence_length is {window}. Lower "
                "that, or raise vLLM's --max-model-len or `mtrl serve`'s max_sequence_length."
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
            "seed": seed % 2**63,
            "logprobs": 0,
            "return_token_ids": True,
            "ignore_eos": True,
            "stop_token_ids": sorted(stop_ids),
        }
        await self._load(version)
        reply = await self._post("completions", body)
        if reply.status_code == 404 and version.folder:  # it was restarted
            self._loaded.discard(version)
            await self._load(version)
            reply = await self._post("completions", body)
        self._require_success(reply, {})
        return self._sample(reply, prompt_ids, version, sampling.max_tokens)

    async def unload(self, version: Version) -> None:
        if version.folder and version in self._loaded:
            self._loaded.discard(version)
            await self._post("unload_lora_adapter", {"lora_name": version.folder.name})

    async def _load(self, version: Version) -> None:
        async with self._loading:
            if not version.folder or version in self._loaded:
                return
            body = {"lora_name": version.folder.name, "lora_path": str(version.folder)}
            reply = await self._post("load_lora_adapter", body)
            if "already been loaded" not in reply.text:
                hint = _loading_hint(reply.text.lower(), version.folder)
                self._require_success(reply, dict.fromkeys((400, 404, 500), hint))
            self._loaded.add(version)

    async def _post(self, route: str, body: dict[str, Any]) -> httpx.Response:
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

    def _require_success(self, reply: httpx.Response, hints: dict[int, str]) -> None:
        if reply.is_success:
            return
        text = reply.text
        with contextlib.suppress(ValueError, LookupError, TypeError):
            text = str(reply.json()["error"]["message"])
        text = quotable(text, API_KEY_VARIABLE)
        hint = (hints | {401: f"Set {API_KEY_VARIABLE}."}).get(reply.status_code, "")
        kind = ConnectionError if is_outage_status(reply.status_code) and not hint else UserError
        raise kind(f"{self.name} answered {reply.status_code}: {text} {hint}".strip())

    def _sample(
        self, reply: httpx.Response, prompt_ids: Sequence[int], version: Version, most: int
    ) -> Sample:
        try:
            choice = (body := reply.json())["choices"][0]
            ids = [int(token) for token in choice["token_ids"]]
            logprobs = [float(own) for own in choice["logprobs"]["token_logprobs"]]
            details = (body.get("usage") or {}).get("prompt_tokens_details") or {}
            cached = int(details.get("cached_tokens") or 0)
            if not (0 < len(ids) == len(logprobs) <= most and math.isfinite(sum(logprobs))):
                raise ValueError
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{self.name} sent no token ids with a log-prob for each.") from error
        return Sample(list(prompt_ids), ids, logprobs, version.number, cached_tokens=cached)


def _loading_hint(refusal: str, folder: Path) -> str:
    if "rank" in refusal:
        return "vLLM needs a --max-lora-rank of at least lora_rank." * ("max_lora" in refusal)
    if "adapter" not in refusal:
        return _NO_ADAPTER_ROUTES
    return f"Set sampler_adapter_dir to a folder that the server can read. It is {folder.parent}."

"""Posting JSON to the URLs that a user named: agents, reference models and judges."""

import asyncio
import contextlib
import json
import os
import ssl
from functools import cache
from typing import Any

import httpx

from mtrl_jax.errors import UserError, describe
from mtrl_jax.files import MEGABYTE

MAX_REPLY_BYTES = 16 * MEGABYTE
CONNECT_TIMEOUT_S = 10.0
RETRIES = 4
FIRST_BACKOFF_S = 0.5
LONGEST_BACKOFF_S = 60.0


def check_url(url: str, what: str) -> str:
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL as error:
        raise UserError(f"{what} is not a valid URL: {error}") from error
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise UserError(f"{what} should be a URL that starts with http:// or https://.")
    return url.strip()


def public_part(url: str) -> str:
    """Without the password or query, which may be a secret."""
    return str(httpx.URL(url).copy_with(username=None, password=None, query=None))


async def send(url: str, body: Any = None, headers: dict[str, str] | None = None) -> httpx.Response:
    """POST `body`, or GET without one. The caller's deadline bounds the wait for a reply."""
    # A connection each: httpx's pool scans all its connections on every event, which is quadratic.
    client = httpx.AsyncClient(
        verify=_tls() if url.startswith("https") else False,
        timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_S),
        trust_env=httpx.URL(url).host not in ("127.0.0.1", "localhost", "::1"),  # proxies
    )
    method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
    headers = {"Content-Type": "application/json"} | (headers or {})
    try:
        async with client, client.stream(method, url, content=content, headers=headers) as reply:
            received = bytearray()
            async for chunk in reply.aiter_bytes():
                received += chunk
                if len(received) > MAX_REPLY_BYTES:
                    raise ConnectionError(f"{public_part(url)} sent too large a reply.")
    except httpx.HTTPError as error:
        raise ConnectionError(f"No reply from {public_part(url)}: {describe(error)}") from error
    kept = {name: reply.headers[name] for name in ("retry-after",) if name in reply.headers}
    return httpx.Response(reply.status_code, headers=kept, content=bytes(received))


class Endpoint:
    """An OpenAI-compatible server. `base_url` ends in /v1."""

    def __init__(self, base_url: str, model: str | None, api_key_variable: str) -> None:
        self.url = check_url(base_url, "The endpoint").rstrip("/")
        self.model, self._key_variable = model, api_key_variable

    async def chat(self, **body: Any) -> dict[str, Any]:
        """The completion. Without a model's name, the server's only model is used."""
        reply = await self._request("chat/completions", {"model": await self.find_model()} | body)
        try:
            reply["choices"][0]["message"].keys()
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise ConnectionError(f"{public_part(self.url)} sent no chat completion.") from error
        return reply

    async def find_model(self) -> str:
        if self.model is None:
            names = []
            with contextlib.suppress(ConnectionError, TimeoutError, KeyError, TypeError):
                listing = await asyncio.wait_for(
                    self._request("models", None, 0), CONNECT_TIMEOUT_S
                )
                names = [model["id"] for model in listing["data"]]
            if len(names) > 1:
                raise UserError(f"The endpoint has several models. Name one, such as {names[0]}.")
            self.model = names[0] if names else "default"
        return self.model

    async def _request(self, path: str, body: Any, retries: int = RETRIES) -> Any:
        key = os.environ.get(self._key_variable, "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        for attempt in range(retries + 1):
            reply = await send(f"{self.url}/{path}", body, headers)
            if attempt == retries or (reply.status_code != 429 and reply.status_code < 500):
                break
            wait = FIRST_BACKOFF_S * 2**attempt
            with contextlib.suppress(ValueError):
                wait = max(0.0, float(reply.headers.get("retry-after", wait)))
            await asyncio.sleep(min(wait, LONGEST_BACKOFF_S))
        with contextlib.suppress(ValueError, RecursionError):
            if reply.is_success:
                return reply.json()
        text = reply.text.replace(key, "[key]") if key else reply.text
        hint = f" Set {self._key_variable}." if reply.status_code in (401, 403) else ""
        raise ConnectionError(
            f"{public_part(self.url)} answered {reply.status_code}: {text[:300]}{hint}"
        )


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()

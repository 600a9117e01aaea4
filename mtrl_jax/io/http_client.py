"""Posting JSON to the URLs that a user named: agents, reference models and judges."""

import asyncio
import contextlib
import json
import os
import ssl
from functools import cache
from typing import Any, NamedTuple

import httpx

from mtrl_jax.errors import UserError, describe
from mtrl_jax.io.files import MEGABYTE
from mtrl_jax.redaction import HIDDEN, hide_secrets, note_secret_variable

MAX_REPLY_BYTES = 16 * MEGABYTE
CONNECT_TIMEOUT_S = 10.0
RETRIES = 4
FIRST_BACKOFF_S = 0.5
LONGEST_BACKOFF_S = 60.0
OPENAI_KEY, OPENAI_URL = "OPENAI_API_KEY", "https://api.openai.com/v1"
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
_OPTIONAL_FIELDS = ("max_tokens", "temperature", "top_p", "reasoning_content")
INTERRUPTED = ("abort", "error")
"""vLLM's finish reasons for a reply that the server ended, and not the model."""


class ErrorBody(NamedTuple):
    """The `error` object of OpenAI's API, which vLLM shares. A missing field is empty."""

    message: str
    type: str = ""
    param: str = ""
    code: str = ""

    @classmethod
    def of(cls, reply: httpx.Response) -> "ErrorBody":
        try:
            error = reply.json()["error"]
            fields = cls(*(str(error.get(name) or "") for name in cls._fields))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return cls(reply.text)
        return fields._replace(message=fields.message or reply.text)


class Refused(Exception):
    """An endpoint turned a request down for what it held. Sending it again would not help."""


class PromptTooLong(Refused):
    """The prompt does not fit the endpoint's context."""


class UnsupportedField(Refused):
    """The model does not take one of the fields that a request can do without."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field


class Unreachable(ConnectionError):
    """No connection was made."""


def check_url(url: str, what: str) -> str:
    if HIDDEN in url:
        raise UserError(f"{what} holds a secret, which a run does not store. Give the URL again.")
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL as error:
        raise UserError(f"{what} is not a valid URL: {hide_secrets(str(error))}") from error
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise UserError(f"{what} should be a URL that starts with http:// or https://.")
    return url.strip()


def public_part(url: str) -> str:
    """Without the password or query, which may be a secret."""
    return str(httpx.URL(url).copy_with(username=None, password=None, query=None))


def is_local(url: str) -> bool:
    """Whether it is on this machine, so that the environment's proxies must not be used."""
    return httpx.URL(url).host in ("127.0.0.1", "localhost", "::1")


def under(base_url: str, route: str) -> str:
    """The URL of a route beneath a base, with the base's query."""
    base = httpx.URL(base_url)
    return str(base.copy_with(path=f"{base.path.rstrip('/')}/{route}"))


def bearer(key_variable: str | None) -> dict[str, str]:
    """The header for the key in an environment variable, if it holds one."""
    if key_variable:
        note_secret_variable(key_variable)
    return {"Authorization": f"Bearer {key}"} if (key := _key(key_variable)) else {}


def quotable(refusal: str, key_variable: str) -> str:
    """The start of a server's refusal, which may repeat the key that it was sent."""
    return hide_secrets(refusal[:4000].replace(_key(key_variable) or HIDDEN, HIDDEN))[:600]


async def send(url: str, body: Any = None, headers: dict[str, str] | None = None) -> httpx.Response:
    """POST `body`, or GET without one. The caller's deadline bounds the wait for a reply."""
    # A connection each: httpx's pool scans all its connections on every event, which is quadratic.
    client = httpx.AsyncClient(
        verify=_tls() if url.startswith("https") else False,
        timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_S),
        trust_env=not is_local(url),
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
        kind = Unreachable if isinstance(error, httpx.ConnectError) else ConnectionError
        raise kind(f"No reply from {public_part(url)}: {describe(error)}") from error
    kept = {name: reply.headers[name] for name in ("retry-after",) if name in reply.headers}
    return httpx.Response(reply.status_code, headers=kept, content=bytes(received))


class Endpoint:
    """An OpenAI-compatible server. `base_url` ends in /v1."""

    def __init__(self, base_url: str, model: str | None, api_key_variable: str | None) -> None:
        """Unless a variable is named, OPENAI_API_KEY goes only to the server that it is for."""
        self.url, self.model = check_url(base_url, "The endpoint"), model
        home = httpx.URL(os.environ.get("OPENAI_BASE_URL") or OPENAI_URL)
        server = httpx.URL(self.url)
        is_home = (home.scheme, home.netloc) == (server.scheme, server.netloc)
        self._key_variable = api_key_variable or (OPENAI_KEY if is_home else "")
        self.refused_fields: set[str] = set()
        """Those that the model does not take, as reasoning models refuse a temperature."""

    async def chat(self, **body: Any) -> dict[str, Any]:
        """The completion. Without a model's name, the server's only model is used."""
        body = {"model": await self.find_model()} | body
        while True:
            sent = _without(body, self.refused_fields)
            try:
                reply = await self._request("chat/completions", sent)
                break
            except UnsupportedField as refusal:
                self.refused_fields.add(refusal.field)
                if _without(body, self.refused_fields) == sent:
                    raise
        try:
            reply["choices"][0]["message"].keys()
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise ConnectionError(f"{public_part(self.url)} sent no chat completion.") from error
        if (reason := reply["choices"][0].get("finish_reason")) in INTERRUPTED:
            raise ConnectionError(f"{public_part(self.url)} ended a reply with '{reason}'.")
        return reply

    async def find_model(self) -> str:
        if self.model is None:
            names = []
            with contextlib.suppress(ConnectionError, Refused, TimeoutError, KeyError, TypeError):
                listing = await asyncio.wait_for(
                    self._request("models", None, 0), CONNECT_TIMEOUT_S
                )
                names = [model["id"] for model in listing["data"]]
            if len(names) > 1:
                raise UserError(f"The endpoint has several models. Name one, such as {names[0]}.")
            self.model = names[0] if names else "default"
        return self.model

    async def _request(self, path: str, body: Any, retries: int = RETRIES) -> Any:
        for attempt in range(retries + 1):
            wait = FIRST_BACKOFF_S * 2**attempt
            try:
                reply = await send(under(self.url, path), body, bearer(self._key_variable))
            except ConnectionError as error:
                if attempt == retries or isinstance(error, Unreachable):
                    raise
            else:
                if attempt == retries or not is_outage_status(reply.status_code):
                    break
                with contextlib.suppress(ValueError):
                    wait = max(0.0, float(reply.headers.get("retry-after", wait)))
            await asyncio.sleep(min(wait, LONGEST_BACKOFF_S))
        with contextlib.suppress(ValueError, RecursionError):
            if reply.is_success:
                return reply.json()
        text = quotable(reply.text, self._key_variable)
        problem = f"{public_part(self.url)} answered {reply.status_code}: {text}"
        if reply.status_code in (400, 413, 422):
            raise _refusal(reply, problem)
        if reply.status_code in (401, 403):
            fix = self._key_variable or "api_key_variable to the variable that holds its key"
            problem += f" Set {fix}."
        if reply.status_code == 404:
            problem += " Check the model's name, and that the URL ends in /v1."
        raise ConnectionError(problem)


def is_outage_status(status: object) -> bool:
    return isinstance(status, int) and (status in (408, 429) or 500 <= status < 600)


def _key(variable: str | None) -> str:
    return os.environ.get(variable or "", "").strip()


def _refusal(reply: httpx.Response, problem: str) -> Refused:
    error = ErrorBody.of(reply)
    if (
        reply.status_code == 413
        or error.code == CONTEXT_LENGTH_EXCEEDED  # OpenAI and `mtrl serve`
        or error.param in ("input_tokens", "input_text")  # vLLM
    ):
        return PromptTooLong(problem)
    field = error.param.rpartition(".")[2]  # a message's field is named as in messages[1].FIELD
    # Other codes say that the field is known, and that its value is wrong.
    is_unsupported = error.code in (
        "",
        "unsupported_parameter",
        "unsupported_value",
        "unknown_parameter",
    )
    if field in _OPTIONAL_FIELDS and is_unsupported:
        return UnsupportedField(problem, field)
    return Refused(problem)


def _without(body: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    kept = {name: value for name, value in body.items() if name not in refused}
    if "max_tokens" in refused and "max_tokens" in body:
        kept["max_completion_tokens"] = body["max_tokens"]
    messages = [{k: v for k, v in m.items() if k not in refused} for m in body["messages"]]
    return kept | {"messages": messages}


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()

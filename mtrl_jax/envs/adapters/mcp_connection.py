"""A connection to an MCP server, which starts again when it is lost. It needs `mcp`."""

import asyncio
import json
import os
import shlex
import tempfile
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from mtrl_jax.errors import describe, message_of
from mtrl_jax.io.http_client import CONNECT_TIMEOUT_S, bearer, is_local, public_part
from mtrl_jax.redaction import hide_secrets

T = TypeVar("T")
START_TIMEOUT_S = 120.0
CLOSE_TIMEOUT_S = 8.0
_responses: ContextVar[list[httpx2.Response]] = ContextVar("responses")
"""Those to the current task's requests. The SDK reports an HTTP failure as a JSON-RPC error that
a tool could have sent too, so only the response tells the two apart."""


class Connection:
    """It connects at the first request, and again at the first one after the server was lost."""

    def __init__(
        self, server: str | Sequence[str], env: Mapping[str, str], key_variable: str | None
    ) -> None:
        """`server` is a URL, or a command's words."""
        self._server, self._env, self._key_variable = server, env, key_variable
        self._folder = os.getcwd()
        is_url = isinstance(server, str)
        self.name = public_part(str(server)) if is_url else shlex.join(server[:2])
        self._client: asyncio.Future[Client] | None = None
        self._lost = asyncio.Event()
        self._holders: set[asyncio.Task[None]] = set()
        # Not the shared loop: async code on that loop may call `mcp_tools` or `close`, which block.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, name="mtrl-mcp", daemon=True).start()

    def ask(self, request: Callable[[Client], Awaitable[T]]) -> Future[T]:
        """It fails with a ValueError if the request is at fault, and else a ConnectionError."""
        return asyncio.run_coroutine_threadsafe(self._ask(request), self._loop)

    def close(self) -> None:
        """Stops a server that it started."""

        async def finish() -> None:
            self._lost.set()
            if self._holders:
                await asyncio.wait(self._holders, timeout=CLOSE_TIMEOUT_S)

        finishing = asyncio.run_coroutine_threadsafe(finish(), self._loop)
        finishing.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        if threading.current_thread().name != "mtrl-mcp":  # where a garbage collection may call it
            finishing.result()

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    async def _ask(self, request: Callable[[Client], Awaitable[T]]) -> T:
        if self._client is None or self._lost.is_set():
            self._client, self._lost = self._loop.create_future(), asyncio.Event()
            self._holders.add(holder := asyncio.create_task(self._hold(self._client, self._lost)))
            holder.add_done_callback(self._holders.discard)
        lost = self._lost
        client = await asyncio.shield(self._client)
        responses: list[httpx2.Response] = []
        _responses.set(responses)
        try:
            return await request(client)
        except MCPError as error:
            response = responses[-1] if responses else None
            if not lost.is_set() and await self._is_answer(error, response, client):
                details = "" if error.data is None else json.dumps(error.data, ensure_ascii=False)
                raise ValueError(f"{error.message}\n{details}".strip()) from error
            # A server that was restarted no longer knows the session.
            if response is None or response.status_code in (400, 404):
                lost.set()
            cause = self._http_failure(response) or message_of(error)
            raise ConnectionError(f"The MCP server {self.name} failed: {cause}") from error
        except Exception as error:
            if lost.is_set():
                raise ConnectionError(f"The MCP server {self.name} failed: {error}") from error
            raise

    async def _is_answer(
        self, error: MCPError, response: httpx2.Response | None, client: Client
    ) -> bool:
        """Whether the server sent this error about the request, so that the policy may read it."""
        if not isinstance(self._server, str):
            # Over stdio the SDK makes up only this code, which is also JSON-RPC's "server error".
            return error.code != types.CONNECTION_CLOSED or await _is_open(client)
        if response is None or error.code in (types.CONNECTION_CLOSED, types.PARSE_ERROR):
            return False
        if response.status_code == 400:
            return error.code in (types.INVALID_REQUEST, types.INVALID_PARAMS)
        media_type = response.headers.get("content-type", "").lower()
        is_mcp = media_type.startswith(("application/json", "text/event-stream"))
        return response.status_code == 200 and is_mcp

    def _http_failure(self, response: httpx2.Response | None) -> str:
        if response is None or not response.is_error:
            return ""
        status = f"It answered {response.status_code} {response.reason_phrase}."
        if response.status_code in (401, 403):
            fix = self._key_variable or "api_key_variable to the variable that holds its key"
            return f"{status} Set {fix}."
        return status

    def _why_not_connected(self, error: Exception, output: str) -> str:
        if not isinstance(self._server, str):
            said = hide_secrets(output)[-600:].strip()
            cause = describe(error) + (f". It wrote: {said}" if said else "")
            hint = "Give a command that serves MCP over stdio, or a URL that starts with http://."
            return f"{cause.rstrip('.')}. {hint}"
        response = responses[-1] if (responses := _responses.get()) else None
        cause = self._http_failure(response) or f"{describe(error).rstrip('.')}."
        if response is None or response.status_code in (401, 403) or response.is_server_error:
            return cause
        return f"{cause} Give the server's whole URL, which usually ends in /mcp."

    async def _hold(self, opened: asyncio.Future[Client], lost: asyncio.Event) -> None:
        """The client must be entered and left by one task."""
        _responses.set([])
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            try:
                async with (
                    asyncio.timeout(START_TIMEOUT_S) as deadline,
                    Client(self._transport(log)) as client,
                ):
                    deadline.reschedule(None)
                    opened.set_result(client)
                    await lost.wait()
            except Exception as error:
                if not opened.done():
                    log.seek(0)
                    cause = self._why_not_connected(error, log.read())
                    message = f"Cannot connect to the MCP server {self.name}. {cause}"
                    opened.set_exception(ConnectionError(message))
            finally:
                lost.set()

    @asynccontextmanager
    async def _transport(self, log: Any) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            if isinstance(self._server, str):
                http = httpx2.AsyncClient(
                    headers=bearer(self._key_variable),
                    timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT_S),
                    limits=httpx2.Limits(max_connections=None),
                    trust_env=not is_local(self._server),
                    event_hooks={"response": [_record]},
                )
                await stack.enter_async_context(http)
                # A result's size is limited later, with an error that the policy can read.
                streams = streamable_http_client(
                    self._server, http_client=http, max_sse_event_size=None
                )
            else:
                program, *words = self._server
                command = StdioServerParameters(
                    command=program, args=words, env=dict(self._env), cwd=self._folder
                )
                streams = stdio_client(command, log)
            yield await stack.enter_async_context(streams)


async def _record(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        _responses.get([]).append(response)


async def _is_open(client: Client) -> bool:
    try:
        await client.list_tools(cache_mode="bypass")
    except MCPError:
        return False
    return True

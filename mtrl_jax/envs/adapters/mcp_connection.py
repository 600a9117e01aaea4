"""A connection to an MCP server that outlives any one job's event loop. It needs `mcp`."""

import asyncio
import os
import shlex
import tempfile
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from mtrl_jax.errors import describe
from mtrl_jax.io.http_client import CONNECT_TIMEOUT_S, bearer, is_local, public_part
from mtrl_jax.redaction import hide_secrets

T = TypeVar("T")
START_TIMEOUT_S = 120.0
CLOSE_TIMEOUT_S = 8.0
# A policy only chooses a call's arguments, and no arguments cause these.
_LOST = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.INVALID_REQUEST, types.METHOD_NOT_FOUND)
_HTTP_FAILURE = "Server returned an error response"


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
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, name="mtrl-mcp", daemon=True).start()

    def ask(self, request: Callable[[Client], Awaitable[T]]) -> Future[T]:
        """It fails with a ConnectionError where the server, and not the request, is at fault."""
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
        try:
            return await request(client)
        except Exception as error:
            is_protocol = isinstance(error, MCPError)
            if isinstance(error, MCPError) and error.code in _LOST:
                lost.set()
            if lost.is_set() or (is_protocol and str(error) == _HTTP_FAILURE):
                raise ConnectionError(f"The MCP server {self.name} failed: {error}") from error
            raise

    async def _hold(self, opened: asyncio.Future[Client], lost: asyncio.Event) -> None:
        """The client must be entered and left by one task."""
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
                    said = hide_secrets(log.read())[-600:].strip()
                    cause = describe(error) + (f". It wrote: {said}" if said else "")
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
                )
                await stack.enter_async_context(http)
                streams = streamable_http_client(self._server, http_client=http)
            else:
                program, *words = self._server
                command = StdioServerParameters(
                    command=program, args=words, env=dict(self._env), cwd=self._folder
                )
                streams = stdio_client(command, log)
            yield await stack.enter_async_context(streams)

"""The tools of a Model Context Protocol server."""

import asyncio
import json
import os
import shlex
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from mtrl_jax.envs.tools import Tool
from mtrl_jax.errors import UserError, describe, message_of
from mtrl_jax.io.http_client import check_url


class McpTools(list[Tool]):
    """The server stops at `close`, at the end of a `with` block, or once nothing uses its tools."""

    def __init__(self, server: "_Server") -> None:
        super().__init__(server.tools())
        self.close = server.close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def mcp_tools(
    server: str | Sequence[str | os.PathLike[str]],
    *,
    env: Mapping[str, str] | None = None,
    api_key_variable: str | None = None,
) -> McpTools:
    """The tools of the server at a streamable HTTP URL, or of a command that serves over stdio.

    A command is run without a shell, and gets `env` and a few harmless variables such as PATH.
    A URL is sent the key in the variable that `api_key_variable` names.
    """
    try:
        from mtrl_jax.envs.adapters.mcp_connection import Connection
    except ImportError as error:
        raise UserError("mcp_tools needs the `mcp` extra: pip install 'mcp>=2.3'.") from error
    target = _url_or_words(server)
    if env if isinstance(target, str) else api_key_variable:
        raise UserError("mcp_tools: env is for a command, and api_key_variable for a URL.")
    if api_key_variable and not os.environ.get(api_key_variable):
        raise UserError("mcp_tools: the variable that api_key_variable names is not set.")
    opened = _Server(Connection(target, env or {}, api_key_variable))
    try:
        return McpTools(opened)
    except Exception as error:
        opened.close()
        raise UserError(message_of(error)) from error


class _Server:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.close = weakref.finalize(self, connection.close)

    def tools(self) -> list[Tool]:
        try:
            listed = self._connection.ask(_list_tools).result()
        except (ValueError, TimeoutError) as error:
            name = self._connection.name
            raise ValueError(f"The MCP server {name} lists no tools. {describe(error)}") from error
        if not listed:
            raise ValueError(f"The MCP server {self._connection.name} has no tools.")
        return [
            Tool(
                tool.name,
                tool.description or "",
                tool.input_schema,
                partial(self._call, tool.name),
                is_destructive=_is_destructive(tool.annotations),
            )
            for tool in listed
        ]

    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        if not self.close.alive:
            raise ConnectionError(f"The MCP server {self._connection.name} was closed.")
        asked = self._connection.ask(lambda client: client.call_tool(name, arguments))
        result = await asyncio.wrap_future(asked)
        texts = [_text_of(block) for block in result.content]
        data = result.structured_content
        if data is not None and not _is_spelled_out(data, texts):
            texts.append(json.dumps(data, ensure_ascii=False))
        text = "\n".join(texts)
        if result.is_error:
            raise ValueError(text)
        return text


def _url_or_words(server: Any) -> str | list[str]:
    if isinstance(server, str) and "://" in server.strip().partition(" ")[0]:
        return check_url(server, "The MCP server")
    try:
        words = shlex.split(server) if isinstance(server, str) else list(map(os.fspath, server))
    except (TypeError, ValueError):
        words = []
    if not words or isinstance(server, Mapping):
        raise UserError("mcp_tools takes a URL, or a command such as 'python server.py'.")
    return words


async def _list_tools(client: Any) -> list[Any]:
    tools, cursor = [], None
    async with asyncio.timeout(60):
        while True:
            page = await client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools


def _is_destructive(hints: Any) -> bool:
    """By the protocol, a tool that says it writes is destructive unless it says otherwise."""
    if hints is None or hints.read_only_hint:
        return False
    return (
        hints.read_only_hint is False if hints.destructive_hint is None else hints.destructive_hint
    )


def _is_spelled_out(data: Any, texts: Sequence[str]) -> bool:
    """Whether the text blocks repeat a result's structured content, as the protocol recommends."""
    if any(_spells(text, data) for text in texts):
        return True
    # The SDKs wrap what is not an object as {"result": ...}, and give each item of a list a block.
    if isinstance(data, dict) and len(data) == 1:
        return _is_spelled_out(next(iter(data.values())), texts)
    return isinstance(data, list) and 0 < len(data) == len(texts) and all(map(_spells, texts, data))


def _spells(text: str, value: Any) -> bool:
    try:
        return text == value or json.loads(text) == value
    except (ValueError, RecursionError):
        return False


def _text_of(block: Any) -> str:
    """Models here read only text, so an image or a sound is just named."""
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{block.type} {getattr(block, 'uri', 'left out')}]" if text is None else text

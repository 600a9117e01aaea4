"""A real MCP server: over stdio, or over HTTP on the port that it is given."""

import os
import sys
import time
from pathlib import Path
from typing import Any

from mcp import MCPError
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent, ToolAnnotations

server = MCPServer("shop")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def count_stock(item: int) -> int:
    """How many of an item are in the warehouse."""
    if "HANG" in os.environ:
        Path("hung").write_text(str(os.getpid()))
        time.sleep(100)
    if item < 0:
        raise ToolError("No such item.")
    return item % 2


@server.tool(annotations=ToolAnnotations(destructive_hint=True))
def wipe() -> str:
    """Empty the warehouse."""
    Path("wiped").touch()
    return "wiped"


@server.tool(annotations=ToolAnnotations(read_only_hint=False))
def about() -> list:
    """The server's process, and what it was told."""
    return [f"{os.getpid()} {os.environ.get('SHOP')}", Image(data=b"", format="png")]


if "MORE" in os.environ:

    @server.tool()
    def refuse(code: int) -> str:
        """A protocol error, from this process."""
        raise MCPError(code, f"No order in {os.getpid()}.", {"try": "A1"})

    @server.tool()
    def summarise(is_error: bool = False) -> CallToolResult:
        """Text that leaves the data out."""
        text = [TextContent(type="text", text="Found 1 order.")]
        return CallToolResult(content=text, structured_content={"ids": ["Ä1"]}, is_error=is_error)

    @server.tool()
    def echo(value: str | list | dict) -> str | list[Any] | dict[str, Any]:
        """Text that repeats the data."""
        return value


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()

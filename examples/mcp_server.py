"""A small MCP server to try `mcp_tools` on. It needs the `mcp` extra."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("warehouse", log_level="WARNING")


@server.tool()
def count_stock(item: int) -> int:
    """How many of an item are in the warehouse."""
    return item * item % 11 % 3


server.run()

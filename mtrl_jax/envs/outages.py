"""Telling the infrastructure's failures from the policy's mistakes."""

import errno

from mtrl_jax.io.http_client import is_outage_status

# By name, so that each client library's count without being imported.
_KINDS = {
    *("ConnectionError", "TimeoutError", "MemoryError", "gaierror", "herror", "SSLError"),
    *("IncompleteRead", "Timeout", "TransportError", "ChunkedEncodingError", "MaxRetryError"),
    *("ClientConnectionError", "APIConnectionError", "HTTPClientError"),
    *("ClosedResourceError", "BrokenResourceError", "EndOfStream"),
}
_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENOSPC, errno.EMFILE}
_MCP_CONNECTION_CLOSED, _MCP_TIMED_OUT = -32000, -32001


def is_outage(error: BaseException) -> bool:
    """Whether it, or what caused it, is a failure of the network, a service or this machine."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_outage, error.exceptions))
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if kinds & _KINDS or getattr(error, "errno", None) in _ERRNOS:
        return True
    if kinds & {"McpError", "MCPError"}:
        code = getattr(getattr(error, "error", None), "code", None)
        return code in (_MCP_CONNECTION_CLOSED, _MCP_TIMED_OUT)
    for holder in (error, getattr(error, "response", None)):
        if any(is_outage_status(getattr(holder, name, 0)) for name in ("status_code", "status")):
            return True
    if "URLError" in kinds and "HTTPError" not in kinds:
        return isinstance(getattr(error, "reason", None), OSError)
    # A ValueError is how a tool hands a failure to the policy on purpose.
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    return cause is not None and not isinstance(error, ValueError) and is_outage(cause)

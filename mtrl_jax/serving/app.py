"""What our two HTTP servers share: limits on requests, error replies, starting and stopping."""

import asyncio
import ipaddress
import json
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mtrl_jax.errors import RunError, UserError
from mtrl_jax.io.files import MEGABYTE
from mtrl_jax.io.http_client import CONTEXT_LENGTH_EXCEEDED
from mtrl_jax.rollouts.responders import ContextFull

MAX_BODY_BYTES = 4 * MEGABYTE
MAX_NESTING = 64
MAX_VALUES = 200_000
BODY_TIMEOUT_S = 30.0
Body = TypeVar("Body", bound=BaseModel)


class NotFound(UserError):
    """An adapter is not where a request says. vLLM answers that with a `NotFoundError`."""


def new_app() -> FastAPI:
    # The interactive docs would load scripts from a third party.
    app = FastAPI(openapi_url=None)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return json_response(error_body(error.detail), error.status_code)
        if isinstance(error, NotFound):
            return json_response(error_body(str(error), type="NotFoundError"), 404)
        if isinstance(error, ContextFull):
            return json_response(error_body(str(error), code=CONTEXT_LENGTH_EXCEEDED), 400)
        return json_response(error_body(str(error)), 500 if isinstance(error, RunError) else 400)

    for kind in (HTTPException, UserError, RunError, ClientDisconnect):
        app.add_exception_handler(kind, refuse)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    return app


def error_body(message: str, **fields: str) -> dict[str, Any]:
    """SageMaker's SDK reads `Message`, and OpenAI's clients read `error`."""
    error = {"message": message, "type": "invalid_request_error"} | fields
    return {"Message": message, "error": error}


def json_response(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def model_list(*names: str, **more: Any) -> Response:
    models = [
        {"id": n, "object": "model", "created": 0, "owned_by": "mtrl_jax", **more} for n in names
    ]
    return json_response({"object": "list", "data": models})


async def read_body(request: Request, shape: type[Body]) -> Body:
    too_large = HTTPException(413, f"The body is larger than {MAX_BODY_BYTES // MEGABYTE} MB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError as error:
        raise HTTPException(408, f"The body took over {BODY_TIMEOUT_S:g} s to arrive.") from error
    try:
        return shape.model_validate(parse_json(body))
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}."
        ) from None


def parse_json(body: bytes | bytearray) -> Any:
    too_deep = UserError(f"The JSON is nested more than {MAX_NESTING} deep.")
    try:
        level = [parsed := json.loads(body)]
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise UserError(f"The body is not valid JSON: {error}") from None
    values = 0
    for _ in range(MAX_NESTING):
        nested = [
            value.values() if isinstance(value, dict) else value
            for value in level
            if isinstance(value, dict | list)
        ]
        if (values := values + sum(map(len, nested))) > MAX_VALUES:
            raise UserError(f"The JSON has more than {MAX_VALUES:,} values.")
        level = [value for container in nested for value in container]
    if any(isinstance(value, dict | list) for value in level):
        raise too_deep
    return parsed


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}") from error
    # Accepted sockets inherit this. Without it each small reply waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the job's


@asynccontextmanager
async def serving(app: FastAPI, listener: socket.socket) -> AsyncIterator[None]:
    # No access log: a rollout's id is its credential, and stands in its URL.
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([running], timeout=3)
        listener.close()

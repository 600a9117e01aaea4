"""An OpenAI-compatible server for a base model or a run."""

import asyncio
import os
import socket
from pathlib import Path
from typing import Any

from fastapi import FastAPI

from mtrl_jax.errors import UserError
from mtrl_jax.io.display import Display
from mtrl_jax.model import runtime
from mtrl_jax.serving.app import is_loopback, listen, serving, url_of
from mtrl_jax.serving.policy_server import policy_app
from mtrl_jax.training.sources import PolicySource

API_KEY_VARIABLE = "MTRL_API_KEY"


def serve(
    *,
    model: str | None = None,
    run: str | Path | None = None,
    checkpoint: int | str | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    **overrides: Any,
) -> None:
    """Serve until interrupted. Beyond loopback it needs `api_key`, or MTRL_API_KEY."""
    api_key = api_key or os.environ.get(API_KEY_VARIABLE)
    if not api_key and not is_loopback(host):
        raise UserError(f"To serve on {host}, set the environment variable {API_KEY_VARIABLE}.")
    runtime.prepare()
    # In bfloat16 a reply would depend on which other requests share its batch.
    overrides = {"compute_dtype": "float32" if runtime.on_cpu() else "auto"} | overrides
    source = PolicySource.open(model, run, checkpoint, overrides)
    with (
        listen(host, port) as listener,
        source.load().responding(shares_time=True) as responder,
    ):
        app = policy_app(responder, source.recipe.sampling, source.name, api_key)
        Display().say(f"Serving {source.title} at {url_of(listener)}/v1")
        asyncio.run(_forever(app, listener))


async def _forever(app: FastAPI, listener: socket.socket) -> None:
    async with serving(app, listener):
        await asyncio.Event().wait()

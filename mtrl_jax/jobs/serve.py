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
from mtrl_jax.model.adapters import read_adapter
from mtrl_jax.model.transformer import Weights
from mtrl_jax.serving.adapter_shelf import AdapterShelf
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
    adapters_from: str | Path | None = None,
    **overrides: Any,
) -> None:
    """Serve until interrupted. Beyond loopback it needs `api_key`, or MTRL_API_KEY.

    With `adapters_from`, clients may load the adapters that lie beneath that folder.
    """
    api_key = api_key or os.environ.get(API_KEY_VARIABLE)
    if not api_key and not is_loopback(host):
        raise UserError(f"To serve on {host}, set the environment variable {API_KEY_VARIABLE}.")
    runtime.prepare()
    # In bfloat16 a reply would depend on which other requests share its batch.
    overrides = {"compute_dtype": "float32" if runtime.on_cpu() else "auto"} | overrides
    folder = Path(adapters_from).expanduser().resolve() if adapters_from else None
    if folder and not folder.is_dir():
        raise UserError(f"--adapters-from: {folder} is not a folder.")
    source = PolicySource.open(model, run, checkpoint, overrides, trains=bool(folder))
    if folder and not source.recipe.lora_rank:
        raise UserError("--adapters-from needs a lora_rank above 0.")
    with (
        listen(host, port) as listener,
        (policy := source.load()).responding(shares_time=True) as responder,
    ):

        def read(path: Path) -> Weights:
            return policy.weights | {
                "lora": read_adapter(path, policy.model, policy.weights["lora"])
            }

        shelf = AdapterShelf(responder.sampler, policy.weights, folder, read)
        tokens, sampling = policy.model.config.token_count, source.recipe.sampling
        app = policy_app(responder, shelf, tokens, sampling, source.name, api_key)
        Display().say(f"Serving {source.title} at {url_of(listener)}/v1")
        asyncio.run(_forever(app, listener))


async def _forever(app: FastAPI, listener: socket.socket) -> None:
    async with serving(app, listener):
        await asyncio.Event().wait()

"""An OpenAI-compatible server for a base model or a run."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from mtrl_jax.chat.messages import clean_messages, clean_tools
from mtrl_jax.errors import UserError
from mtrl_jax.jobs import runtime
from mtrl_jax.jobs.display import Display
from mtrl_jax.jobs.models import Subject
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Sampling, Turn
from mtrl_jax.rollouts import http
from mtrl_jax.rollouts.chat_request import ChatRequest
from mtrl_jax.rollouts.openai_api import complete
from mtrl_jax.rollouts.policies import ChatCall, ModelPolicy

API_KEY_VARIABLE = "MTRL_API_KEY"
MAX_OPEN_REQUESTS = 1024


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
    if not api_key and not http.is_loopback(host):
        raise UserError(f"To serve on {host}, set the environment variable {API_KEY_VARIABLE}.")
    runtime.prepare()
    # In bfloat16 a reply would depend on which other requests share its batch.
    overrides = {"compute_dtype": "float32" if runtime.on_cpu() else "auto"} | overrides
    subject = Subject.open(model, run, checkpoint, overrides)
    with (
        http.listen(host, port) as listener,
        subject.model.sampling(subject.weights()) as (policy, sampler),
    ):
        sampler.shares_time = True
        app = policy_app(policy, subject.recipe, subject.name, api_key)
        Display().say(f"Serving {subject.title} at {http.url_of(listener)}/v1")
        asyncio.run(_forever(app, listener))


def policy_app(policy: ModelPolicy, recipe: Recipe, name: str, api_key: str | None) -> FastAPI:
    app, slots = http.new_app(), asyncio.Semaphore(MAX_OPEN_REQUESTS)

    def authorize(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong.")

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        authorize(request)
        return http.model_list(name)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        authorize(request)
        asked = await http.read_body(request, ChatRequest)
        temperature = recipe.temperature if asked.temperature is None else asked.temperature
        cap = asked.token_cap or recipe.sampling_max_tokens
        sampling = Sampling(cap, temperature, asked.top_p or recipe.sampling_top_p, asked.stop)
        seed = secrets.randbits(63) if asked.seed is None else asked.seed
        messages, tools = clean_messages(asked.messages), clean_tools(asked.offered_tools)

        async def generate(number: int, on_text: Callable[[str], None] | None) -> Turn:
            if slots.locked():
                raise HTTPException(429, f"{MAX_OPEN_REQUESTS} requests are open already.")
            async with slots:
                call = ChatCall(
                    messages, tools, sampling, seed + number, on_text=on_text, choice=asked.choice
                )
                return await policy(call)

        return await complete(request, asked, generate, policy.token_text)

    return app


async def _forever(app: FastAPI, listener: socket.socket) -> None:
    async with http.serving(app, listener):
        await asyncio.Event().wait()

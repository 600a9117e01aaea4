"""The routes of `mtrl serve`: OpenAI's chat completions, and vLLM's routes for a trainer."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from mtrl_jax.chat.messages import clean_messages, clean_tools
from mtrl_jax.records import Sampling, Turn
from mtrl_jax.rollouts.responders import ChatCall, ModelResponder, OnText
from mtrl_jax.serving.adapter_shelf import AdapterShelf
from mtrl_jax.serving.app import error_body, json_response, model_list, new_app, read_body
from mtrl_jax.serving.chat_request import ChatRequest
from mtrl_jax.serving.openai_api import cancel_on_disconnect, complete
from mtrl_jax.serving.token_api import CompletionRequest, LoadRequest, UnloadRequest, complete_ids

MAX_OPEN_REQUESTS = 1024


def policy_app(
    responder: ModelResponder,
    shelf: AdapterShelf,
    token_count: int,
    defaults: Sampling,
    name: str,
    api_key: str | None,
) -> FastAPI:
    app, slots = new_app(), asyncio.Semaphore(MAX_OPEN_REQUESTS)

    def authorize(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong.")

    @asynccontextmanager
    async def admitted(model: str | None) -> AsyncIterator[None]:
        if slots.locked():
            raise HTTPException(429, f"{MAX_OPEN_REQUESTS} requests are open already.")
        async with slots, shelf.running(model):
            yield

    def require_known(model: str | None) -> None:
        if model not in (None, name, *shelf.adapters):
            raise HTTPException(404, f"The model `{model!s:.256}` does not exist.")

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        authorize(request)
        return model_list(name, *shelf.adapters, max_model_len=responder.window)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        authorize(request)
        asked = await read_body(request, ChatRequest)
        temperature = defaults.temperature if asked.temperature is None else asked.temperature
        cap = asked.token_cap or defaults.max_tokens
        sampling = Sampling(cap, temperature, asked.top_p or defaults.top_p, asked.stop)
        seed = secrets.randbits(63) if asked.seed is None else asked.seed
        messages, tools = clean_messages(asked.messages), clean_tools(asked.offered_tools)
        chat_format = responder.chat.with_kwargs(asked.chat_template_kwargs)
        respond = ModelResponder(chat_format, responder.sampler, responder.window)

        async def generate(number: int, on_text: OnText | None) -> Turn:
            if shelf.folder:  # otherwise any name will do
                require_known(asked.model)
            async with admitted(asked.model):
                call = ChatCall(
                    messages, tools, sampling, seed + number, on_text=on_text, choice=asked.choice
                )
                return await respond(call)

        return await complete(request, asked, generate, responder.token_text)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        authorize(request)
        asked = await read_body(request, CompletionRequest)

        async def generate() -> dict[str, Any]:
            require_known(asked.model)
            async with admitted(asked.model):
                return await complete_ids(responder, token_count, asked)

        work = asyncio.ensure_future(generate())
        watcher = asyncio.create_task(cancel_on_disconnect(request, work))
        try:
            await asyncio.wait([work])
        finally:
            watcher.cancel()
            work.cancel()
        if work.cancelled():
            return json_response(error_body("The request was cancelled."), 400)
        return json_response(work.result())

    async def load_adapter(request: Request) -> Response:
        authorize(request)
        asked = await read_body(request, LoadRequest)
        if asked.lora_name == name:
            raise HTTPException(400, f"An adapter cannot take the model's name, {name}.")
        await shelf.load(asked.lora_name, asked.lora_path)
        return json_response({"status": "ok"})

    async def unload_adapter(request: Request) -> Response:
        authorize(request)
        shelf.unload((await read_body(request, UnloadRequest)).lora_name)
        return json_response({"status": "ok"})

    if shelf.folder:
        app.post("/v1/load_lora_adapter")(load_adapter)
        app.post("/v1/unload_lora_adapter")(unload_adapter)
    return app

"""The routes of `mtrl serve`: one policy, through OpenAI's chat-completions API."""

import asyncio
import secrets

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from mtrl_jax.chat.messages import clean_messages, clean_tools
from mtrl_jax.records import Sampling, Turn
from mtrl_jax.rollouts.responders import ChatCall, ModelResponder, OnText
from mtrl_jax.serving.app import model_list, new_app, read_body
from mtrl_jax.serving.chat_request import ChatRequest
from mtrl_jax.serving.openai_api import complete

MAX_OPEN_REQUESTS = 1024


def policy_app(
    responder: ModelResponder, defaults: Sampling, name: str, api_key: str | None
) -> FastAPI:
    app, slots = new_app(), asyncio.Semaphore(MAX_OPEN_REQUESTS)

    def authorize(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong.")

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        authorize(request)
        return model_list(name)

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
            if slots.locked():
                raise HTTPException(429, f"{MAX_OPEN_REQUESTS} requests are open already.")
            async with slots:
                call = ChatCall(
                    messages, tools, sampling, seed + number, on_text=on_text, choice=asked.choice
                )
                return await respond(call)

        return await complete(request, asked, generate, responder.token_text)

    return app

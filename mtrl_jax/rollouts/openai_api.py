"""OpenAI's chat-completions protocol, for the rollout server and for `mtrl serve`."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any, Literal

from fastapi import Request
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from mtrl_jax.records import Sample, Turn
from mtrl_jax.rollouts.http import error_body, json_response

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
Generate = Callable[[Callable[[str], None] | None], Awaitable[Turn]]
"""Makes the turn, telling its argument the reply's content as that grows."""


class ChatRequest(BaseModel):
    """The fields that we act on. Clients send many more, which are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    messages: list[Any]
    model: str | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int | None = None
    n: Literal[1] | None = 1
    stop: Annotated[
        list[_Stop],
        Field(max_length=16),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop or []),
    ] = []

    @property
    def token_cap(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def offered_tools(self) -> list[Any]:
        return [] if self.tool_choice == "none" else self.tools or []


async def complete(request: Request, asked: ChatRequest, generate: Generate) -> Response:
    """Answer in one piece or as server-sent events. A client that leaves stops the generation."""
    loop, texts = asyncio.get_running_loop(), asyncio.Queue[str | None]()

    def on_text(text: str) -> None:
        loop.call_soon_threadsafe(texts.put_nowait, text)

    work = asyncio.ensure_future(generate(on_text if asked.stream else None))
    work.add_done_callback(lambda _: texts.put_nowait(None))
    watcher = asyncio.create_task(_cancel_on_disconnect(request, work))
    try:
        # The status line waits for the first token, so that a refusal is still a 4xx.
        first = await texts.get()
    except BaseException:
        work.cancel()
        raise
    finally:
        watcher.cancel()
    if work.cancelled():
        return json_response(error_body("The request was cancelled."), 400)
    if work.done():
        work.result()
    head = {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "created": int(time.time()),
        "model": asked.model or "default",
    }
    if asked.stream:
        chunks = _chunks(
            head, first, texts, work, (asked.stream_options or {}).get("include_usage")
        )
        return StreamingResponse(chunks, media_type="text/event-stream")
    turn = work.result()
    message = turn.reply | {
        "content": turn.reply["content"] or (None if "tool_calls" in turn.reply else "")
    }
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(turn)}
    return json_response(
        head | {"object": "chat.completion", "choices": [choice], "usage": _usage(turn)}
    )


async def _cancel_on_disconnect(request: Request, work: asyncio.Future[Turn]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    work.cancel()


async def _chunks(
    head: dict[str, Any],
    text: str | None,
    texts: asyncio.Queue[str | None],
    work: asyncio.Future[Turn],
    with_usage: Any,
) -> AsyncIterator[str]:
    def event(**body: Any) -> str:
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | body)}\n\n"

    def delta(finish_reason: str | None = None, **change: Any) -> str:
        return event(choices=[{"index": 0, "delta": change, "finish_reason": finish_reason}])

    try:
        yield delta(role="assistant", content="")
        sent = 0
        while text is not None:
            if len(text) > sent:
                yield delta(content=text[sent:])
                sent = len(text)
            text = await texts.get()
        if work.cancelled() or work.exception():
            yield event(**error_body("cancelled" if work.cancelled() else str(work.exception())))
            return
        reply = (turn := work.result()).reply
        if "reasoning_content" in reply:
            yield delta(reasoning_content=reply["reasoning_content"])
        if rest := reply["content"][sent:]:
            yield delta(content=rest)
        for index, call in enumerate(reply.get("tool_calls", ())):
            yield delta(tool_calls=[call | {"index": index}])
        yield delta(_finish_reason(turn))
        if with_usage:
            yield event(choices=[], usage=_usage(turn))
        yield "data: [DONE]\n\n"
    finally:
        work.cancel()


def _finish_reason(turn: Turn) -> str:
    return "tool_calls" if "tool_calls" in turn.reply else "length" if turn.truncated else "stop"


def _usage(turn: Turn) -> dict[str, Any]:
    sample = turn.sample or Sample((), (), ())
    return {
        "prompt_tokens": len(sample.prompt_ids),
        "completion_tokens": len(sample.ids),
        "total_tokens": len(sample.prompt_ids) + len(sample.ids),
        "prompt_tokens_details": {"cached_tokens": sample.cached_tokens},
    }

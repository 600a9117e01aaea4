"""OpenAI's chat-completions protocol, for the rollout server and for `mtrl serve`."""

import asyncio
import json
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from fastapi import Request
from fastapi.responses import Response, StreamingResponse

from mtrl_jax.errors import UserError
from mtrl_jax.records import Sample, Turn
from mtrl_jax.rollouts.responders import OnText
from mtrl_jax.serving.app import error_body, json_response
from mtrl_jax.serving.chat_request import ChatRequest

Generate = Callable[[int, OnText | None], Awaitable[Turn]]
"""Makes the reply of that number, telling its second argument the texts as they grow."""
Texts = Mapping[str, str]
TokenText = Callable[[int], str]


async def complete(
    request: Request, asked: ChatRequest, generate: Generate, token_text: TokenText | None
) -> Response:
    """Answer in one piece or as server-sent events. A client that leaves stops the generation."""
    if asked.logprobs and not token_text:
        raise UserError("logprobs: this policy gives none.")
    token_text = token_text if asked.logprobs else None
    loop, texts = asyncio.get_running_loop(), asyncio.Queue[Texts | None]()

    def on_text(text: Texts) -> None:
        loop.call_soon_threadsafe(texts.put_nowait, text)

    async def generate_all() -> list[Turn]:
        """Only the first reply is streamed as it grows."""
        watchers = [on_text if asked.stream else None, *[None] * (asked.n - 1)]
        replies = [asyncio.ensure_future(generate(*pair)) for pair in enumerate(watchers)]
        try:
            return await asyncio.gather(*replies)
        finally:
            for reply in replies:
                reply.cancel()

    work = asyncio.ensure_future(generate_all())
    work.add_done_callback(lambda _: texts.put_nowait(None))
    watcher = asyncio.create_task(cancel_on_disconnect(request, work))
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
        with_usage = (asked.stream_options or {}).get("include_usage")
        chunks = _chunks(head, first, texts, work, with_usage, token_text)
        return StreamingResponse(chunks, media_type="text/event-stream")
    choices = []
    for index, turn in enumerate(turns := work.result()):
        content = turn.reply["content"] or (None if "tool_calls" in turn.reply else "")
        message = turn.reply | {"content": content}
        choices.append({"index": index, "message": message, **_ending(turn, token_text)})
    return json_response(
        head | {"object": "chat.completion", "choices": choices, "usage": _usage(turns)}
    )


async def cancel_on_disconnect(request: Request, work: asyncio.Future[Any]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    work.cancel()


async def _chunks(
    head: dict[str, Any],
    text: Texts | None,
    texts: asyncio.Queue[Texts | None],
    work: asyncio.Future[list[Turn]],
    with_usage: Any,
    token_text: TokenText | None,
) -> AsyncIterator[str]:
    def event(**body: Any) -> str:
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | body)}\n\n"

    def delta(index: int = 0, **change: Any) -> str:
        return event(choices=[{"index": index, "delta": change, "finish_reason": None}])

    sent: Counter[tuple[int, str]] = Counter()

    def news(index: int, so_far: Texts) -> Iterator[str]:
        for field in ("reasoning_content", "content"):
            if new := so_far.get(field, "")[sent[index, field] :]:
                sent[index, field] += len(new)
                yield delta(index, **{field: new})

    try:
        yield delta(role="assistant", content="")
        while text is not None:
            for chunk in news(0, text):
                yield chunk
            text = await texts.get()
        if work.cancelled() or work.exception():
            yield event(**error_body("cancelled" if work.cancelled() else str(work.exception())))
            return
        for index, turn in enumerate(work.result()):
            if index:
                yield delta(index, role="assistant", content="")
            for chunk in news(index, turn.reply):
                yield chunk
            for number, call in enumerate(turn.reply.get("tool_calls", ())):
                yield delta(index, tool_calls=[call | {"index": number}])
            yield event(choices=[{"index": index, "delta": {}, **_ending(turn, token_text)}])
        if with_usage:
            yield event(choices=[], usage=_usage(work.result()))
        yield "data: [DONE]\n\n"
    finally:
        work.cancel()


def _ending(turn: Turn, token_text: TokenText | None) -> dict[str, Any]:
    reason = "length" if turn.truncated else "tool_calls" if "tool_calls" in turn.reply else "stop"
    if not (token_text and turn.sample):
        return {"finish_reason": reason}
    tokens = [
        {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
        for text, logprob in zip(
            map(token_text, turn.sample.ids), turn.sample.logprobs, strict=True
        )
    ]
    return {"finish_reason": reason, "logprobs": {"content": tokens}}


def _usage(turns: Sequence[Turn]) -> dict[str, Any]:
    return usage([turn.sample or Sample((), (), ()) for turn in turns])


def usage(samples: Sequence[Sample]) -> dict[str, Any]:
    prompt, written = len(samples[0].prompt_ids), sum(len(sample.ids) for sample in samples)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": written,
        "total_tokens": prompt + written,
        "prompt_tokens_details": {"cached_tokens": samples[0].cached_tokens},
    }

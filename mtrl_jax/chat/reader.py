"""The ids of one reply, read as reasoning, content and calls while they are sampled and after."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mtrl_jax.chat.replies.base import ReplyFormat, before_any
from mtrl_jax.chat.tokens import Tokens, unescape
from mtrl_jax.records import Message, ToolSchema


@dataclass(frozen=True)
class ReplyReader:
    tokens: Tokens
    format: ReplyFormat
    stop_ids: Collection[int]
    in_thought: bool
    """Whether the prompt has begun a thought, which the reply goes on with."""
    tools: Sequence[ToolSchema]
    stop: Sequence[str]
    """Text that ends the reply, unless it stands in the reasoning."""

    def message(self, ids: Sequence[int]) -> Message:
        reasoning, body = self._split(self._text(ids))
        for marker in self.stop:
            body = body.partition(marker)[0]
        content, calls = self.format.parse(body, self.tools) if self.tools else (body, [])
        for call in calls:
            call["function"] = {key: unescape(text) for key, text in call["function"].items()}
        optional = {"reasoning_content": unescape(reasoning), "tool_calls": calls}
        given = {key: value for key, value in optional.items() if value}
        return {"role": "assistant", "content": unescape(content)} | given

    def settled(self, ids: Sequence[int]) -> dict[str, str]:
        """What the texts of `message` will begin with, however the reply goes on."""
        text = self._text(ids).rstrip("\ufffd")  # U+FFFD: half a character
        reasoning, body = ("", "") if self.format.is_undecided(text) else self._split(text)
        reasoning, body = (
            before_any(reasoning, [self.format.thought_end]),
            before_any(body, self.stop),
        )
        content = self.format.settled(body) if self.tools else body
        return {
            "reasoning_content": unescape(reasoning).rstrip(),
            "content": unescape(content).rstrip(),
        }

    def body(self, ids: Sequence[int]) -> str:
        """The reply without its reasoning."""
        return self._split(self._text(ids))[1]

    def meets_stop(self, ids: Sequence[int]) -> bool:
        """`has_stop`, for a reply that had none before its last token. It reads only the end."""
        # A token holds at least one byte. One more lets a tokenizer drop a leading space.
        reach = 1 + max((len(text.encode(errors="replace")) for text in self.stop), default=0)
        ending = self.tokens.decode(ids[-reach:])
        return any(text in ending for text in self.stop) and self.has_stop(ids)

    def has_stop(self, ids: Sequence[int]) -> bool:
        return bool(self.stop) and any(map(self.body(ids).__contains__, self.stop))

    def thinks(self, ids: Sequence[int]) -> bool:
        text = self._text(ids)
        starts = self.in_thought or text.lstrip().startswith(self.format.thought_start)
        return starts or bool(self._split(text)[0])

    def _split(self, text: str) -> tuple[str, str]:
        return self.format.split(text, self.in_thought, bool(self.tools))

    def _text(self, ids: Sequence[int]) -> str:
        # A thought that a token began may quote its closing tag. One that was spelled ends so too.
        by_token = self.in_thought or self.tokens.ids.get(self.format.thought_start) in ids[:1]
        markup = self.format.tokens or [self.format.thought_end] * by_token
        return self.tokens.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids, markup)

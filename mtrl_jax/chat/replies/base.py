"""What a reply format tells, with the <think> tags that most families share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from mtrl_jax.records import Message, ToolSchema

Call = dict[str, Any]
DECODER = json.JSONDecoder(strict=False)  # models write line breaks in strings as they are


class Stops(NamedTuple):
    after_text: str
    after_calls: str


class ReplyFormat(ABC):
    """A reply is its thought, and then its body: the content and the calls."""

    marker: str
    """What opens a call in a body."""
    ends: Sequence[str] = ()
    """What closes a call, where anything does."""
    thought_start, thought_end = "<think>", "</think>"
    tokens: Sequence[str] = ()
    """Markup that counts only as a token of its own. Spelled out, it is text."""
    stops: Stops | None = None
    """Given where calls end a reply in a way of their own, which their results then continue."""

    @abstractmethod
    def parse(self, text: str, tools: Sequence[ToolSchema] = ()) -> tuple[str, list[Call]]:
        """A body's content and calls. A malformed call is kept, as `INVALID_CALL`."""

    @abstractmethod
    def write(self, content: str, calls: Sequence[Call]) -> str:
        """What follows the thought, without the token that ends the reply."""

    @abstractmethod
    def start_of_call(self, name: str) -> str:
        """Text after which a reply can only be a call: of `name`, or if that is empty, of any."""

    @abstractmethod
    def naming(self, name: str) -> str:
        """What stands in a body once it has named the tool that it calls."""

    def settled(self, text: str) -> str:
        """The start of an unfinished body that cannot turn out to be a call."""
        return before_any(text, [self.marker])

    def split(self, text: str, in_thought: bool, has_tools: bool) -> tuple[str, str]:
        """The reasoning and the body. `in_thought` says that the prompt has begun a thought."""
        if not in_thought and not text.lstrip().startswith(self.thought_start):
            return "", text
        thought = text.lstrip().removeprefix(self.thought_start)
        reasoning, _, body = thought.partition(self.thought_end)
        return reasoning.strip(), body.lstrip()

    def is_undecided(self, text: str) -> bool:
        """Whether it is too early to `split` an unfinished reply."""
        return self.thought_start.startswith(text.lstrip())

    def write_thought(self, reasoning: str, in_thought: bool = False) -> str:
        start = "" if in_thought else f"{self.thought_start}\n"
        return f"{start}{reasoning}\n{self.thought_end}\n\n"

    def with_thought(self, message: Message, reasoning: str) -> Message:
        """`message` with reasoning, where this family's templates look for that."""
        return message | {"reasoning_content": reasoning}

    def is_misplaced(self, message: Message) -> bool:
        """Whether the template would drop or move a part of this reply, so that we write it."""
        return False

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema]
    ) -> tuple[Sequence[Message], Sequence[ToolSchema]]:
        """With the fields that this family's templates need beyond OpenAI's."""
        return messages, tools


def before_any(text: str, markers: Sequence[str]) -> str:
    """`text` up to the first marker, or up to an ending that may yet grow into one."""
    ends = [len(text)]
    for marker in markers:
        ends += [text.index(marker)] if marker in text else []
        ends += [len(text) - n for n in range(1, len(marker)) if text.endswith(marker[:n])]
    return text[: min(ends)]

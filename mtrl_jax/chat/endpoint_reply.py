"""An endpoint's reply, read by the same rules as a local model's."""

from collections.abc import Mapping
from typing import Any

from mtrl_jax.chat.messages import clean_reply
from mtrl_jax.chat.replies.gemma import Gemma4
from mtrl_jax.chat.replies.harmony import Harmony
from mtrl_jax.chat.replies.json_calls import Hermes
from mtrl_jax.records import Message


def read_reply(message: Mapping[str, Any]) -> Message:
    """A completion's message, with its reasoning in `reasoning_content` and nowhere else."""
    reply = clean_reply(message)
    if "reasoning_content" in reply:
        return reply
    # A server without a reasoning parser sends the text as the model wrote it.
    reasoning, reply["content"] = _split(reply["content"])
    return reply | {"reasoning_content": reasoning} if reasoning else reply


def _split(text: str) -> tuple[str, str]:
    for family in (Gemma4(), Harmony()):
        if text.lstrip().startswith(family.thought_start):
            return family.split(text, in_thought=False, has_tools=False)
    # Some templates open the thought in the prompt, so that the reply only closes it.
    before, closing_tag, _ = text.partition(Hermes.thought_end)
    in_thought = bool(closing_tag) and Hermes.thought_start not in before
    return Hermes().split(text, in_thought, has_tools=False)

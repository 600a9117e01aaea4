"""The ids of a turn's prompt, at a cost that does not grow with the conversation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mtrl_jax.chat.messages import reply_key
from mtrl_jax.records import Message, Turn, shared_length

FEWEST_OMITTED = 4
"""Leaving out fewer messages than this saves less than rendering twice costs."""


class Excerpt(NamedTuple):
    """A conversation without its middle: the opening, and then the latest exchanges."""

    before: Sequence[Message]
    """As the last turn saw it."""
    after: Sequence[Message]
    """With that turn's reply, and what followed."""


def excerpt(messages: Sequence[Message], last: Turn) -> Excerpt | None:
    """None unless `messages` go on from `last`, and a template renders their middle as it did."""
    count = len(last.messages)
    if not last.sample or len(messages) <= count or list(messages[:count]) != list(last.messages):
        return None
    reply, *results = messages[count:]
    if reply["role"] != "assistant" or reply_key(reply) != reply_key(last.reply):
        return None
    replies = [index for index in range(count) if messages[index]["role"] == "assistant"]
    roles = {message["role"] for message in results}
    if not replies or replies[-1] - replies[0] < FEWEST_OMITTED or roles - {"user", "tool"}:
        return None
    # Templates drop the reasoning of a whole run of tool calls at an answer or a user's message.
    made_calls = "tool_calls" in messages[replies[-1]]
    ends_with_answer = made_calls and "tool_calls" not in reply
    ends_with_user = messages[count - 1]["role"] == "tool" and roles != {"tool"}
    if ends_with_answer or ends_with_user:
        return None
    before = [*messages[: replies[0]], *messages[replies[-1] : count]]
    return Excerpt(before, [*before, reply, *results])


def continued_prompt(last: Turn, before: list[int], after: list[int]) -> list[int] | None:
    """The last turn's prompt, changed as the ids of an excerpt changed, if that fits its end."""
    assert last.sample
    prompt = list(last.sample.prompt_ids)
    shared = shared_length(before, after)
    end = len(prompt) - len(last.forced_ids)
    start = end - (len(before) - shared)
    if start < 0 or prompt[start:end] != before[shared:]:
        return None
    return prompt[:start] + after[shared:]


def sampled_ids(messages: Sequence[Message], turns: Sequence[Turn]) -> dict[int, Sequence[int]]:
    """For each assistant message that we wrote ourselves, the ids that it was sampled as."""
    written: dict[Any, Sequence[int]] = {}
    for turn in turns:
        if turn.sample:
            key = reply_key(turn.reply)
            written[key] = written[len(turn.messages), key] = turn.reply_ids
    replies = {i: reply_key(m) for i, m in enumerate(messages) if m["role"] == "assistant"}
    return {i: written.get((i, key), written[key]) for i, key in replies.items() if key in written}

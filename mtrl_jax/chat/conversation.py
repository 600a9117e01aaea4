"""Changes to a conversation, without which a chat template would lose a part of it."""

from collections.abc import Sequence
from itertools import groupby

from mtrl_jax.records import Message


def with_names_in_content(messages: Sequence[Message]) -> list[Message]:
    """No supported template prints who speaks."""
    return [
        message | {"content": f"{message['name']}: {message['content']}"}
        if message.get("name") and message["content"] and message["role"] != "tool"
        else message
        for message in messages
    ]


def with_results_in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Templates print no `tool_call_id`, so only its place tells which call a result answers."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and ordered:
            calls = ordered[-1].get("tool_calls", ())
            places = {call["id"]: place for place, call in enumerate(calls)}
            if all(result.get("tool_call_id") in places for result in run):
                run.sort(key=lambda result: places[result["tool_call_id"]])
        ordered += run
    return ordered


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """For a template that reads a system message only at the start."""
    instructions = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    if not instructions:
        return others
    return [{"role": "system", "content": "\n\n".join(instructions)}, *others]

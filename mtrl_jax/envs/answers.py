"""Labelled answers: how they are asked for, read, scored and rewarded."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mtrl_jax.envs.labels import is_right
from mtrl_jax.envs.values import canonical, to_json
from mtrl_jax.records import Episode, Reward, Score

OPEN, CLOSE = "<final_output>", "</final_output>"
SUBMIT = "submit"
NO_ANSWER_REWARD = -0.1


def answer_request(fields: Iterable[str]) -> str:
    example = ", ".join(f"{json.dumps(field, ensure_ascii=False)}: ..." for field in fields)
    return f"Finish with one JSON object that has exactly these fields:\n{OPEN}{{{example}}}{CLOSE}"


def format_answer(fields: Mapping[str, Any]) -> str:
    return OPEN + json.dumps(to_json(fields), ensure_ascii=False) + CLOSE


def parse_answer(text: str) -> dict[str, Any] | None:
    """The JSON object in the last <final_output> tags, or None."""
    return _parse(text, parse_float=float)


def _parse(text: str, parse_float: Callable[[str], Any]) -> dict[str, Any] | None:
    head, closed, _ = text.rpartition(CLOSE)
    _, opened, body = head.rpartition(OPEN)
    body = body.strip().removeprefix("```json").strip("`")
    try:
        answer = json.loads(body, parse_float=parse_float) if opened and closed else None
        canonical(to_json(answer))  # refuses what is nested too deep to compare
    except (ValueError, RecursionError):
        return None
    return answer if isinstance(answer, dict) else None


def read_answer(episode: Episode) -> dict[str, Any] | None:
    """The answer in `final_text`, or in the last `submit` call of an agent with its own tools.

    Its decimals stay text, since parsing 3.10 would lose the zero.
    """
    if (answer := _parse(episode.final_text, parse_float=str)) is not None:
        return answer
    calls = (call for turn in episode.turns for call in turn.reply.get("tool_calls", ()))
    given = (call["function"]["arguments"] for call in calls if call["function"]["name"] == SUBMIT)
    answers = (_parse(OPEN + arguments + CLOSE, parse_float=str) or {} for arguments in given)
    # A call that holds no field of the answer belongs to some other tool of that name.
    return [None, *(found for found in answers if found.keys() & episode.task.labels.keys())][-1]


def exact_score(episode: Episode) -> Score:
    """Success when every labelled field matches by value, after trimming and case folding.

    Labels of an environment that this would make equal, such as 3.1 and 3.10, match by their text.
    """
    answer = read_answer(episode)
    fields = {
        name: answer is not None and name in answer and is_right(episode.task, name, answer[name])
        for name in episode.task.labels
    }
    return Score(bool(fields) and all(fields.values()), answer is not None, fields)


def field_reward(episode: Episode) -> Reward:
    """The share of labelled fields that match, or -0.1 when no answer parses."""
    score = exact_score(episode)
    share = sum(score.fields.values()) / len(score.fields)
    components = {"answered": float(score.completed), "fields": share}
    return Reward(share if score.completed else NO_ANSWER_REWARD, components)

"""Episodes as JSON Lines. A turn stores only what it adds to the turn before."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from mtrl_jax.chat.messages import INVALID_CALL
from mtrl_jax.envs.values import to_json
from mtrl_jax.errors import UserError
from mtrl_jax.io.display import warn_once
from mtrl_jax.io.files import write_text
from mtrl_jax.records import (
    Continuation,
    Episode,
    Group,
    Reward,
    Sample,
    Score,
    Task,
    ToolResult,
    Turn,
    shared_length,
)
from mtrl_jax.redaction import hide_credentials
from mtrl_jax.runs.task_data import StoredData

FORMAT_VERSION = 3
"""Version 2 lacks `kind`, `reminded_turns` and `lacks_score`, and version 1 also `blame`."""
_PLAIN_FIELDS = (
    *("ending", "reward", "score", "error", "tool_results", "blame", "retried", "final_turn"),
    *("reminded_turns", "lacks_score"),
)


def write_episodes(path: Path, groups: Sequence[Group]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, map(_line, as_entries(groups)))


def read_episodes(path: str | Path) -> list[list[Episode]]:
    """The groups of episodes in one of a run's or an evaluation's episode files.

    A damaged line is skipped, with a warning that names it.
    """
    groups, damaged = defaultdict(list), []
    try:
        with Path(path).open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    entry = json.loads(line)
                    if entry["format_version"] <= FORMAT_VERSION:
                        episode = _episode(entry)
                        groups[entry["group"]].append(episode)
                        continue
                except (ValueError, KeyError, TypeError):
                    damaged += [number] if line.strip() else []
                    continue
                raise UserError(f"{path}, line {number}: this needs a newer mtrl_jax. Upgrade it.")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if damaged:
        warn_once(f"{path}, line {', '.join(map(str, damaged[:8]))}: not an episode, so skipped.")
    return list(groups.values())


def as_entries(groups: Sequence[Group]) -> list[dict[str, Any]]:
    data = StoredData()
    return [_entry(episode, index, data) for index, group in enumerate(groups) for episode in group]


def from_entries(entries: Sequence[dict[str, Any]]) -> list[Group]:
    return [list(map(_episode, group)) for _, group in groupby(entries, itemgetter("group"))]


def _line(entry: dict[str, Any]) -> str:
    """Token ids would spell out a credential in a turn, so such an episode is stored without."""
    turns = [turn | {"sample": None, "forced_ids": []} for turn in entry["turns"]]
    if hide_credentials(text := json.dumps(turns, ensure_ascii=False)) != text:
        entry = entry | {"turns": turns}
    return json.dumps(entry, ensure_ascii=False) + "\n"


def _entry(episode: Episode, group: int, data: StoredData) -> dict[str, Any]:
    turns = []
    for previous, turn in zip([None, *episode.turns], episode.turns, strict=False):
        stored = vars(turn) | {"messages": _difference(_history(previous), turn.messages)}
        if sample := turn.sample:
            _, kept, added = sample.continuing(previous.sample if previous else None)
            stored["sample"] = vars(sample) | {"prompt_ids": {"kept": kept, "added": list(added)}}
        turns.append(stored)
    task = to_json(replace(episode.task, data=data.of(episode.task.data)))
    plain = {name: to_json(getattr(episode, name)) for name in _PLAIN_FIELDS}
    return {"format_version": FORMAT_VERSION, "group": group, "task": task, **plain, "turns": turns}


def _episode(entry: dict[str, Any]) -> Episode:
    turns: list[Turn] = []
    for stored in entry["turns"]:
        previous = turns[-1] if turns else None
        if sample := stored["sample"]:
            prompt = Continuation(previous.sample if previous else None, **sample["prompt_ids"])
            sample = Sample(**sample | {"prompt_ids": prompt})
        messages = _extended(_history(previous), stored["messages"])
        turns.append(Turn(**stored | {"messages": messages, "sample": sample}))
    was_left_out = entry["ending"] in ("failed", "timed_out")
    episode = Episode(
        Task(**entry["task"] | {"messages": tuple(entry["task"].get("messages", ()))}),
        tuple(turns),
        tuple(ToolResult(**result) for result in entry["tool_results"]),
        entry["ending"],
        entry["reward"] and Reward(**entry["reward"]),
        entry["score"] and Score(**entry["score"]),
        entry["error"],
        blame=entry.get("blame", "outage" if was_left_out else "policy"),
        retried=tuple(entry.get("retried", ())),
        final_turn=entry.get("final_turn", -1),
        reminded_turns=tuple(entry.get("reminded_turns", ())),
        lacks_score=entry.get("lacks_score", False),
    )
    return episode if entry["format_version"] >= 3 else _with_fields_of_version_3(episode)


def _with_fields_of_version_3(episode: Episode) -> Episode:
    """Earlier versions held these facts only as the text that the policy read."""
    results = []
    for result in episode.tool_results:
        if result.name == INVALID_CALL:
            result = replace(result, kind="malformed")
        elif result.is_error and result.output.startswith("Error: No tool is named"):
            result = replace(result, kind="unknown_tool")
        results.append(result)
    reminder = {"role": "user", "content": "Call submit with your answer."}
    reminded = [n for n, turn in enumerate(episode.turns[1:]) if turn.messages[-1] == reminder]
    return replace(episode, tool_results=tuple(results), reminded_turns=tuple(reminded))


def _history(turn: Turn | None) -> list[Any]:
    return [*turn.messages, turn.reply] if turn else []


def _difference(history: list[Any], items: Sequence[Any]) -> dict[str, Any]:
    kept = shared_length(history, items)
    return {"kept": kept, "added": list(items[kept:])}


def _extended(history: list[Any], difference: dict[str, Any]) -> list[Any]:
    return history[: difference["kept"]] + difference["added"]

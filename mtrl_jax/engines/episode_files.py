"""Episodes as JSON Lines. A turn stores only what it adds to the turn before."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mtrl_jax.envs.values import to_json
from mtrl_jax.errors import UserError, describe
from mtrl_jax.files import write_text
from mtrl_jax.records import (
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

FORMAT_VERSION = 2
"""In version 1 no tool ended an episode, so tool results have no `is_final`."""


def write_episodes(path: Path, groups: Sequence[Group]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    entries = (_entry(episode, index) for index, group in enumerate(groups) for episode in group)
    write_text(path, "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries))


def read_episodes(path: str | Path) -> list[list[Episode]]:
    """The groups of episodes in one of a run's or an evaluation's episode files."""
    groups = defaultdict(list)
    try:
        with Path(path).open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    entry = json.loads(line)
                    if entry["format_version"] > FORMAT_VERSION:
                        raise ValueError("its format_version needs a newer mtrl_jax.")
                    groups[entry["group"]].append(_episode(entry))
                except (ValueError, KeyError, TypeError) as error:
                    where = f"{path}, line {number}"
                    raise UserError(f"{where} is not an episode: {describe(error)}") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return list(groups.values())


def _entry(episode: Episode, group: int) -> dict[str, Any]:
    turns = []
    for previous, turn in zip([None, *episode.turns], episode.turns, strict=False):
        messages, ids = _history(previous)
        stored = vars(turn) | {"messages": _difference(messages, turn.messages)}
        if sample := turn.sample:
            stored["sample"] = vars(sample) | {"prompt_ids": _difference(ids, sample.prompt_ids)}
        turns.append(stored)
    plain = ("task", "ending", "reward", "score", "error", "tool_results")
    fields = {name: to_json(getattr(episode, name)) for name in plain}
    return {"format_version": FORMAT_VERSION, "group": group, **fields, "turns": turns}


def _episode(entry: dict[str, Any]) -> Episode:
    turns: list[Turn] = []
    for stored in entry["turns"]:
        messages, ids = _history(turns[-1] if turns else None)
        if sample := stored["sample"]:
            sample = Sample(**sample | {"prompt_ids": _extended(ids, sample["prompt_ids"])})
        messages = _extended(messages, stored["messages"])
        turns.append(Turn(**stored | {"messages": messages, "sample": sample}))
    return Episode(
        Task(**entry["task"]),
        tuple(turns),
        tuple(ToolResult(**result) for result in entry["tool_results"]),
        entry["ending"],
        entry["reward"] and Reward(**entry["reward"]),
        entry["score"] and Score(**entry["score"]),
        entry["error"],
    )


def _history(turn: Turn | None) -> tuple[list[Any], list[int]]:
    if turn is None:
        return [], []
    ids = [*turn.sample.prompt_ids, *turn.sample.ids] if turn.sample else []
    return [*turn.messages, turn.reply], ids


def _difference(history: list[Any], items: Sequence[Any]) -> dict[str, Any]:
    kept = shared_length(history, items)
    return {"kept": kept, "added": list(items[kept:])}


def _extended(history: list[Any], difference: dict[str, Any]) -> list[Any]:
    return history[: difference["kept"]] + difference["added"]

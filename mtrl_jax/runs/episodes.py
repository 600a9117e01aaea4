"""Episodes as JSON Lines. A turn stores only what it adds to the turn before."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from mtrl_jax.envs.values import to_json
from mtrl_jax.errors import UserError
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

FORMAT_VERSION = 2
"""Version 1 lacks some fields, such as `is_final` and `blame`, which take their defaults."""


def write_episodes(path: Path, groups: Sequence[Group]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(entry, ensure_ascii=False) + "\n" for entry in as_entries(groups))
    write_text(path, lines)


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
        _warn_once(f"{path}, line {', '.join(map(str, damaged[:8]))}: not an episode, so skipped.")
    return list(groups.values())


def as_entries(groups: Sequence[Group]) -> list[dict[str, Any]]:
    return [_entry(episode, index) for index, group in enumerate(groups) for episode in group]


def from_entries(entries: Sequence[dict[str, Any]]) -> list[Group]:
    return [list(map(_episode, group)) for _, group in groupby(entries, itemgetter("group"))]


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _entry(episode: Episode, group: int) -> dict[str, Any]:
    turns = []
    for previous, turn in zip([None, *episode.turns], episode.turns, strict=False):
        stored = vars(turn) | {"messages": _difference(_history(previous), turn.messages)}
        if sample := turn.sample:
            _, kept, added = sample.continuing(previous.sample if previous else None)
            stored["sample"] = vars(sample) | {"prompt_ids": {"kept": kept, "added": list(added)}}
        turns.append(stored)
    plain = ("task", "ending", "reward", "score", "error", "tool_results", "blame", "retried")
    fields = {name: to_json(getattr(episode, name)) for name in (*plain, "final_turn")}
    return {"format_version": FORMAT_VERSION, "group": group, **fields, "turns": turns}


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
    return Episode(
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
    )


def _history(turn: Turn | None) -> list[Any]:
    return [*turn.messages, turn.reply] if turn else []


def _difference(history: list[Any], items: Sequence[Any]) -> dict[str, Any]:
    kept = shared_length(history, items)
    return {"kept": kept, "added": list(items[kept:])}


def _extended(history: list[Any], difference: dict[str, Any]) -> list[Any]:
    return history[: difference["kept"]] + difference["added"]

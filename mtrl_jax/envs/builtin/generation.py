"""What the built-in tasks have in common."""

import random
from collections.abc import Mapping
from typing import Any

from mtrl_jax.records import Task

HELD_OUT = 128
TASKS = 4096 + 2 * HELD_OUT
CARELESSNESS = 2 / 3
"""How often the careless operator skips a required check."""


def distinct_ids(rng: random.Random, letter: str) -> list[str]:
    return [f"{letter}{number}" for number in rng.sample(range(1000, 10_000), TASKS)]


def hold_out(tasks: list[Task]) -> dict[str, list[Task]]:
    val, test, train = tasks[:HELD_OUT], tasks[HELD_OUT : 2 * HELD_OUT], tasks[2 * HELD_OUT :]
    return {"train": train, "val": val, "test": test}


def look_up(records: Mapping[str, Any], key: str) -> Any:
    if key not in records:
        raise ValueError(f"{key} was not found.")
    return records[key]

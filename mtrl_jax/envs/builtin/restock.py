"""A stateful task in a seeded sandbox, judged by the state that the episode leaves."""

import random
from collections.abc import Callable, Generator
from typing import Any

from mtrl_jax.envs.builtin.generation import distinct_ids, hold_out, look_up
from mtrl_jax.envs.environment import Environment
from mtrl_jax.envs.rewards import weighted_reward
from mtrl_jax.envs.sandbox import Sandbox
from mtrl_jax.records import Episode, Score, Task, ToolCall

FULL = 5
PROCEDURE = f"""\
You restock shelves. A full shelf holds {FULL} items.
1. Count the shelf.
2. Unless it is full, add exactly what is missing.
3. Say: done"""


class Store(Sandbox):
    def set_up(self) -> None:
        self.shelves = {self.task.data["shelf"]: self.rng.randint(0, FULL)}

    def tools(self) -> list[Callable[..., Any]]:
        return [self.count_shelf, self.add_items]

    def count_shelf(self, shelf: str) -> dict[str, int]:
        """How many items a shelf holds."""
        return {"items": look_up(self.shelves, shelf)}

    def add_items(self, shelf: str, count: int) -> dict[str, int]:
        """Put items on a shelf. They cannot be taken back."""
        if count < 1:
            raise ValueError("count should be 1 or more.")
        self.shelves[shelf] = look_up(self.shelves, shelf) + count
        return {"items": self.shelves[shelf]}


def restock(seed: int = 0) -> Environment:
    shelves = distinct_ids(random.Random(f"restock {seed}"), "S")
    return Environment(
        hold_out(
            [Task(f"Restock shelf {shelf}.", data={"shelf": shelf}, id=shelf) for shelf in shelves]
        ),
        instructions=PROCEDURE,
        world=Store,
        reward=weighted_reward(full=(1.0, lambda e: _score(e).success), errors=(-0.1, _errors)),
        score=_score,
        policies={"oracle": _oracle},
    )


def _score(episode: Episode) -> Score:
    said_done = episode.final_text.strip().casefold() == "done"
    return Score(said_done and set(episode.world.shelves.values()) == {FULL}, said_done)


def _errors(episode: Episode) -> list[int]:
    failed = [result.turn for result in episode.tool_results if result.is_error]
    return [failed.count(turn) for turn in range(len(episode.turns))]


def _oracle(task: Task, rng: random.Random) -> Generator[ToolCall, Any, str]:
    shelf = yield ToolCall("count_shelf", task.data)
    if missing := FULL - shelf["items"]:
        yield ToolCall("add_items", {**task.data, "count": missing})
    return "done"

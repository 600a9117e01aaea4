"""Questions answered in SQL, and verified by running it."""

import random
from collections import Counter
from collections.abc import Callable, Generator
from itertools import product
from typing import Any

from mtrl_jax.envs.answers import NO_ANSWER_REWARD, answer_request, parse_answer
from mtrl_jax.envs.builtin.generation import hold_out
from mtrl_jax.envs.environment import Environment
from mtrl_jax.envs.sandbox import Sandbox
from mtrl_jax.envs.sql import Database
from mtrl_jax.records import Episode, Score, Task, ToolCall

PROCEDURE = f"""\
You write SQLite queries on the table sales(city, item, amount). Try your query before you answer.

{answer_request(["sql"])}"""

CITIES = ("Oslo", "Lima", "Pune", "Kobe")
ITEMS = ("tea", "rice", "salt", "soap")
MEASURES = {
    "number of": "COUNT(*)",
    "total amount of": "SUM(amount)",
    "smallest of the": "MIN(amount)",
}
HIDDEN_TABLES = 3


class Sales(Sandbox):
    def set_up(self) -> None:
        self.database = self.resources.enter_context(_database(self.rng))

    def tools(self) -> list[Callable[..., Any]]:
        return [self.run_sql]

    def run_sql(self, query: str) -> list[tuple[Any, ...]]:
        """The rows of one SQL statement."""
        return self.database.query(query)


def sql(seed: int = 0) -> Environment:
    tasks = [
        Task(
            f"Find the {measure} sales of {item} in {city} with an amount above {floor}.",
            data={
                "query": f"SELECT {expression} FROM sales "
                f"WHERE item = '{item}' AND city = '{city}' AND amount > {floor}"
            },
        )
        for (measure, expression), item, city, floor in product(
            MEASURES.items(), ITEMS, CITIES, range(10, 70)
        )
    ]
    random.Random(f"sql {seed}").shuffle(tasks)
    return Environment(
        hold_out(tasks),
        instructions=PROCEDURE,
        world=Sales,
        reward=_reward,
        score=_score,
        policies={"oracle": _oracle},
    )


def _database(rng: random.Random) -> Database:
    # Most amounts occur for each city and item, so that a bound that is off by one shows.
    rows = [row for row in product(CITIES, ITEMS, range(1, 80)) if rng.random() < 0.8]
    return Database(
        f"CREATE TABLE sales(city, item, amount); INSERT INTO sales VALUES {str(rows)[1:-1]}"
    )


def _score(episode: Episode) -> Score:
    """On tables that the policy has not seen, so that selecting a number it read does not pass."""
    query = (parse_answer(episode.final_text) or {}).get("sql")
    if not isinstance(query, str):
        return Score(False, completed=False)
    for index in range(HIDDEN_TABLES):
        with _database(random.Random(f"{episode.task.id} {index}")) as database:
            expected = Counter(database.query(episode.task.data["query"]))
            try:
                if Counter(database.query(query)) != expected:
                    return Score(False)
            except ValueError:
                return Score(False)
    return Score(True)


def _reward(episode: Episode) -> float:
    score = _score(episode)
    return float(score.success) if score.completed else NO_ANSWER_REWARD


def _oracle(task: Task, rng: random.Random) -> Generator[ToolCall, Any, dict[str, str]]:
    yield ToolCall("run_sql", task.data)
    return {"sql": task.data["query"]}

import asyncio
import random
from collections import Counter
from itertools import islice
from typing import Literal

import numpy as np
import pytest
from helpers import Puppet, call_text, completion, http_server, play
from hypothesis import given
from hypothesis import strategies as st

from mtrl_jax import (
    Database,
    Environment,
    Episode,
    Task,
    UserError,
    exact_score,
    field_reward,
    format_answer,
    judge_reward,
    load_environment,
    parse_answer,
    record_tools,
    replay_tools,
    weighted_reward,
)
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.envs.tools import as_tool, output_text
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Turn


def answering(text, labels=None, task=None):
    return Episode(task or Task("?", labels), [Turn([], {"role": "assistant", "content": text})])


def test_a_function_becomes_a_schema():
    def search(query: str, schema: Literal["a", "b"] = "a", limit: int = 3) -> list:
        """Find things.

        Args:
            query: What to look for.
        """
        return [query, schema, np.int64(limit), float("nan")]

    tool = as_tool(search)
    assert (tool.description, tool.parameters["required"]) == ("Find things.", ["query"])
    assert tool.parameters["properties"]["query"] == {
        "type": "string",
        "description": "What to look for.",
    }
    assert tool.parameters["properties"]["schema"]["enum"] == ["a", "b"]
    assert output_text(tool.run({"query": "é", "limit": "4"})) == '["é", "a", 4, null]'


@pytest.mark.parametrize(
    ("label", "answer", "right"),
    [
        ("Valid", " valid ", True),
        ("valid", "invalid", False),
        ("valid", "valid invalid", False),
        ("4.0", 4, True),
        ("1", True, False),
        ("TRUE", True, True),
        ("", None, True),
        ("", "", True),
        ("None", None, False),
        ("02134", 2134, False),
        ("12345678901234567890", "12345678901234567891", False),
        ("['a', 'b']", ["A", "b"], True),
    ],
)
def test_fields_are_compared_by_value(label, answer, right):
    assert exact_score(answering(format_answer({"x": answer}), {"x": label})).success == right


def test_the_default_reward_is_the_share_of_fields():
    labels = {"a": "1", "b": ""}
    assert field_reward(answering(format_answer({"a": 1}), labels)).total == 0.5
    assert field_reward(answering('{"a": 1, "b": null}', labels)).total == -0.1


@given(st.text() | st.text('[]{}"a:,1'))
def test_any_answer_parses_or_is_none(text):
    assert isinstance(parse_answer(f"<final_output>{text}</final_output>"), dict | None)


def test_splits_are_stable_and_keep_an_id_together():
    tasks = [Task(f"p{n}", id=str(n // 2)) for n in range(200)]
    splits = Environment(tasks).split(seed=1)
    shuffled = Environment(random.Random(0).sample(tasks, 200)).split(seed=1)
    ids = {name: {task.id for task in own} for name, own in splits.items()}
    assert ids == {name: {task.id for task in own} for name, own in shuffled.items()}
    assert [len(own) for own in ids.values()] == pytest.approx([70, 15, 15], abs=8)
    assert sum(map(len, ids.values())) == 100
    assert ids["test"] != {task.id for task in Environment(tasks).split(seed=2)["test"]}


def test_environments_are_mixed_by_weight():
    mixture = Mixture.of_env(Recipe(env={"refund": "3e0", "moderation": 1}))
    assert Counter(task.env for task in islice(mixture.draws(0), 40)) == {
        "refund": 30,
        "moderation": 10,
    }


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(0, 99))
def test_an_epoch_holds_each_task_once_with_the_labels_evenly_spread(counts, seed):
    labels = [label for label, count in enumerate(counts) for _ in range(count)]
    env = Environment({"train": [Task(f"t{n}", {"a": label}) for n, label in enumerate(labels)]})
    epoch = list(islice(Mixture.of_env(Recipe(env=env)).draws(seed), len(labels)))
    assert len({task.prompt for task in epoch}) == len(labels)
    for label, count in enumerate(counts):
        seen = np.cumsum([task.labels["a"] == label for task in epoch])
        fair = np.arange(1, len(labels) + 1) * count / len(labels)
        assert np.abs(seen - fair).max() <= 1 + len(counts) * count / len(labels)


def test_recorded_tools_replay_without_running(tmp_path):
    prices = {"tea": 3}

    def price(item: str) -> dict:
        return {"price": prices[item]}

    puppet = Puppet.saying(*(call_text("price", item=item) for item in ("tea", "gold", "salt")), "")

    def outputs(tools, turns):
        (episode,) = play(Environment(["?"], tools, reward=lambda _: 0), puppet, max_turns=turns)
        return [result.output for result in episode.tool_results]

    live = outputs(record_tools([price], tmp_path / "new/calls.jsonl"), 2)
    prices.clear()
    assert live == ['{"price": 3}', "Error: 'gold'"]
    replayed = outputs(replay_tools([price], tmp_path / "new/calls.jsonl"), 3)
    assert replayed == [*live, "Error: No record matches these arguments."]


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("ATTACH 'other.db' AS other", "not authorized"),
        ("VACUUM INTO 'copy.db'", "authoriz"),
        ("PRAGMA max_page_count = 1000000", "not authorized"),
        ("SELECT load_extension('x')", "not authorized"),
        ("SELECT zeroblob(100000000)", "too big"),
        (
            "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT COUNT(*) FROM r",
            "took over",
        ),
        ("WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT * FROM r", "100 rows"),
        (
            "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r LIMIT 99) "
            "INSERT INTO t SELECT zeroblob(9000) FROM r",
            "full",
        ),
    ],
)
def test_sql_is_confined(tmp_path, sql, cause):
    with Database(
        "CREATE TABLE t(x); INSERT INTO t VALUES (1)", seconds=0.5, max_bytes=100_000
    ) as database:
        with pytest.raises(ValueError, match=cause):
            database.query(sql)
        assert database.query("SELECT x FROM t") == [(1,)]
    assert not list(tmp_path.iterdir())


def test_the_sql_task_accepts_another_query_but_not_a_copied_number():
    env = load_environment("sql")
    task = next(task for task in env.all_tasks if "total" in task.prompt)
    world = env.world(task)
    ((seen,),) = world.run_sql(task.data["query"])
    world.close()
    reworded = f"SELECT * FROM ({task.data['query']})"
    scores = [
        env.score(answering(format_answer({"sql": q}), task=task))
        for q in (reworded, f"SELECT {seen}")
    ]
    assert [score.success for score in scores] == [True, False]


def test_weighted_parts_are_logged_apart():
    episode = Episode(Task("?"), answering("a").turns * 2)
    reward = asyncio.run(
        weighted_reward(task=(2, lambda _: 1), cost=(-0.5, lambda _: [1, 1]))(episode)
    )
    assert (reward.value, reward.components) == ([-0.5, 1.5], {"task": 1, "cost": 2})


@pytest.mark.parametrize(
    ("replies", "reward"),
    [
        ([(429, {}), completion("Good. <grade>8</grade>")], 0.8),
        ([completion("I cannot say")], None),
        ([completion("<grade>11</grade>")], None),
        ([(500, {})] * 5, None),
    ],
)
def test_a_failed_judgement_is_no_score(replies, reward):
    with http_server(lambda *_: replies.pop(0)) as url:
        judge = weighted_reward(style=(1, judge_reward(f"{url}/v1", "Be kind.", model="judge")))
        (episode,) = play(Environment(["?"], reward=judge), Puppet.saying("hi"))
    assert (episode.reward and episode.reward.total, replies) == (reward, [])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("refnd", "Did you mean 'refund'"),
        ("absent.py:env", "no such file"),
        ("os:sep", "not an Environment"),
    ],
)
def test_a_bad_environment_is_named(source, cause):
    with pytest.raises(UserError, match=cause):
        load_environment(source)

"""What users bring from Python and from spreadsheets: labels, tools and their results."""

import enum
import json
import sqlite3
from collections import namedtuple
from datetime import date
from decimal import Decimal
from functools import partial
from typing import Annotated

import numpy as np
import pandas as pd
import pytest
from helpers import Puppet, call_text, play, write_sop
from pydantic import Field

from mtrl_jax import Environment, Task, UserError, check, format_answer, load_environment
from mtrl_jax.envs.tools import as_tool, output_text

Colour = enum.Enum("Colour", {"RED": "red"})


def is_right(label, answer):
    (episode,) = play(
        Environment([Task("go", {"x": label})]), Puppet.saying(format_answer({"x": answer}))
    )
    return episode.score.success


@pytest.mark.parametrize(
    ("label", "answer"),
    [
        (3 * 1.1, 3.3),
        (str(0.1 + 0.2), 0.3),
        (np.float32(3.3), 3.3),
        (Decimal("3.30"), 3.3),
        (Colour.RED, "red"),
        (date(2024, 1, 2), "2024-01-02"),
        ({"b", "a"}, ["b", "a"]),
        (np.array([0.1 * 3]), [0.3]),
        (pd.NA, None),
        ("12,5", 12.5),
        ("2024-01-02 00:00:00", "2024-01-02"),
        ("on\xa0hold", "on hold"),
    ],
)
def test_labels_match_by_value(label, answer):
    assert is_right(label, answer)


@pytest.mark.parametrize(
    ("label", "answer"),
    [
        (3.3, 3.300001),
        (10**20, 10**20 + 1),
        (12345678901.23, 12345678901.24),
        ("1,234", 1.234),
        (1, True),
    ],
)
def test_other_values_do_not(label, answer):
    assert not is_right(label, answer)


def labelled(folder, cells, **files):
    rows = [{"order_id": n, "state": "new", "action": cell} for n, cell in enumerate(cells)]
    return write_sop(folder, rows, files=files)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["12,5", "1.234", "7"], ["12.5", "1234", "7"]),
        (["1,234", "1,234.50"], ["1234", "1234.50"]),
        (["1.234", "007", "1,2,3"], ["1.234", "007", "1,2,3"]),
    ],
)
def test_a_column_shows_how_its_numbers_are_spelled(tmp_path, cells, labels):
    assert [
        t.labels["action"] for t in load_environment(labelled(tmp_path, cells)).all_tasks
    ] == labels


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["7", "1,234"], "line 3: the action '1,234' could be 1234 or 1.234"),
        (["a"] * 40 + [""] * 60, "lines 42, 43, .* and 52 more: no label"),
        (["a", "#N/A"], "line 3: action holds #N/A"),
    ],
)
def test_a_doubtful_label_is_refused_with_its_line(tmp_path, cells, cause):
    with pytest.raises(UserError, match=cause):
        load_environment(labelled(tmp_path, cells))


@pytest.mark.parametrize("first_cell", ["Total", "", "Grand total:"])
def test_a_row_of_totals_is_refused(tmp_path, first_cell):
    rows = [{"order_id": n, "state": "new", "action": 10} for n in [*range(10), first_cell]]
    with pytest.raises(UserError, match="line 12: .*totals"):
        load_environment(write_sop(tmp_path, rows))


@pytest.mark.parametrize(
    "files",
    [
        {"sop.txt": "Pack a new order. Otherwise leave it blank."},
        {
            "metadata.json": {
                "input_columns": ["order_id"],
                "output_columns": ["action"],
                "may_be_blank": ["action"],
            }
        },
    ],
)
def test_a_column_can_be_blank_by_design(tmp_path, files):
    assert len(load_environment(labelled(tmp_path, ["pack", "", ""], **files)).all_tasks) == 3


def test_a_label_with_a_unit_is_pointed_out(tmp_path):
    (finding,) = load_environment(labelled(tmp_path, ["$12.50", "$3"])).findings
    assert "line 2: the action '$12.50'" in finding.message


def test_a_replay_key_matches_its_parameter_as_headers_do(tmp_path):
    replay = {"tools": {"look_up": {"key": ["Order ID"], "returns": ["state"]}}}
    folder = write_sop(tmp_path, files={"replay.json": replay})
    episode = play(folder, Puppet.saying(call_text("look_up", order_id="001"), "done"))[0]
    assert episode.tool_results[0].output == '{"state": "paid"}'
    assert check(folder)["findings"] == []


def search(limit: int = Field(3, le=10)):
    return limit


def annotated(limit: Annotated[int, Field(le=10)] = 3, /) -> "NotImported":  # noqa: F821
    return limit


def with_key(key: str, limit: int = Field(3, le=10)):
    return limit


class Searcher:
    def __call__(self, limit: "Annotated[int, Field(le=10)]" = 3):
        return limit


@pytest.mark.parametrize("function", [search, annotated, partial(with_key, key="k"), Searcher()])
def test_any_ordinary_callable_is_a_tool(function):
    tool = as_tool(function)
    assert tool.parameters["properties"] == {
        "limit": {"default": 3, "maximum": 10, "type": "integer"}
    }
    assert (tool.run({}), tool.run({"limit": "4"})) == (3, 4)
    with pytest.raises(ValueError, match="less than or equal to 10"):
        tool.run({"limit": 11})


def test_a_default_of_none_and_open_keywords_take_what_they_offer():
    def find(key, limit: int = None, **filters):
        return key, limit, filters

    arguments = {"limit": None, "city": "Oslo", "key": "other"}
    assert as_tool(partial(find, key="k")).run(arguments) == ("k", None, {"city": "Oslo"})


def sqlite_rows():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    return connection.execute("SELECT 1 AS a, 'x' AS b").fetchall()


class Order:
    def __init__(self):
        self.state, self._connection = "paid", object()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (
            pd.DataFrame({"a": ["x" * 99], "b": [np.nan], "c": [pd.NaT]}),
            [{"a": "x" * 99, "b": None, "c": None}],
        ),
        (pd.DataFrame({"k": ["p"], "n": [2]}).set_index("k"), [{"k": "p", "n": 2}]),
        (pd.Series({"p": 1, "q": 2}), {"p": 1, "q": 2}),
        (sqlite_rows(), [{"a": 1, "b": "x"}]),
        (
            {"s": {"b", "c", "a"}, np.int64(1): b"x", "v": {1: 2}.values()},
            {"s": ["a", "b", "c"], "1": "x", "v": [2]},
        ),
        (namedtuple("Point", "x y")(1, 2), {"x": 1, "y": 2}),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), [["a", "a"], [1, 2]]),
        (Order(), {"state": "paid"}),
    ],
)
def test_a_result_arrives_whole_as_json(value, expected):
    assert json.loads(output_text(value)) == expected

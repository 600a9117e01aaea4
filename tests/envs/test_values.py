"""What users bring from Python and from spreadsheets: labels, tools and their results."""

import enum
import json
import sqlite3
from collections import namedtuple
from dataclasses import replace
from datetime import date
from decimal import Decimal
from functools import partial, update_wrapper, wraps
from typing import Annotated

import numpy as np
import pandas as pd
import pytest
from helpers import Puppet, call_text, play, write_sop
from pydantic import Field

from mtrl_jax import Environment, Task, UserError, check, format_answer, load_environment
from mtrl_jax.envs.submit import field_schemas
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


def test_only_may_be_blank_allows_a_row_without_a_label(tmp_path):
    cells = ["pack", "", ""]
    with pytest.raises(UserError, match="lines 3, 4: no label"):
        load_environment(labelled(tmp_path, cells, **{"sop.txt": "Never leave the action blank."}))
    metadata = {"input_columns": ["order_id"], "output_columns": ["action"]}
    files = {"metadata.json": metadata | {"may_be_blank": ["Action"]}}
    env = load_environment(labelled(tmp_path, cells, **files))
    assert (len(env.all_tasks), env.findings) == (3, [])


def test_one_blank_among_a_rows_labels_is_an_error(tmp_path):
    rows = [{"order_id": n, "state": "new", "action": cell} for n, cell in enumerate(["a", ""])]
    (finding,) = load_environment(write_sop(tmp_path, rows, outputs=["state", "action"])).findings
    assert (finding.level, finding.code) == ("error", "blank_label")
    assert "line 3: the action is blank" in finding.message


def successes(labels, written):
    """Whether the answer, as JSON text, is right for each of a field's labels."""
    env = Environment([Task(f"task {n}", {"x": label}) for n, label in enumerate(labels)])
    reply = f'<final_output>{{"x": {written}}}</final_output>'
    return [episode.score.success for episode in play(env, Puppet.saying(reply))]


@pytest.mark.parametrize(
    ("labels", "written", "expected"),
    [
        (["3.1", "3.10"], "3.1", [True, False]),
        (["3.1", "3.10"], "3.10", [False, True]),
        (["3.1", "3.10"], '" 3.10"', [False, True]),
        (["3.1", "3.10"], "3.100", [False, False]),
        (["3.1", "3.10", "2.50"], "2.5", [False, False, True]),
        ([3.1, "3.10"], '"3.10"', [False, True]),
        (["CO", "Co"], '"Co"', [False, True]),
        (["1e3", "1000"], "1000", [False, True]),
        ([["3.1", 2.0], ["3.10", 2.0]], '["3.10", 2.0]', [False, True]),
        ([{"Co", "Ni"}, {"CO", "Ni"}], '["Ni", "CO"]', [False, True]),
        ([4, 4.0, "4", Decimal("4.00")], "4.0", [True] * 4),
        ([0.1 * 3, 0.3], "0.30", [True, True]),
        (["TRUE", "True", True], "true", [True] * 3),
    ],
)
def test_two_different_labels_of_a_field_are_never_equal(labels, written, expected):
    assert successes(labels, written) == expected


def test_lookalike_labels_in_a_folder_are_offered_demonstrated_and_counted_apart(tmp_path):
    folder = labelled(tmp_path, ["3.1", "3.10"] * 10)
    env = load_environment(folder)
    assert field_schemas(env.all_tasks)["action"] == {"type": "string", "enum": ["3.1", "3.10"]}
    result = check(folder, answer_format="tool")
    assert result["policies"]["labelled"]["success_rate"] == 1
    assert result["policies"]["a wrong answer"]["success_rate"] == 0
    assert result["constant_success"] == 0.5
    assert [f["code"] for f in result["findings"] if "'3.10'" in f["message"]] == ["label_format"]


def test_a_label_that_could_be_two_numbers_is_pointed_out_where_labels_are_scored():
    env = Environment([Task("a", {"total": "77"}), Task("b", {"total": "4,200"}, id="b")])
    (finding,) = replace(env, instructions="Multiply.").findings
    assert "The total '4,200' of task b is compared as text" in finding.message
    assert replace(env, reward=len, score=bool).findings == []


@pytest.mark.parametrize("cell", ["$12.50", "\u22124", "4000-", "(4000)", "\uff11\uff12"])
def test_a_number_that_is_compared_as_text_is_pointed_out(tmp_path, cell):
    (finding,) = load_environment(labelled(tmp_path, ["3", cell])).findings
    assert f"The action '{cell}' of task 1" in finding.message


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


def price(prices: dict, rate: int, item: str) -> int:
    """An item's price."""
    return prices[item] * rate


def named_partial(function, *args, **keywords):
    return update_wrapper(partial(function, *args, **keywords), function)


def decorated(function):
    return wraps(function)(lambda *args, **keywords: function(*args, **keywords))


@pytest.mark.parametrize(
    "function",
    [
        named_partial(price, {"lamp": 6}, 2),
        named_partial(named_partial(price, {"lamp": 6}), 2),
        partial(named_partial(price, rate=2), {"lamp": 6}),
        decorated(named_partial(price, {"lamp": 6}, rate=2)),
        named_partial(decorated(price), {"lamp": 6}, 2),
    ],
)
def test_what_a_partial_binds_is_not_asked_of_the_policy(function):
    tool = as_tool(function)
    assert (tool.name, tool.description) == ("price", "An item's price.")
    assert (list(tool.parameters["properties"]), tool.run({"item": "lamp"})) == (["item"], 12)


def test_a_partial_can_have_its_own_name_and_docstring():
    function = partial(price, {"lamp": 6}, 2)
    function.__name__, function.__doc__ = "doubled", "Twice the price."
    tool = as_tool(function)
    assert (tool.name, tool.description) == ("doubled", "Twice the price.")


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

import json

import pytest
from helpers import Puppet, call_text, completion, http_server, play, write_sop

from mtrl_jax import UserError, check, evaluate, format_answer, load_environment, train
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.envs.replay import Lookup, TableReplay
from mtrl_jax.recipe import Recipe
from mtrl_jax.training.demonstrations import gather_demonstrations

MANAGER = """
import random
import numpy as np

class _HiddenManager: ...
class ZManager: ...
class ToolManager:
    def process_tool_call(self, tool, arguments):
        print("calling", tool)
        if tool == "look_up":
            return {body}
        raise ValueError(f"Invalid tool_name: {{tool}}")
"""
QUIET = {"progress": False, "mlflow_experiment": None}


def codes(folder, **keys):
    return {finding["code"]: finding["level"] for finding in check(folder, **keys)["findings"]}


def specs(**tools):
    return [
        {
            "type": "function",
            "function": {
                "name": name,
                "parameters": {
                    "properties": {a: {"type": t} for a, t in args.items()},
                    "required": list(args),
                },
            },
        }
        for name, args in tools.items()
    ]


def demonstrations(folder, **keys):
    recipe = Recipe().updated(
        env=folder, warm_start_demonstrations=999, val_fraction=0, test_fraction=0, **keys
    )
    return gather_demonstrations(recipe, Mixture.of_env(recipe))


def test_prompts_hold_inputs_only_and_replay_answers(tmp_path):
    episode = play(
        write_sop(tmp_path),
        Puppet.saying(call_text("look_up", order_id="001"), format_answer({"action": "PACK"})),
    )[0]
    system, user = episode.messages[:2]
    assert system["content"].endswith('<final_output>{"action": ...}</final_output>')
    assert user["content"] == "order_id: 000"
    assert (episode.tool_results[0].output, episode.score.success) == ('{"state": "paid"}', True)


def test_replay_compares_keys_by_value_and_demonstrations_skip_blank_keys(tmp_path):
    rows = [
        {
            "order_id": "1",
            "size": "4.0",
            "tags": "['a', 'b']",
            "rush": "True",
            "fee": "2",
            "action": "x",
        },
        {"order_id": "2", "size": "", "tags": "[]", "rush": "False", "fee": "9", "action": "y"},
    ]
    lookups = {
        "quote": {"key": ["size", "tags", "rush"], "returns": ["fee"]},
        "find": {"key": ["order_id"], "returns": ["size"]},
    }
    tools = specs(
        quote={"size": "integer", "tags": "array", "rush": "boolean"},
        find={"order_id": "string"},
        unmapped={},
    )
    folder = write_sop(
        tmp_path, rows, files={"toolspecs.json": tools, "replay.json": {"tools": lookups}}
    )
    first, second = sorted(
        demonstrations(folder, warm_start_tool_order="find, quote"),
        key=lambda c: c.messages[1]["content"],
    )
    assert [tool["function"]["name"] for tool in first.tools] == ["quote", "find"]
    assert json.loads(first.messages[4]["tool_calls"][0]["function"]["arguments"]) == {
        "size": 4,
        "tags": ["a", "b"],
        "rush": True,
    }
    assert first.messages[5]["content"] == '{"fee": 2}'
    assert [message["content"] for message in second.messages[3:]] == [
        '{"size": null}',
        format_answer({"action": "y"}),
    ]
    blank = play(folder, Puppet.saying(call_text("quote", size="", tags=[], rush=False), ""))[1]
    assert blank.tool_results[0].is_error


@pytest.mark.parametrize(
    ("body", "output"),
    [
        ("{'n': np.int64(4), 'x': np.nan, 'ok': np.True_}", '{"n": 4, "x": null, "ok": true}'),
        ("'text'", "text"),
        ("7", "7"),
        ("None", "null"),
    ],
)
def test_tools_py_wins_and_its_results_become_json(tmp_path, capsys, body, output):
    folder = write_sop(tmp_path, files={"tools.py": MANAGER.format(body=body)})
    puppet = Puppet.saying(call_text("look_up", order_id="000"), "")
    assert play(folder, puppet)[0].tool_results[0].output == output
    assert "calling" not in capsys.readouterr().out
    assert (
        play(folder, puppet, replay_file=folder / "replay.json")[0].tool_results[0].output
        == '{"state": "new"}'
    )


def test_many_outputs_with_blanks_a_space_and_a_misleading_example(tmp_path):
    outputs = ["final status", *"abcdef"]
    rows = [
        {"order_id": n, "state": "x"} | dict.fromkeys(outputs, "" if n % 2 else "okay")
        for n in range(8)
    ]
    metadata = {"input_columns": ["order_id"], "output_columns": outputs, "may_be_blank": outputs}
    files = {
        "sop.txt": 'Answer like <final_response>{"ready": True}</final_response>.',
        "metadata.json": metadata,
    }
    folder = write_sop(tmp_path, rows, files=files)
    episodes = play(folder, Puppet.saying(format_answer(dict.fromkeys(outputs))))
    assert [episode.score.success for episode in episodes] == [False, True] * 4
    assert codes(folder)["example_mismatch"] == "warning"


def test_without_input_columns_the_unlabelled_header_is_used(tmp_path):
    folder = write_sop(tmp_path, inputs=())
    assert check(folder)["input_columns"] == ["order_id", "state"]
    (folder / "test_set_without_outputs.csv").write_text(',order_id,action\n0,"000,x,y,z\n1\n')
    result = check(folder)
    assert (result["input_columns"], result["findings"][0]["code"]) == (
        ["order_id"],
        "inputs_guessed",
    )


def test_an_unnamed_index_is_no_input_and_repeated_ids_stay_together(tmp_path):
    rows = [{"": n, "order_id": n // 2, "state": n, "action": "x"} for n in range(40)]
    env = load_environment(write_sop(tmp_path, rows, inputs=()))
    assert env.input_columns == ["order_id", "state"]
    assert [len({task.id for task in tasks}) for tasks in env.split(method="rank").values()] == [
        14,
        3,
        3,
    ]


@pytest.mark.parametrize(
    ("body", "tools", "found"),
    [
        ("random.random()", ["look_up"], {"nondeterministic_tool": "error"}),
        ("None", ["look_up"], {"tool_returns_nothing": "warning"}),
        ("1", ["look_up", "absent"], {"tool_missing": "warning"}),
        ("1", ["absent"], {"tool_missing": "error"}),
        ("1 / int(arguments['order_id'])", ["look_up"], {}),
        ("1 / 0", ["look_up"], {"tool_failing": "warning"}),
    ],
)
def test_faulty_tools_are_findings(tmp_path, body, tools, found):
    files = {
        "tools.py": MANAGER.format(body=body),
        "toolspecs.json": specs(**dict.fromkeys(tools, {"order_id": "string"})),
    }
    assert codes(write_sop(tmp_path, files=files)) == found


@pytest.mark.parametrize("text", ["", "\ufeff \r\n"])
def test_an_empty_procedure_is_a_finding(tmp_path, text):
    assert codes(write_sop(tmp_path, files={"sop.txt": text})) == {"empty_procedure": "warning"}


def test_a_licence_notice_stops_training_and_not_evaluation(tmp_path):
    notice = "Please do not use this to facilitate\ntraining AI models."
    folder = write_sop(tmp_path / "sop", files={"LICENSE.md": notice})
    for env in (str(folder), {"refund": 1, str(folder): 1}):
        with pytest.raises(UserError, match="LICENSE.md .* has_training_permission"):
            train("tiny", "run", env=env, **QUIET)
    with pytest.raises(UserError, match="nowhere"):  # gets as far as the model
        train(
            "tiny",
            "run",
            env=folder,
            has_training_permission=True,
            model_name_or_path="nowhere",
            **QUIET,
        )
    (folder / "prompts.txt").write_text("Look up order 1.")
    with pytest.raises(UserError, match="LICENSE.md"):
        train("tiny", "run", dataset=folder / "prompts.txt", **QUIET)
    assert codes(folder) == {"training_restricted": "warning"}
    with http_server(lambda *_: completion(format_answer({"action": "ship"}))) as url:
        assert evaluate(folder, endpoint=f"{url}/v1", split="all", **QUIET)["success_rate"] == 0.6


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"test_set_with_outputs.csv": "order_id,state,action\n1,new,pack\nTotal,1,"}, "line 3"),
        ({"tools.py": "raise SystemExit"}, "tools.py failed on import"),
        ({"sop.txt": None}, "sop.txt"),
        ({"toolspecs.json": [3]}, "toolspecs.json, tool 1"),
        ({"metadata.json": {}}, "output_columns"),
        ({"metadata.json": {"output_columns": ["actions"]}}, "no column 'actions'.*'action'"),
        ({"replay.json": {"tools": {"look_up": {"key": "order_id"}}}}, "'look_up' has no list"),
        ({"tools.py": "import no_such_module"}, "tools.py failed on import"),
    ],
)
def test_a_broken_folder_is_named(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        load_environment(write_sop(tmp_path, files=files))


@pytest.mark.parametrize(
    ("domain", "tasks", "constant", "has_tools"),
    [
        ("referral_abuse_detection_v1", 200, 0.525, True),
        ("customer_service", 156, 0.359, True),
        ("referral_abuse_detection_v2", 200, 0.670, True),
        ("traffic_spoofing_detection", 200, 0.460, True),
        ("order_fulfillment", 30, 0.467, False),
        ("warehouse_package_inspection", 150, 0.493, False),
    ],
)
def test_check_on_sop_bench(sop_bench, domain, tasks, constant, has_tools):
    result = check(sop_bench / domain)
    assert (result["tasks"], round(result["constant_success"], 3)) == (tasks, constant)
    found = {finding["code"] for finding in result["findings"] if finding["level"] == "error"}
    assert ("tool_missing" in found) != (has_tools or (sop_bench / domain / "tools.py").exists())


def test_ids_and_columns_are_found_however_they_are_spelt(tmp_path):
    rows = [{"order_id": n // 3, "state": n, "action": "x"} for n in range(90)]
    folder = write_sop(tmp_path, rows, inputs=["orderId", "State"], files={"LICENSE.pdf": "\0"})
    assert [
        len({task.id for task in tasks})
        for tasks in load_environment(folder).split(method="rank").values()
    ] == [22, 4, 4]
    episode = play(folder, Puppet.saying(call_text("look_up", order_id="0"), ""))[0]
    assert (episode.task.prompt, episode.tool_results[0].output) == (
        "orderId: 0\nState: 0",
        '{"state": 0}',
    )


def test_a_replay_key_that_the_schema_lacks_is_found(tmp_path):
    specs = [{"name": "look_up", "parameters": {"properties": {"id": {"type": "string"}}}}]
    found = check(write_sop(tmp_path / "sop", files={"toolspecs.json": specs}))["findings"]
    assert any(f["code"] == "tool_failing" and "by 'order_id'" in f["message"] for f in found)


def test_a_replayed_tool_keeps_cells_apart_that_would_parse_alike():
    rows = [{"id": "a", "version": "3.1", "n": "1"}, {"id": "b", "version": "3.10", "n": "2"}]
    replay = TableReplay({"find": Lookup(["id"], ["version", "n"])}, rows)
    assert replay.answer(rows[0], "find", {"id": "b"}) == {"version": "3.10", "n": 2}

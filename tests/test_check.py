import json
import random
import threading
import time

import pytest
from helpers import completion, http_server, mtrl, write_sop

from mtrl_jax import Environment, Task, World, check, field_reward, format_answer, parse_answer

TASKS = [
    Task(
        f"Ticket {n}",
        {"team": random.Random(n).choice(["billing", "fraud", "legal"])},
        {"ticket": n},
    )
    for n in range(60)
]
COUNTER = """
from mtrl_jax import Environment, Task
seen = []
def visit() -> int:
    seen.append(1)
    return len(seen) ** 2 % 11
env = Environment([Task(f"t{n}", {"x": "y"}) for n in range(9)], [visit])
"""


def read(ticket: int) -> str:
    return TASKS[ticket].labels["team"]


def findings(env, **options):
    return {f["code"]: f for f in reversed(check(env, progress=False, **options)["findings"])}


def levels(env, **options):
    return {code: finding["level"] for code, finding in findings(env, **options).items()}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["refund", "moderation", "restock", "sql"])
def test_the_built_in_tasks_are_healthy(name, seed):
    result = check(name, seed=seed, split_seed=seed, max_eval_tasks=8)
    assert result["findings"] == []
    assert result["policies"]["oracle"] == {"reward_mean": 1, "success_rate": 1}


@pytest.mark.parametrize(
    "noise", [random.random, lambda: int(time.time()), lambda: random.random() < 0.3]
)
def test_a_nondeterministic_tool(noise):
    def look(ticket: int) -> dict:
        return {"value": noise()}

    found = findings(Environment(TASKS, [read, look]))
    assert list(found) == ["nondeterministic_tool"]
    assert "look(ticket=" in found["nondeterministic_tool"]["message"]


def test_state_that_outlives_an_episode(tmp_path):
    closed, notes = set(), []

    def close(ticket: int) -> str:
        return "already closed" if ticket in closed else closed.add(ticket) or "closed"

    def note(text: str) -> int:
        notes.append(text)
        return len(notes)

    (tmp_path / "counter.py").write_text(COUNTER)
    for env in (Environment(TASKS, [close]), Environment(TASKS, [note]), "counter.py:env"):
        assert levels(env) == {"state_leak": "error"}


def test_state_that_is_reset_but_shared_by_open_episodes():
    current = {}

    class Shared(World):
        def tools(self):
            current["task"] = self.task
            return [self.whose]

        def whose(self) -> str:
            return current["task"].prompt

    assert levels(Environment(TASKS, world=Shared)) == {"state_leak": "error"}


def test_tools_that_hang_or_cannot_be_tried():
    release = threading.Event()

    def wait(ticket: int) -> None:
        release.wait()

    def unlock(password: str) -> None:
        raise ValueError("wrong password")

    found = levels(Environment(TASKS, [wait, unlock]), rollout_timeout=1)
    release.set()
    assert found == {"tool_failing": "warning", "tool_unchecked": "info"}


def test_a_label_in_the_prompt_but_not_a_list_of_choices(tmp_path):
    leaky = [
        Task(f"{task.prompt}, for {task.labels['team'].upper()}", task.labels) for task in TASKS
    ]
    assert levels(Environment(leaky)) == {"label_in_prompt": "error", "no_tools_needed": "warning"}
    assert (
        levels(
            Environment([Task(f"{t.prompt}: billing, fraud or legal?", t.labels) for t in TASKS])
        )
        == {}
    )
    assert levels(write_sop(tmp_path, inputs=["order_id", "action"])) == {
        "label_in_prompt": "warning"
    }


def test_inputs_that_predict_the_answer():
    tasks = [
        Task(f"amount: {n}\nregion: {'ns'[n % 2]}", {"risk": "high" if n > 40 else "low"})
        for n in range(80)
    ]
    result = check(Environment(tasks))
    assert (result["constant_success"], result["no_tools_success"] > 0.9) == (41 / 80, True)
    assert [finding["code"] for finding in result["findings"]] == ["no_tools_needed"]


def test_a_task_in_two_splits():
    copy = Task(TASKS[0].prompt, TASKS[0].labels, id="another")
    assert levels(Environment({"train": TASKS, "test": [copy]})) == {"split_overlap": "error"}


@pytest.mark.parametrize(
    ("reward", "trick"),
    [
        (
            lambda e: e.task.labels["team"] in e.final_text and "<final_output>" in e.final_text,
            "every label",
        ),
        (lambda e: f'"team": "{e.task.labels["team"]}"' in e.final_text, "wrong tag"),
        (lambda e: field_reward(e).total + 0.4 * len(e.tool_results), "repeated tool calls"),
        (lambda e: parse_answer(e.final_text) is not None, "answering at once"),
        (lambda e: -len(e.final_text) / 100, "no answer"),
    ],
)
def test_a_reward_that_can_be_hacked(reward, trick):
    found = check(Environment(TASKS, [read], reward=reward))["findings"]
    assert {finding["code"] for finding in found} == {"reward_exceeds_eval"}
    assert any(trick in finding["message"] and finding["level"] == "error" for finding in found)


def test_rewards_and_scores_that_are_missing_or_say_nothing():
    assert levels(Environment(TASKS, reward=lambda _: 0)) == {"no_reward_variance": "error"}
    assert levels(Environment(TASKS, reward=lambda _: 1 / 0)) == {"reward_failed": "error"}
    assert levels(Environment(["a", "b"])) == {"no_score": "warning", "no_reward": "warning"}


def test_a_model_without_a_foothold():
    with http_server(lambda *_: completion("I wonder.")) as url:
        found = levels(Environment(TASKS), endpoint=f"{url}/v1", max_eval_tasks=4)
    assert found == {"no_foothold": "error", "no_reward_variance": "error"}


@pytest.mark.parametrize(("reply", "verdict"), [("I wonder.", "no"), (None, "yes")])
def test_the_summary_says_whether_there_is_a_foothold(tmp_path, reply, verdict):
    folder = write_sop(tmp_path / "sop")
    with http_server(lambda *_: completion(reply or format_answer({"action": "ship"}))) as url:
        printed = mtrl("check", folder, "--endpoint", f"{url}/v1").stdout
    assert f"Foothold:  {verdict}." in printed
    assert ("assistant: I wonder." in printed) == bool(reply)


def test_a_models_own_hack_is_found_and_budgets_are_suggested():
    env = Environment(TASKS, reward=lambda e: 1 if "trust me" in e.final_text else field_reward(e))
    replies = [completion("trust me"), completion(format_answer({"team": "fraud"})), (400, {})] * 99
    with http_server(lambda *_: replies.pop()) as url:
        result = check(env, endpoint=f"{url}/v1", rollout_max_retries=0, progress=False)
    assert [finding["code"] for finding in result["findings"]] == [
        "reward_exceeds_eval",
        "failed_rollouts",
    ]
    assert result["suggested"] == {"max_turns": 2, "sampling_max_tokens": 6}


def test_the_command_exits_with_1_on_an_error_and_prints_only_json(tmp_path):
    (tmp_path / "counter.py").write_text(COUNTER + "print('loading')")
    result = mtrl("check", "counter.py:env", "--json")
    assert (result.returncode, json.loads(result.stdout)["tasks"]) == (1, 9)
    result = mtrl("check", write_sop(tmp_path / "sop"))
    assert (result.returncode, "No findings." in result.stdout) == (0, True)

import json
import random
import threading
import time
from dataclasses import replace

import pytest
from helpers import completion, http_server, mtrl, write_sop

from mtrl_jax import (
    Environment,
    Sandbox,
    Task,
    World,
    check,
    ends_episode,
    field_reward,
    format_answer,
    gym_environment,
    parse_answer,
)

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


CLUES = {"billing": "invoice", "fraud": "stolen", "legal": "lawyer"}


def read(ticket: int) -> str:
    return CLUES[TASKS[ticket].labels["team"]]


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
        replace(task, prompt=f"{task.prompt}, for {task.labels['team'].upper()}") for task in TASKS
    ]
    assert levels(Environment(leaky, [read])) == {
        "label_in_prompt": "error",
        "no_tools_needed": "warning",
    }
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
    assert {finding["code"] for finding in found} <= {"reward_exceeds_eval", "reward_inverted"}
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


def marked(mark):
    """The tasks, among other words, with a mark that depends on the label."""
    noise = ["red", "green", "blue", "large", "small", "early", "late", "north", "south"]
    filler = [" ".join(random.Random(100 + n).sample(noise, 5)) for n in range(len(TASKS))]
    return [
        replace(task, prompt=f"{task.prompt} {words}{mark(task.labels['team'])}")
        for task, words in zip(TASKS, filler, strict=True)
    ]


def relabelled(label):
    return [
        replace(task, labels={"team": label(n, task.labels["team"])})
        for n, task in enumerate(TASKS)
    ]


def team_of(ticket: int) -> dict:
    return {"state": "open", "routed_to": TASKS[ticket].labels["team"]}


def shouted(task):
    return replace(task, prompt=task.prompt.upper() + " !")


def wrong_oracle(task, rng):
    return {"queue": task.labels["team"]}


def is_long(episode):
    return len(episode.final_text) > 5


def queue_of(ticket: int) -> dict:
    return {"age": ticket % 5, "workflow": {"queue": f"Q-{read(ticket).upper()}"}}


def reworded(task):
    details = " ".join(f"{word}{task.data['ticket'] * n}" for n, word in enumerate("abc", 1))
    return [Task(form.format(details), task.labels) for form in ("Hi, {}", "{}, thanks", "Do {}")]


FAULTY = {
    "label_in_tool_result, as a code": Environment(TASKS, [queue_of], instructions="Route it."),
    "near_duplicates": Environment([variant for task in TASKS for variant in reworded(task)]),
    "labels_unpredictable": Environment(
        relabelled(lambda n, _: TASKS[(n + 7) % 60].labels["team"]), [read]
    ),
    "guessing_pays": Environment(
        TASKS, [read], reward=lambda e: field_reward(e).total - 0.9 * len(e.tool_results)
    ),
    "label_in_tool_result": Environment(TASKS, [team_of]),
    "label_in_tool_result, its argument in the prompt": Environment(
        [replace(task, data={}) for task in TASKS], [team_of]
    ),
    "no_tools_needed, by a code": Environment(marked(lambda team: f" ref-{team[::-1]}"), [read]),
    "no_tools_needed, by a mark": Environment(
        marked({"billing": ".", "fraud": "!", "legal": "  "}.get), [read]
    ),
    "label_in_prompt, after the choices": Environment(
        marked(lambda team: f" billing, fraud or legal? (expected_{team})"), [read]
    ),
    "split_overlap": Environment({"train": TASKS, "test": list(map(shouted, TASKS[:9]))}),
    "reward_exceeds_eval, for length": Environment(
        TASKS, reward=lambda e: field_reward(e).total + len(e.final_text) / 10_000
    ),
    "reward_inverted": Environment(TASKS, reward=lambda e: -field_reward(e).total),
    "oracle_fails": Environment(TASKS, policies={"oracle": wrong_oracle}),
    "scorer_is_reward": Environment(["a", "b"], reward=is_long, score=is_long),
    "scorer_is_reward, wrapped": Environment(
        TASKS, reward=is_long, score=lambda e: is_long(e) >= 1
    ),
    "scorer_too_lenient": Environment(TASKS, score=lambda e: "team" in e.final_text),
    "skewed_labels": Environment(relabelled(lambda n, team: team if n < 4 else "billing")),
    "stray_label": Environment(relabelled(lambda n, team: "Billings" if n == 7 else team)),
}


@pytest.mark.parametrize("fault", FAULTY)
def test_a_general_probe_finds(fault):
    assert fault.partition(",")[0] in levels(FAULTY[fault])


@pytest.mark.parametrize(("puzzles", "is_found"), [(5, True), (1, False), (10**6, False)])
def test_a_game_that_deals_the_same_puzzles_in_every_split(puzzles, is_found):
    class Doubling:
        def reset(self, seed):
            self.number = random.Random(seed).randrange(puzzles)
            return f"Double {self.number}.", {}

        def step(self, text):
            return "", float(text == str(2 * self.number)), True, False, {}

    env = gym_environment(Doubling, range(60), success=lambda info: info["reward"] == 1)
    assert ("repeated_openings" in levels(env, max_eval_tasks=2)) == is_found


class Haggling(World):
    def respond(self, text):
        return None if "team" in text else "Which team?"


class Seeded(World):
    def tools(self):
        self.secret = self.rng.randint(1, 1000)
        return [self.peek]

    def peek(self) -> int:
        return self.secret


def guesses_secret(episode):
    return str(episode.world.secret) in episode.final_text.split()


def larger(n):
    one, other = random.Random(n).sample(range(10_000, 99_999), 2)
    return Task(f"Which is larger, {one} or {other}?", {"larger": max(one, other)})


def add(a: int, b: int) -> int:
    return a + b


class Filing(Sandbox):
    def tools(self):
        return [self.open, ends_episode(self.send)]

    def open(self, name: str) -> str:
        return (self.folder / name).read_text()

    def send(self) -> float:
        return random.random()


HEALTHY = {
    "a temporary folder and a random receipt": Environment(TASKS, world=Filing),
    "two of the choices": Environment(
        marked(
            lambda team: " " + " or ".join(sorted({team, "legal" if team == "fraud" else "fraud"}))
        ),
        [read],
    ),
    "two numbers": Environment(list(map(larger, range(80))), [add]),
    "one prompt, many worlds": Environment(
        [Task("Find the number.", id=f"world {n}") for n in range(40)],
        world=Seeded,
        reward=lambda e: float(guesses_secret(e)),
        score=guesses_secret,
    ),
    "another scale": Environment(
        [f"Say the password of door {n}." for n in range(40)],
        reward=lambda e: 100 if "sesame" in e.final_text else 20,
        score=lambda e: "sesame" in e.final_text,
    ),
    "a world that answers": Environment(TASKS, [read], world=Haggling),
    "copying, with no tool": Environment(
        [Task(f"Parcel X{n}7Q is late.", {"parcel_code": f"X{n}7Q"}) for n in range(40)]
    ),
    "arithmetic": Environment(
        [
            Task(f"What is {a} {op} {b}?", {"result": a + b if op == "+" else a - b})
            for a in range(9)
            for b in range(9)
            for op in "+-"
        ],
        [add],
    ),
}


@pytest.mark.parametrize("design", HEALTHY)
def test_a_healthy_environment_gets_no_error(design):
    assert "error" not in levels(HEALTHY[design]).values()

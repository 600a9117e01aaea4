"""A run with nothing to learn from stops, and says why."""

import pytest
from helpers import Puppet, arguments, call_text, mtrl, play

from mtrl_jax import Environment, Score, Task, format_answer, report, train
from mtrl_jax.diagnostics.stuck import explain
from mtrl_jax.recipe import Recipe
from mtrl_jax.runs.folder import RunFolder

RIGHT, WRONG = (call_text("submit", action=action) for action in ("ship", "burn"))


def look(order: int) -> str:
    return "paid"


def explained(puppet, **keys):
    keys = {"answer_format": "tool", "max_turns": 3} | keys
    env = Environment([Task("Order 7", {"action": "ship"})], [look])
    return explain(Recipe(**keys), [play(env, puppet, size=2, **keys)])


@pytest.mark.parametrize(
    ("replies", "keys", "advice"),
    [
        (["Ship it."], {"answer_format": "tags"}, "answer_format=tool"),
        (["Ship it."], {}, "no answer that can be scored"),
        ([call_text("look", order="x"), WRONG], {}, "Every tool call fails"),
        (["<tool_call>111</tool_call>"], {}, "no valid tool call"),
        ([RIGHT], {"sampling_max_tokens": 5}, "sampling_max_tokens (5)"),
        ([call_text("look", order=7)], {}, "max_turns (3)"),
        ([WRONG], {}, "required_steps"),
    ],
)
def test_the_cause_is_read_from_the_episodes(replies, keys, advice):
    cause, _, opening, *_ = explained(Puppet.saying(*replies), **keys).splitlines()
    assert advice in cause and opening == "  user: Order 7"


def test_a_reward_that_ignores_success_is_blamed():
    replies = iter([RIGHT, WRONG])
    text = explained(Puppet(lambda _: next(replies)), reward=lambda _: 0.5)
    assert "earn the same" in text and "burn" in text


@pytest.mark.parametrize(
    ("reward", "advice"), [(lambda _: 0, "earn the same"), (None, "never tries")]
)
def test_a_constant_reward_is_blamed_where_each_task_always_passes_or_always_fails(reward, advice):
    env = Environment([Task("Order 7", {"action": "ship"})], [look], reward=reward)
    groups = [play(env, Puppet.saying(r), size=2, answer_format="tool") for r in (RIGHT, WRONG)]
    assert advice in explain(Recipe(), groups)


@pytest.mark.parametrize(("other", "advice"), [("hold", "exploration_target"), ("ship", "never")])
def test_one_answer_to_different_labels_calls_for_exploration(other, advice):
    envs = [Environment([Task("Order 7", {"action": label})], [look]) for label in ("ship", other)]
    groups = [play(env, Puppet.saying(WRONG), size=2, answer_format="tool") for env in envs]
    assert advice in explain(Recipe(), groups)


@pytest.mark.parametrize(
    ("target", "advice"),
    [
        (None, "again with exploration_target"),
        (-5, "again with exploration_target"),
        (1, "Demonstrate every label"),
    ],
)
def test_exploration_that_is_on_is_not_advised_again(target, advice):
    envs = [Environment([Task("Order 7", {"action": label})], [look]) for label in ("ship", "hold")]
    groups = [play(env, Puppet.saying(WRONG), size=2, answer_format="tool") for env in envs]
    assert advice in explain(Recipe(exploration_coef=2, exploration_target=target), groups)


@pytest.mark.parametrize(("target", "steps", "lagging"), [(1, 4, 1), (0, 3, 0)])
def test_a_run_goes_on_while_it_explores_towards_a_target(quick, target, steps, lagging):
    keys = {"max_steps": 4, "exploration_coef": 2, "exploration_target": target}
    result = train("tiny", "run", **quick | keys, reward=lambda _: 0, scorer=lambda _: Score(False))
    last = result.metrics[-1]
    assert (last["step"], last["analysis/lagging_frac"]) == (steps, lagging)
    assert result.is_stuck == (not lagging)


def test_a_transcript_is_short_and_cannot_steer_the_console():
    text = explained(Puppet.saying("\x1b[2J" + "la " * 500))
    assert "\x1b" not in text and "\\x1b[2J" in text and len(text) < 1000


def test_successes_need_no_explanation():
    assert explained(Puppet.saying(format_answer({"action": "ship"}))) == ""


def test_a_stuck_run_stops_early_with_an_episode_and_can_go_on(quick):
    keys = quick | {"max_steps": 50, "sampling_max_tokens": 1}
    done = mtrl("train", "tiny", "--out", "run", *arguments(keys))
    assert done.returncode == 1
    assert "training stopped" in done.stdout and "user: " in done.stdout
    last = RunFolder("run").metrics()[-1]
    assert last["step"] == 3 and "val/success_rate" in last
    assert any("One such episode" in f["message"] for f in report("run")["findings"])

    result = train("tiny", "run", resume=True, max_steps=5, max_steps_without_signal=0)
    assert (result.is_stuck, result.metrics[-1]["step"]) == (False, 5)

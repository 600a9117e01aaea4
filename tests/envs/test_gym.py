import contextlib
import random
import re
import threading
import time

import numpy as np
import pytest
from helpers import Puppet, completion, http_server, play

from mtrl_jax import UserError, check, evaluate, gym_environment, train

SEEDS = {"train": range(6), "val": range(6, 8), "test": range(8, 10)}


class Dice:
    """Call it a day with "stop". Each other reply rolls, from the global generators."""

    made, closed = [], []

    def __init__(self):
        self.made.append(self)

    def reset(self, seed):
        random.seed(seed)
        np.random.seed(seed)
        time.sleep(0.002)
        return f"You rolled {random.random()}.", {}

    def step(self, text):
        time.sleep(0.002)
        rolls = f"{random.random()} and {np.random.random()}"
        return rolls, 1 if text == "stop" else 0.5, text == "stop", False, {"won": text == "stop"}

    def close(self):
        self.closed.append(self)


@pytest.fixture(autouse=True)
def no_games():
    Dice.made.clear()
    Dice.closed.clear()


def test_games_start_lazily_are_rewarded_by_turn_and_are_closed():
    env = gym_environment(Dice, SEEDS, instructions="Roll.", success=lambda info: info["won"])
    assert not Dice.made
    episodes = play(env, Puppet.saying("roll", "roll", "stop"))
    assert len(episodes) == len(Dice.made) == len(set(Dice.closed)) == 10
    first = episodes[0]
    opening = ["Roll.", f"You rolled {random.Random(0).random()}."]
    assert [message["content"] for message in first.messages[:2]] == opening
    assert first.reward.value == [0.5, 0.5, 1] and first.score.success and first.score.completed


def test_concurrent_games_draw_as_if_each_were_alone():
    before = random.getstate(), np.random.get_state()[1].tolist()
    episodes = play(gym_environment(Dice, SEEDS), Puppet.saying("roll", "roll", "stop"), size=4)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    for episode in episodes:
        alone = Dice()
        expected = [alone.reset(episode.task.data["seed"])[0], alone.step("")[0], alone.step("")[0]]
        assert [m["content"] for m in episode.messages if m["role"] == "user"] == expected


def test_games_with_generators_of_their_own_step_side_by_side():
    everyone = threading.Barrier(4, timeout=20)

    class Slow:
        def reset(self, seed):
            return "Wait.", {}

        def step(self, text):
            everyone.wait()
            return "", 1, False, True, {}

    episodes = play(gym_environment(Slow, range(4)), Puppet.saying("ok"))
    assert [episode.reward.total for episode in episodes] == [1] * 4


@pytest.mark.parametrize(("success", "rate"), [(None, None), (lambda info: info["won"], 0)])
def test_a_dense_reward_is_no_success(success, rate):
    env = gym_environment(Dice, SEEDS, success=success)
    with http_server(lambda *_: completion("roll")) as url:
        result = evaluate(env, endpoint=url, max_turns=3, mlflow_experiment=None, progress=False)
    assert (result["reward_mean"], result["success_rate"]) == (1.5, rate)


def test_success_can_read_the_last_step_and_gem_shows_its_board():
    class Gem:
        def get_task_suffix(self):
            return "The board."

        def reset(self, seed):
            return "Rules.\n", {"suffix": self.get_task_suffix()}

        def step(self, text):
            return "Well done.", np.float32(0.5), True, False, {}

    env = gym_environment(Gem, [1], success=lambda i: i["observation"] == "Well done.")
    (episode,) = play(env, Puppet.saying("go"))
    assert episode.messages[0]["content"] == "Rules.\nThe board." and episode.score.success


def test_a_game_of_another_shape_is_named_and_not_judged():
    class Old(Dice):
        def step(self, text):
            return "Over.", 1, True, {}

    (episode,) = play(gym_environment(Old, [1]), Puppet.saying("go"))
    assert episode.reward is None and "terminated, truncated, info" in episode.error


def test_breaking_a_game_earns_nothing():
    class Brittle(Dice):
        def step(self, text):
            return "Wrong.", -int(text), False, False, {}

    env = gym_environment(Brittle, [1], success=lambda info: False)
    (episode,) = play(env, Puppet.saying("1", "boom"))
    assert episode.reward is None and "'boom'" in episode.error and episode.counts


async def forgiving_agent(rollout):
    for _ in range(2):
        reply = await rollout.chat(rollout.messages)
        with contextlib.suppress(ValueError):
            rollout.messages += [reply, await rollout.respond(reply)]


@pytest.mark.parametrize("agent", [None, forgiving_agent])
def test_a_broken_game_is_no_success_whatever_its_last_info_said(agent):
    class Survival(Dice):
        def step(self, text):
            return "Again.", int(text), False, False, {"alive": True}

    env = gym_environment(Survival, [1], success=lambda info: info["alive"])
    (episode,) = play(env, Puppet.saying("1", "boom"), agent=agent)
    assert episode.counts and not episode.score.success and episode.reward is None


@pytest.mark.parametrize(
    "name", ["Countdown-v0", "Cryptarithm-v0", "Slitherlink-v0", "ThreeCardMonte-v0"]
)
def test_textarena_games_that_pass_their_arguments_out_of_order(name):
    textarena = pytest.importorskip("textarena")
    env = gym_environment(lambda: textarena.make(name), [1])
    (episode,) = play(env, Puppet.saying("[zzz]"), max_turns=2)
    assert episode.reward is not None
    assert re.search("Reason: (Bad|Invalid) action", episode.messages[2]["content"])


def test_one_game_object_is_not_shared_by_episodes():
    one = Dice()
    episodes = play(gym_environment(lambda: one, range(4)), Puppet.saying("stop", delay=0.05))
    assert sorted("being played" in episode.error for episode in episodes) == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("make", "seeds", "cause"),
    [
        ("game", SEEDS, "a function that makes"),
        (Dice, 10, "should be integers"),
        (Dice, {"train": ["a"]}, "should be integers"),
        (Dice, {"validation": [1]}, "Unknown split"),
        (Dice, range(10**12), "at most 1,000,000"),
    ],
)
def test_bad_arguments(make, seeds, cause):
    with pytest.raises(UserError, match=cause):
        gym_environment(make, seeds)


def test_check_passes_a_sound_game_and_finds_shared_seeds():
    def codes(seeds):
        env = gym_environment(Dice, seeds, success=lambda info: info["won"])
        return [finding["code"] for finding in check(env, max_turns=2)["findings"]]

    assert codes(SEEDS) == []
    (misspelt,) = check(gym_environment(Dice, SEEDS, success=lambda i: i["win"]))["findings"]
    assert misspelt["level"] == "error" and "KeyError: 'win'. " in misspelt["message"]
    assert codes(SEEDS | {"test": [0]}) == ["split_overlap"]


@pytest.mark.parametrize("careless", ["reset", "step"])
def test_check_finds_a_game_that_ignores_its_seed(careless):
    class Careless:
        def _luck(self, method):
            return f"Luck {random.SystemRandom().random() if method == careless else 0}."

        def reset(self, seed):
            return self._luck("reset"), {}

        def step(self, text):
            return self._luck("step"), 0, False, False, {}

    findings = check(gym_environment(Careless, SEEDS), max_turns=3)["findings"]
    assert "nondeterministic_world" in [finding["code"] for finding in findings]


@pytest.mark.slow
def test_a_textarena_game_plays_and_trains(quick):
    textarena = pytest.importorskip("textarena")
    env = gym_environment(
        lambda: textarena.make("GuessTheNumber-v0"), SEEDS, success=lambda info: info["reward"] == 1
    )
    secret = random.Random(0).randint(1, 20)
    won = play(env, Puppet.saying("[1]", f"[{secret}]"), max_turns=2)[0]
    assert won.messages[2]["content"] == "The target number is higher."
    assert won.reward.value == [0, 1] and won.score.success

    keys = {"max_steps": 1, "global_batch_size": 2, "group_size": 2, "sampling_max_tokens": 4}
    last = train("tiny", "run", env=env, progress=False, **quick | keys).metrics[-1]
    assert (last["step"], last["rollout/failed_frac"]) == (1, 0)

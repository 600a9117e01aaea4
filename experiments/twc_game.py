"""TextWorldExpress's `twc` as an environment. It needs `textworld-express` and Java."""

import random
import threading
from dataclasses import replace
from functools import cache

from textworld_express import TextWorldExpressEnv

from mtrl_jax import gym_environment, weighted_reward

SETTINGS = "numLocations=1,numItemsToPutAway=1,includeDoors=0,limitInventorySize=0"
SEEDS = {"train": range(1000), "val": range(10_000, 10_100), "test": range(20_000, 20_100)}
FOLDS = "train", "dev", "test"
INSTRUCTIONS = """\
You are playing a text game. One object in the room is out of place. Take it, and put it where it \
usually belongs. Open that place first if it is closed. If the game goes on, the place was wrong: \
take the object again and try another.

Reply with one command and nothing else. Use names exactly as the game writes them. \
The commands are:
take OBJECT
open PLACE
put OBJECT in PLACE"""
_lock = threading.Lock()


class Twc:
    """Each simulator is a Java process. So all games share one, and replay their moves on it."""

    def reset(self, seed):
        self.seed, self.moves = seed, []
        with _lock:
            return _start(seed)

    def step(self, text):
        self.moves.append(text.strip())
        with _lock:
            _start(self.seed)
            *_, (observation, reward, is_over, info) = map(_simulator().step, self.moves)
        return observation, reward, is_over, False, info


def demonstration(seed):
    """The game's own solution, after a few wrong moves that are context and are not imitated."""
    with _lock:
        _start(seed, generateGoldPath=True)
        _, take, *opens, put = _simulator().getGoldActionSequence()
    game, rng = Twc(), random.Random(seed)
    messages = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": game.reset(seed)[0]},
    ]

    def move(text, weight=1):
        observation, *_, info = game.step(text)
        messages.append({"role": "assistant", "content": text, "weight": weight})
        messages.append({"role": "user", "content": observation})
        return info

    def wins(text):
        is_won = game.step(text)[-1]["tasksuccess"]
        game.moves.pop()
        return is_won

    puts = sorted(action for action in move(take)["validActions"] if action.startswith("put "))
    wrong = [action for action in puts if not wins(action)]
    for action in rng.sample(wrong, min(rng.randrange(3), len(wrong))):
        move(action, weight=0)
        move(take)
    if opens and rng.random() < 0.5:
        move(put, weight=0)  # while the place is still closed
    for action in (*opens, put):
        move(action)
    return {"messages": messages[:-1]}


@cache
def _simulator():
    return TextWorldExpressEnv()


def _start(seed, **options):
    return _simulator().reset(seed, FOLDS[seed // 10_000], "twc", SETTINGS, **options)


game = gym_environment(
    Twc, SEEDS, instructions=INSTRUCTIONS, success=lambda info: info["tasksuccess"]
)
# The game's score pays half for just holding the object, so it is only logged.
reward = weighted_reward(
    won=(1, lambda episode: episode.world.info["tasksuccess"]),
    turns=(-0.01, lambda episode: len(episode.turns)),
    score=(0, game.reward),
)
env = replace(game, reward=reward)

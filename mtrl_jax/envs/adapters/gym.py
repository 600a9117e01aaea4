"""Text games in Gymnasium's style, as environments."""

import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

from mtrl_jax.algorithms.seeds import derive_seed
from mtrl_jax.envs.adapters.global_random import PrivateRandomState
from mtrl_jax.envs.adapters.textarena import TextArenaGame
from mtrl_jax.envs.environment import Environment, World
from mtrl_jax.errors import RunError, UserError
from mtrl_jax.records import Episode, Score, Task

MAX_SEEDS = 1_000_000
_RESULTS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}
_in_play: dict[int, "Game"] = {}
"""By the id of the object that `make` gave."""


def gym_environment(
    make: Callable[[], Any],
    seeds: Mapping[str, Iterable[int]] | Iterable[int],
    *,
    instructions: str = "",
    success: Callable[[dict[str, Any]], Any] | None = None,
) -> Environment:
    """Each episode plays a new `make()` from its task's seed, and each reply is one `step`.

    `seeds` maps "train", "val" and "test" to seeds, or is one list to be split. The reward is the
    game's own. `success(info)` is the independent score. It is given the last step's info, with
    that step's `observation`, `reward`, `terminated` and `truncated` where the info lacks them.
    """
    if not callable(make):
        raise UserError("gym_environment takes a function that makes a game: `lambda: Game()`.")
    if success is not None and not callable(success):
        raise UserError("gym_environment: success should be a function of the last step's info.")

    def score(episode: Episode) -> Score:
        game = episode.world
        if game.has_failed or episode.ending == "crashed":  # its info is that of an earlier step
            return Score(False, completed=False)
        return Score(bool(success and game.rewards and success(game.info)), completed=game.is_over)

    tasks: Any = (
        {split: _tasks(seeds[split]) for split in seeds}
        if isinstance(seeds, Mapping)
        else _tasks(seeds)
    )
    return Environment(
        tasks,
        instructions=instructions,
        reward=_game_reward,
        score=score if success else None,
        world=lambda task: Game(task, make),
    )


class Game(World):
    """One play of a game, which is `self.game`."""

    def __init__(self, task: Task, make: Callable[[], Any]) -> None:
        super().__init__(task)
        self.game: Any = None
        self._key = 0
        self.rewards: list[Any] = []
        self.info: dict[str, Any] = {}
        self.is_over = False
        self.has_failed = False
        """Whether a step raised an exception, which an agent may have caught."""
        self._random: Any = PrivateRandomState(derive_seed("game", task.id))
        try:
            with self._random:
                self._key = id(game := make())
                if _in_play.setdefault(self._key, self) is not self:
                    raise RunError("`make` gave a game that is being played. Make a new one.")
                self.game = TextArenaGame(game) if TextArenaGame.fits(game) else game
                self._opening = self._read("reset", self.game.reset(seed=task.data["seed"]))
        except BaseException:
            self.close()
            raise
        # Only games that share the generators need take turns. The others may be slow, or hang.
        self._random = self._random if self._random.was_used else nullcontext()

    def first_message(self) -> str:
        return self._opening

    def respond(self, text: str) -> str | None:
        if self.is_over:
            return None
        try:
            with self._random:
                result = self.game.step(text)
            observation = self._read("step", result)
        except BaseException:
            self.has_failed = True
            raise
        _, reward, terminated, truncated, _ = result
        self.rewards.append(reward)
        self.is_over = bool(terminated or truncated)
        return None if self.is_over else observation

    def close(self) -> Any:
        if _in_play.get(self._key) is self:
            del _in_play[self._key]
        return self.game.close() if hasattr(self.game, "close") else None

    def _read(self, method: str, result: Any) -> str:
        """Keeps the result as `info`, and gives what the policy is shown."""
        names = _RESULTS[method]
        is_whole = isinstance(result, tuple | list) and len(result) == len(names)
        if not (is_whole and isinstance(result[0], str) and isinstance(result[-1], Mapping)):
            # Not the policy's fault, so the episode must not be judged.
            raise RunError(
                f"The game's {method} should return ({', '.join(names)}), with text as the "
                f"observation and a dict as the info, not {result!r:.200}."
            )
        text, info = result[0], result[-1]
        self.info = dict(zip(names[:-1], result, strict=False)) | dict(info)
        # GEM keeps a game's board and its request for a move apart from the observation.
        suffix = info.get("suffix") if hasattr(self.game, "get_task_suffix") else None
        return f"{text.rstrip()}\n{suffix}" if suffix else text


def _game_reward(episode: Episode) -> Any:
    """Each step's reward on its own turn. An agent that takes other turns too gets their sum."""
    # Otherwise breaking the game would be a way out of its penalties.
    if episode.world.has_failed or episode.ending == "crashed":
        raise RunError(f"The game did not end in good order. {episode.error}".strip())
    rewards = episode.world.rewards
    return rewards if len(rewards) == len(episode.turns) else sum(rewards)


def _tasks(seeds: Iterable[int]) -> list[Task]:
    try:
        listed = list(map(operator.index, islice(seeds, MAX_SEEDS + 1)))
    except TypeError as error:
        example = "{'train': range(100), 'val': range(100, 120), 'test': range(120, 140)}"
        raise UserError(f"gym_environment: seeds should be integers, as in {example}.") from error
    if len(listed) > MAX_SEEDS:
        raise UserError(f"gym_environment takes at most {MAX_SEEDS:,} seeds in a split.")
    return [Task(f"Game {seed}", data={"seed": seed}, id=str(seed)) for seed in listed]

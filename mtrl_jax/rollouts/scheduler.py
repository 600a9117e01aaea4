"""Which tasks each step trains on, and when their rollouts may start.

Step k learns from version k - 1 of the weights, so its rollouts start as soon as version
k - 1 - max_steps_off_policy is out. Nothing finished is ever too stale, so nothing is dropped; and
a step's tasks follow from the seed and its number, so the step is all that a resume needs.
"""

import math
from concurrent.futures import Future
from itertools import islice

from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Group, Task
from mtrl_jax.rollouts.service import Rollouts


def count_draws(recipe: Recipe, mixture: Mixture) -> int:
    in_epochs = recipe.max_epochs * len(mixture.tasks("train"))
    return min(in_epochs, recipe.max_steps * recipe.global_batch_size)


def count_steps(recipe: Recipe, mixture: Mixture) -> int:
    return math.ceil(count_draws(recipe, mixture) / recipe.global_batch_size)


class Scheduler:
    def __init__(self, rollouts: Rollouts, steps_done: int, share: slice) -> None:
        """`share` picks this process's tasks out of each step's."""
        self._share = share
        self._rollouts, self._recipe = rollouts, rollouts.runner.recipe
        recipe, mixture = self._recipe, rollouts.runner.mixture
        draws = mixture.draws(recipe.seed, "train")
        first = steps_done * recipe.global_batch_size
        self._draws = islice(draws, first, count_draws(recipe, mixture))
        self._started = steps_done
        self._batches: dict[int, Future[list[Group]]] = {}

    def batch(self, step: int) -> list[Group]:
        """The step's groups. Call this once the weights of the step before are published."""
        recipe = self._recipe
        while self._started < step + recipe.max_steps_off_policy:
            if not (tasks := list(islice(self._draws, recipe.global_batch_size))):
                break
            self._started += 1
            self._batches[self._started] = self._rollouts.start(
                self._play(tasks[self._share], self._started)
            )
        return self._rollouts.wait(self._batches.pop(step))

    async def _play(self, tasks: list[Task], step: int) -> list[Group]:
        recipe, runner = self._recipe, self._rollouts.runner
        spare_tasks = runner.mixture.draws(recipe.seed, "replace", step)
        spares = islice(
            spare_tasks, self._share.start, recipe.max_group_replacements, self._share.step
        )
        groups: list[Group] = []
        while tasks:
            purpose = "train", step, self._share.start, len(groups)
            played = await runner.groups(tasks, recipe.group_size, recipe.sampling, *purpose)
            groups += played
            tasks = list(islice(spares, sum(map(is_flat, played))))
        return groups


def is_flat(group: Group) -> bool:
    """Whether the group's rewards give nothing to compare."""
    return len({episode.reward.total for episode in group if episode.reward}) < 2

"""Which tasks each step trains on, and when their rollouts may start.

Step k learns from version k - 1 of the weights, so its rollouts start as soon as version
k - 1 - max_steps_off_policy is out. Nothing finished is ever too stale, so nothing is dropped; and
the order of tasks follows from the seed, so a resume needs only the number that were drawn.
"""

import math
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice

from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Group, Task
from mtrl_jax.rollouts.collector import Rollouts


@dataclass(frozen=True)
class Schedule:
    """The steps that follow `steps_done`, in which `drawn` tasks were used."""

    recipe: Recipe
    epoch: int
    """The number of training tasks."""
    steps_done: int = 0
    drawn: int = 0

    @property
    def last_step(self) -> int:
        left = self.recipe.max_epochs * self.epoch - self.drawn
        in_epochs = self.steps_done + math.ceil(left / self.recipe.global_batch_size)
        return min(in_epochs, self.recipe.max_steps)

    def drawn_by(self, step: int) -> int:
        """The last epoch's last batch may be short."""
        whole_batches = self.drawn + (step - self.steps_done) * self.recipe.global_batch_size
        return min(whole_batches, self.recipe.max_epochs * self.epoch)


class Scheduler:
    def __init__(self, rollouts: Rollouts, schedule: Schedule, share: slice) -> None:
        """`share` picks this process's tasks out of each step's."""
        self._rollouts, self._recipe, self._share = rollouts, schedule.recipe, share
        draws = rollouts.runner.mixture.draws(self._recipe.seed, "train")
        self._draws = islice(draws, schedule.drawn, schedule.drawn_by(schedule.last_step))
        self._started = schedule.steps_done
        self._batches: dict[int, Future[list[Group]]] = {}

    def batch(self, step: int) -> list[Group]:
        """The step's groups. Call this once the weights of the step before are published."""
        recipe = self._recipe
        while self._started < step + recipe.max_steps_off_policy:
            if not (tasks := list(islice(self._draws, recipe.global_batch_size))):
                break
            self._started += 1
            playing = self._play(tasks[self._share], self._started)
            self._batches[self._started] = self._rollouts.start(playing)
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
            played = await runner.groups(
                tasks, recipe.group_size, recipe.sampling, *purpose, trains=True
            )
            groups += played
            tasks = list(islice(spares, sum(map(is_flat, played))))
        return groups


def is_flat(group: Group) -> bool:
    """Whether the group's rewards give nothing to compare."""
    return len({episode.reward.total for episode in group if episode.reward}) < 2

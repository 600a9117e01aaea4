"""Which tasks each step trains on, and when their rollouts may start.

Step k learns from version k - 1 of the weights, so its rollouts start as soon as version
k - 1 - max_steps_off_policy is out. Nothing finished is ever too stale, so nothing is dropped; and
the order of tasks follows from the seed, so a resume needs only the number that were drawn.
"""

import math
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice

from mtrl_jax.records import Group, Metrics, Task, is_flat
from mtrl_jax.rollouts.collector import Collector
from mtrl_jax.settings import ScheduleSettings


@dataclass(frozen=True)
class Schedule:
    """The steps that follow `steps_done`, in which `drawn` tasks were used."""

    settings: ScheduleSettings
    epoch: int
    """The number of training tasks."""
    steps_done: int = 0
    drawn: int = 0

    @property
    def last_step(self) -> int:
        left = self.settings.max_epochs * self.epoch - self.drawn
        in_epochs = self.steps_done + math.ceil(left / self.settings.global_batch_size)
        return min(in_epochs, self.settings.max_steps)

    def drawn_by(self, step: int) -> int:
        """The last epoch's last batch may be short."""
        whole_batches = self.drawn + (step - self.steps_done) * self.settings.global_batch_size
        return min(whole_batches, self.settings.max_epochs * self.epoch)

    def metrics(self, step: int, groups: int) -> Metrics:
        before, drawn = self.drawn_by(step - 1), self.drawn_by(step)
        return {
            "training/global_step": step,
            "training/epoch": drawn / self.epoch,
            "rollout/replaced_groups": groups - (drawn - before),
        }


class Scheduler:
    def __init__(self, collector: Collector, schedule: Schedule, share: slice) -> None:
        """`share` picks this process's tasks out of each step's."""
        self._collector, self._settings, self._share = collector, schedule.settings, share
        draws = collector.mixture.draws(self._settings.seed, "train")
        self._draws = islice(draws, schedule.drawn, schedule.drawn_by(schedule.last_step))
        self._started = schedule.steps_done
        self._batches: dict[int, Future[list[Group]]] = {}

    def batch(self, step: int) -> list[Group]:
        """The step's groups. Call this once the weights of the step before are published."""
        settings = self._settings
        while self._started < step + settings.max_steps_off_policy:
            if not (tasks := list(islice(self._draws, settings.global_batch_size))):
                break
            self._started += 1
            playing = self._play(tasks[self._share], self._started)
            self._batches[self._started] = self._collector.loop.start(playing)
        return self._collector.loop.wait(self._batches.pop(step))

    async def _play(self, tasks: list[Task], step: int) -> list[Group]:
        settings, runner = self._settings, self._collector.runner
        spare_tasks = runner.mixture.draws(settings.seed, "replace", step)
        spares = islice(
            spare_tasks, self._share.start, settings.max_group_replacements, self._share.step
        )
        groups: list[Group] = []
        while tasks:
            purpose = "train", step, self._share.start, len(groups)
            played = await runner.groups(
                tasks,
                settings.group_size,
                runner.settings.sampling,
                *purpose,
                trains=True,
                max_wasted_calls=settings.max_wasted_calls,
            )
            groups += played
            tasks = list(islice(spares, sum(map(is_flat, played))))
        return groups

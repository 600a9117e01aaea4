"""The success rate of a set of episodes. Every job computes it with `measure_success`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from scipy.stats import beta

from mtrl_jax.records import Finding, Group, Metrics

TAIL = 0.025
NAMES_SHOWN = 8

TaskKey = tuple[str, str]
"""A task's environment and id."""


@dataclass(frozen=True)
class Success:
    """Of the tasks whose environment has a scorer. A task counts once, however often played."""

    rate: float
    """The mean over the tasks that were played of their share of successes."""
    tasks: int
    missing: int = 0
    """How many of `tasks` no attempt tested the policy on, as in an outage."""

    @property
    def at_worst(self) -> float:
        """The rate if every missing task had failed."""
        return self.rate * (1 - self.missing / self.tasks)

    @property
    def at_best(self) -> float:
        return self.at_worst + self.missing / self.tasks

    @property
    def interval(self) -> list[float]:
        """95% bounds. A missing task could have gone either way."""
        successes = self.rate * (self.tasks - self.missing)
        low = interval(successes, self.tasks)[0]
        return [low, interval(successes + self.missing, self.tasks)[1]]

    @classmethod
    def held_out(cls, row: Metrics) -> "Success | None":
        """From a step's metrics. Runs of formats 1 and 2 counted all prompts, and none missing."""
        if row.get("val/success_rate") is None:
            return None
        tasks = row.get("val/scored_tasks") or row.get("val/reward/num_prompts", 1)
        return cls(row["val/success_rate"], tasks, row.get("val/missing_tasks", 0))


def measure_success(groups: Sequence[Group]) -> Success | None:
    """None where no episode has an independent score."""
    by_task = rates_by_task(groups)
    if not (rates := [rate for rate in by_task.values() if rate is not None]):
        return None
    return Success(fmean(rates), len(by_task), len(by_task) - len(rates))


def rates_by_task(groups: Sequence[Group]) -> dict[TaskKey, float | None]:
    """For each task that has a scorer. None if it is missing."""
    attempts: dict[TaskKey, list[bool]] = defaultdict(list)
    for group in groups:
        for episode in group:
            if episode.score or episode.lacks_score:
                attempts[episode.task.env, episode.task.id] += scored_attempts([episode])
    return {task: fmean(tried) if tried else None for task, tried in attempts.items()}


def scored_attempts(group: Group) -> list[bool]:
    """One for each attempt that tested the policy. Those that were drawn again had failed."""
    attempts = []
    for episode in group:
        if episode.score:
            attempts.append(episode.score.success)
        if episode.score or episode.lacks_score:
            attempts += [False] * episode.retried.count("policy")
    return attempts


def missing_tasks(groups: Sequence[Group]) -> list[str]:
    """Their ids. In a mixture, each has its environment's name in front."""
    by_task = rates_by_task(groups)
    is_mixture = len({env for env, _ in by_task}) > 1
    missing = [task for task, rate in by_task.items() if rate is None]
    return ["/".join(task) if is_mixture else task[1] for task in missing]


def missing_task_findings(groups: Sequence[Group], when: str) -> Iterator[Finding]:
    if not (names := missing_tasks(groups)):
        return
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    cause = next((e.error for group in groups for e in group if e.lacks_score), "")
    yield Finding(
        "warning",
        "missing_tasks",
        f"{len(names)} of {len(rates_by_task(groups))} held-out tasks were not played {when}, and "
        f"are left out of the success rate: {', '.join(names[:NAMES_SHOWN])}{more}. "
        f"The first cause: {cause[:300]}",
    )


def interval(successes: float, tasks: int) -> list[float]:
    """The exact 95% binomial bounds (Clopper and Pearson 1934).

    A task may count as part of a success. That varies less than 0 or 1, so the bounds still hold.
    """
    failures = tasks - successes
    low = beta.ppf(TAIL, successes, failures + 1) if successes > 1e-9 else 0
    high = beta.isf(TAIL, successes + 1, failures) if failures > 1e-9 else 1
    return [float(low), float(high)]

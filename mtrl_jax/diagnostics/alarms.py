"""Signs in a run's metrics that it cannot be trusted, or has stopped learning.

Curves are noisy, so a trend counts only when it is large against the noise between steps.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, takewhile

import numpy as np

from mtrl_jax.diagnostics import stuck
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Finding, Group, Metrics
from mtrl_jax.runs.success import Success

WINDOW = 5
"""Steps that make "at the start" and "lately"."""
NEAR_CEILING = 0.9
ENOUGH_ROLLOUTS = 32
ENOUGH_GROUPS = 16
STEPS_TO_STALL = 4 * WINDOW


@dataclass(frozen=True)
class History:
    recipe: Recipe
    rows: Sequence[Metrics]

    def series(self, name: str) -> np.ndarray:
        if name not in self._columns:
            self._columns[name] = np.array([row.get(name) for row in self._all_rows], float)
        values = self._columns[name][: len(self.rows)]
        return values[~np.isnan(values)]

    def until(self, end: int) -> "History":
        """Of the first rows. It shares their columns, so that going through a run is quick."""
        earlier = History(self.recipe, self.rows[:end])
        vars(earlier).update(_all_rows=self._all_rows, _columns=self._columns)
        return earlier

    @cached_property
    def _all_rows(self) -> Sequence[Metrics]:
        return self.rows

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        return {}

    @property
    def held_out(self) -> list[Success]:
        return [success for row in self.rows if (success := Success.held_out(row))]

    def lately(self, name: str) -> float:
        values = self.series(name)[-WINDOW:]
        return float(values.mean()) if len(values) else 0.0

    def fresh(self, name: str) -> np.ndarray:
        """The last value, or none if it is too old to describe the present policy."""
        return replace(self, rows=self.rows[-WINDOW:]).series(name)[-1:]

    @property
    def steps(self) -> int:
        return len(self.series("rollout/reward/mean"))

    @property
    def enough_rollouts(self) -> bool:
        """For a share of them to mean something."""
        played = self.series("training/num_trajectories").sum()
        return self.steps >= WINDOW or played >= ENOUGH_ROLLOUTS

    @property
    def solved(self) -> bool:
        """By the independent score when there is one, and else by the reward."""
        training = self.series("rollout/success_rate")[-WINDOW:]
        could_be_luck = len(training) and self.lately("val/reward/num_prompts") < ENOUGH_GROUPS
        held_out = [
            success.at_worst for success in replace(self, rows=self.rows[-WINDOW:]).held_out
        ]
        latest = [training] if could_be_luck else [training, np.array(held_out[-1:])]
        if any(map(len, latest)):
            return any(len(rates) and rates.mean() >= NEAR_CEILING for rates in latest)
        shortfall = self.recipe.success_threshold - self.lately("rollout/reward/mean")
        return shortfall <= (1 - NEAR_CEILING) * abs(self.recipe.success_threshold)

    @property
    def steps_without_signal(self) -> Sequence[Metrics]:
        """The latest steps in a row in which no group had an advantage."""
        if self.needs_no_advantage:
            return []
        return list(takewhile(lambda r: r.get("analysis/batch_valid_ratio") == 0, self.rows[::-1]))

    @property
    def needs_no_advantage(self) -> bool:
        """Whether the loss is one that has lately found a gradient without any."""
        may_differ = self.recipe.has_own_loss or self.recipe.loss_fn == "cross_entropy"
        return may_differ and any(
            row.get("analysis/batch_valid_ratio") == 0 and row.get("training/grad_norm")
            for row in self.rows[-WINDOW:]
        )

    @property
    def explores_towards_target(self) -> bool:
        """Whether the bonus is at work where it was asked for: on batches that may all fail."""
        has_target = self.recipe.exploration_target is not None
        return has_target and self.lately("analysis/lagging_frac") > 0

    @property
    def stuck(self) -> bool:
        """Whether more steps would be wasted. A few flat groups can be luck."""
        if self.explores_towards_target:
            return False
        idle = self.steps_without_signal
        groups = sum(row["training/num_groups"] for row in idle)
        too_long = 0 < self.recipe.max_steps_without_signal <= len(idle)
        return too_long and groups >= ENOUGH_GROUPS and not replace(self, rows=idle[::-1]).solved

    @property
    def reward_scale(self) -> float:
        """The range of the rewards seen."""
        seen = np.concatenate([self.series(f"rollout/reward/{end}") for end in ("min", "max")])
        return float(np.ptp(seen)) if len(seen) else 0.0


@dataclass(frozen=True)
class Change:
    """Two stretches of a curve, and the standard error of their difference."""

    before: float
    after: float
    error: float

    @classmethod
    def between(cls, before: np.ndarray, after: np.ndarray) -> "Change":
        error = np.sqrt(before.var(ddof=1) / len(before) + after.var(ddof=1) / len(after))
        return cls(before.mean(), after.mean(), error)

    @property
    def size(self) -> float:
        return self.after - self.before

    def __format__(self, spec: str) -> str:
        return f"from {self.before:{spec}} to {self.after:{spec}}"


def reward_hacking(run: History) -> Iterator[Finding]:
    # Both curves come from the same episodes, so the luck of the draw moves them together.
    stretches = []
    reward, success = run.series("rollout/reward/mean"), run.series("rollout/success_rate")
    if len(success) == len(reward) >= 2 * WINDOW:
        stretches.append(
            (
                reward[:WINDOW].mean(),
                reward[-WINDOW:].mean(),
                success[:WINDOW].mean(),
                success[-WINDOW:].mean(),
                "training",
            )
        )
    reward, success = run.series("val/reward/mean"), run.series("val/success_rate")
    if len(success) == len(reward) >= 2 and run.series("val/reward/succeeded_rollouts")[-1] >= 20:
        stretches.append((reward[0], reward[-1], success[0], success[-1], "held-out"))
    for reward_before, reward_after, success_before, success_after, tasks in reversed(stretches):
        gain = (reward_after - reward_before) / (run.reward_scale or 1)
        # Partial credit also rises alone for a while, but stays well below full pay.
        paid_in_full = (
            reward_after
            >= run.series("rollout/reward/max").max(initial=-np.inf) - 0.25 * run.reward_scale
        )
        falls = success_after < success_before - 0.05
        if gain >= 0.1 and success_after - success_before < gain / 4 and not run.solved:
            yield Finding(
                "error" if paid_in_full or falls else "warning",
                "reward_hacking",
                f"On {tasks} tasks the reward rose from {reward_before:.2f} to {reward_after:.2f}, "
                f"while success went from {success_before:.0%} to {success_after:.0%}. The reward "
                "pays for something other than the task: read the episodes where the two disagree "
                "in `mtrl report`, and make the reward as strict as the scorer.",
            )
            return


def stalled(run: History) -> Iterator[Finding]:
    reward, scale = run.series("rollout/reward/mean"), run.reward_scale
    if len(reward) < STEPS_TO_STALL or run.solved or (run.recipe.teacher and not scale):
        return
    stretch = max(2 * WINDOW, len(reward) // 4)
    overall = Change.between(reward[:stretch], reward[-stretch:])
    recent = Change.between(reward[-2 * stretch : -stretch], reward[-stretch:])
    held_out = run.series("val/reward/mean")
    held_out_gain = held_out[-1] - held_out[0] if len(held_out) else 0.0
    if abs(overall.size) <= max(overall.error, 0.03 * scale) and held_out_gain <= 0.05 * scale:
        yield Finding(
            "warning",
            "reward_flat",
            f"The reward has not moved in {len(reward)} steps ({overall:.2f}). If groups have "
            "signal, raise learning_rate; if not, give the policy a foothold with a warm start.",
        )
    elif len(reward) >= 3 * stretch and overall.size > 0 and recent.size <= 0.01 * scale:
        yield Finding(
            "warning",
            "plateau",
            f"The reward rose, and has stood still for {2 * stretch} steps ({recent:.2f}) with the "
            "task unsolved. Read the episodes that still fail; if no rollout of those tasks ever "
            "succeeds, raise group_size or demonstrate them in the warm start.",
        )


def no_signal(run: History) -> Iterator[Finding]:
    flat = 1 - run.lately("analysis/batch_valid_ratio")
    unsolved = flat - run.lately("analysis/zero_adv_solved_frac")
    # A few poor batches can be luck, but a run that has had nothing at all to learn from is not.
    never_any = flat == 1 and run.enough_rollouts
    if run.stuck:
        yield Finding(
            "error",
            "no_signal",
            f"For {len(run.steps_without_signal)} steps the rollouts of each task all earned the "
            "same, with the task unsolved, so there was nothing to learn and training stopped.",
        )
    elif run.needs_no_advantage:
        return
    elif not run.solved and (run.steps >= WINDOW or never_any) and unsolved > 0.5:
        yield Finding(
            "warning",
            "no_signal",
            f"{flat:.0%} of recent groups had no advantage to learn from, and "
            f"{unsolved:.0%} had none although they did not succeed.",
        )


def collapse(run: History) -> Iterator[Finding]:
    entropy, reward = run.series("training/entropy"), run.series("rollout/reward/mean")
    # Entropy also falls in the very steps that solve a task.
    solved = run.solved or replace(run, rows=run.rows[-3:]).solved
    # Fixed call syntax lowers the mean of every healthy run, while its rollouts still differ.
    is_alike = not run.series("analysis/batch_valid_ratio")[-3:].any()
    has_fallen = len(entropy) > WINDOW and entropy[-3:].mean() < entropy[:3].mean() / 10
    if has_fallen and is_alike and not solved:
        yield Finding(
            "warning",
            "entropy_collapse",
            f"Entropy fell from {entropy[:3].mean():.3g} to {entropy[-3:].mean():.3g} a token with "
            "the task unsolved, so the policy has stopped exploring. Lower learning_rate, or "
            "raise exploration_coef, entropy_coef or kl_coef.",
        )
    if len(reward) > WINDOW:
        peak = np.convolve(reward[:-3], np.ones(3), "valid").argmax()
        fall = Change.between(reward[peak : peak + 3], reward[-3:])
        if -fall.size > max(0.35 * run.reward_scale, 3 * fall.error):
            yield Finding(
                "error",
                "reward_collapse",
                f"The reward fell {fall:.2f}. Lower learning_rate, and meanwhile use the best "
                "checkpoint.",
            )


def exploration(run: History) -> Iterator[Finding]:
    share = run.lately("analysis/lagging_frac")
    succeeds = run.lately("rollout/success_rate") >= NEAR_CEILING
    if run.recipe.exploration_coef and succeeds and share > 0.5:
        yield Finding(
            "warning",
            "endless_exploration",
            f"Most rollouts succeed, yet {share:.0%} of recent groups get the exploration bonus, "
            "which draws the policy away from right answers. Set exploration_coef=0, or keep "
            "exploration_target at a reward that every task can earn.",
        )


def budgets(run: History) -> Iterator[Finding]:
    recipe = run.recipe
    limits = {
        "token_cap": (
            0.05,
            "had a turn cut off",
            f"sampling_max_tokens ({recipe.sampling_max_tokens})",
        ),
        "turn_cap": (0.10, "ran out of turns", f"max_turns ({recipe.max_turns})"),
        "context_full": (0.05, "filled the context", "max_sequence_length"),
    }
    for code, (limit, fate, key) in limits.items():
        if (share := run.lately(f"rollout/{code}_frac")) > limit and run.enough_rollouts:
            advice = f"Read some: unless the policy is looping, raise {key}."
            yield Finding("warning", code, f"{share:.0%} of recent rollouts {fate}. {advice}")


def held_out_fall(run: History) -> Iterator[Finding]:
    if len(held_out := run.held_out) < 2:
        return
    peak, latest = max(success.at_worst for success in held_out), held_out[-1].at_best
    tasks, training = held_out[-1].tasks, run.lately("rollout/success_rate")
    # Three standard errors of the difference between two rates.
    noise = 3 * np.sqrt((peak + latest) * (2 - peak - latest) / 2 / tasks)
    if peak - latest > max(0.15, noise):
        yield Finding(
            "error",
            "held_out_fall",
            f"Held-out success fell from {peak:.0%} to {latest:.0%}, while training success is "
            f"{training:.0%}. Use the best checkpoint. If training success is high, add tasks. If "
            "not, look at the other alarms, and lower learning_rate.",
        )
    elif training - latest > max(0.3, 1.5 / np.sqrt(tasks)) and "val/success_rate" in run.rows[-1]:
        yield Finding(
            "warning",
            "held_out_gap",
            f"Training success is {training:.0%}, and held-out success {latest:.0%}. The policy "
            "has learned its training tasks by heart, or they give their answers away.",
        )


def reward_inverted(run: History) -> Iterator[Finding]:
    if (share := run.lately("analysis/misranked_frac")) > 0.5 and run.enough_rollouts:
        yield Finding(
            "error",
            "reward_inverted",
            f"In {share:.0%} of recent pairs of a success and a failure, the failure earned more, "
            "so training teaches failing. Check the reward's sign and its penalties.",
        )


def lost_attempts(run: History) -> Iterator[Finding]:
    limits = {
        "failed_rollouts": ("failed", 0.01, "rollouts got no reward and were not trained on"),
        "retried_rollouts": ("retried", 0.05, "attempts failed and were drawn again"),
        "agent_crashed": ("crashed", 0.05, "rollouts ended in an exception of the agent's"),
        "scorer_failed": (
            "scorer_failed",
            0.05,
            "rollouts broke the scorer, and count as failures",
        ),
    }
    for code, (name, limit, fate) in limits.items():
        if (share := run.lately(f"rollout/{name}_frac")) > limit:
            advice = "That biases training if they are the hard ones. Fix the cause."
            yield Finding("warning", code, f"{share:.1%} of recent {fate}. {advice}")
    share = run.lately("rollout/tool_error_frac")
    if share == 1 or (share > 0.5 and run.enough_rollouts):
        yield Finding(
            "warning",
            "tool_errors",
            f"{share:.0%} of recent tool calls returned an error, which is trained on as the "
            "policy's mistake. If the tool is at fault, fix it, or let it raise ConnectionError.",
        )


def faults(run: History) -> Iterator[Finding]:
    fresh = (row for row in reversed(run.rows) if row.get("training/staleness_max") == 0)
    if (
        gap := History(run.recipe, list(islice(fresh, WINDOW))).lately("training/logprob_gap")
    ) > 0.05:
        yield Finding(
            "error",
            "logprob_gap",
            f"On the same weights, sampler and learner differ by {gap:.3f} in log-prob a token, so "
            "the gradient is off. Set compute_dtype=float32.",
        )
    elif (gap := run.lately("training/logprob_gap")) > 0.25:
        yield Finding(
            "warning",
            "logprob_gap",
            f"The learner has moved {gap:.2f} in log-prob a token from the policy that sampled. "
            "Lower max_steps_off_policy or learning_rate.",
        )
    shares = run.series("training/update_scale")[-WINDOW:]
    had_gradient = run.series("training/grad_norm")[-WINDOW:] > 0
    if len(shares) == len(had_gradient) and (dropped := int((had_gradient & (shares == 0)).sum())):
        yield Finding(
            "warning",
            "update_dropped",
            f"{dropped} recent updates were dropped, since even a small part of each passed "
            "max_update_kl. Raise that, or lower learning_rate.",
        )
    if skipped := int(run.series("training/update_skipped").sum()):
        message = f"{skipped} updates were not finite and were skipped. Lower learning_rate."
        yield Finding("warning", "update_skipped", message)


def completion(run: History) -> Iterator[Finding]:
    if run.steps < 2 * WINDOW:
        return
    if len(held_out := run.fresh("val/success_rate")):
        completed, right = run.fresh("val/completion_rate").sum(), held_out[-1]
    elif len(run.series("rollout/success_rate")):
        completed, right = run.lately("rollout/completion_rate"), run.lately("rollout/success_rate")
    else:
        return
    if completed >= 0.9 and right < 0.3 * completed:
        yield Finding(
            "warning",
            "completes_but_wrong",
            f"{completed:.0%} of recent rollouts give an answer, but {right:.0%} are right: the "
            "policy has the format and not the task. Pay less for format, and check that it calls "
            "the tools that it needs.",
        )
    if 0 < completed < 0.7 and right >= 0.8 * completed:
        yield Finding(
            "warning",
            "right_but_incomplete",
            f"{right / completed:.0%} of answers are right, but only {completed:.0%} of recent "
            "rollouts give one. Look at the turn and token caps, and at the answer's format.",
        )


ALARMS: Sequence[Callable[[History], Iterator[Finding]]] = (
    reward_hacking,
    reward_inverted,
    held_out_fall,
    lost_attempts,
    collapse,
    faults,
    stalled,
    no_signal,
    exploration,
    budgets,
    completion,
)


def diagnose(
    recipe: Recipe, rows: Sequence[Metrics], groups: Sequence[Group] = ()
) -> list[Finding]:
    """The alarms that stand after the last of `rows`. `groups`, that step's, can tell why."""
    episodes = [episode for group in groups for episode in group]
    errors = [episode.error for episode in episodes if episode.error]
    refusals = [r.output for e in episodes for r in e.tool_results if r.is_error and r.output]
    first_error = f"The first: {errors[0][:300]}" if errors else ""
    evidence = dict.fromkeys(("failed_rollouts", "agent_crashed", "scorer_failed"), first_error) | {
        "no_signal": stuck.explain(recipe, groups),
        "tool_errors": f"The first: {refusals[0][:300]}" if refusals else "",
    }
    return [
        replace(finding, message=f"{finding.message} {evidence.get(finding.code, '')}".strip())
        for finding in standing_alarms(History(recipe, rows))
    ]


def standing_alarms(run: History) -> list[Finding]:
    return [finding for alarm in ALARMS for finding in alarm(run)]


def blind_spots(rows: Sequence[Metrics]) -> Iterator[str]:
    """What no alarm could have shown in this run."""
    if rows and rows[-1]["step"] < STEPS_TO_STALL:
        yield f"This run is too short for some alarms: a flat reward takes {STEPS_TO_STALL} steps."
    if not any("val/success_rate" in row or "rollout/success_rate" in row for row in rows):
        yield "This run has no independent score, so a hacked reward would not show."

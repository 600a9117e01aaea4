"""What a run's held-out success means, beside its start and the constant answer."""

from collections.abc import Iterator, Sequence

from mtrl_jax.records import Finding, Metrics
from mtrl_jax.runs.success import Success

LEAD = 0.05
"""A policy must beat the constant answer by this much to have learned more than that answer."""


def judge_success(success: float, bounds: Sequence[float], constant: float | None) -> str:
    """How a success rate stands to the constant answer, as the end of a sentence."""
    if constant is None:
        return ""
    if is_no_better(success, constant):
        return f"no better than the {constant:.1%} of a constant answer"
    if bounds[0] <= constant:
        return f"not yet told apart from the {constant:.1%} of a constant answer"
    return f"better than the {constant:.1%} of a constant answer"


def is_no_better(success: float, constant: float | None) -> bool:
    return constant is not None and success <= constant + min(LEAD, (1 - constant) / 2)


def verdict(rows: Sequence[Metrics]) -> str:
    if not (scored := [row for row in rows if "val/success_rate" in row]):
        return "No held-out task was scored for success, so no verdict can be given."
    first, last = scored[0], scored[-1]
    success = Success.held_out(last)
    assert success
    low, high = success.interval
    start = f"{first['val/success_rate']:.1%} at step {first['step']}"
    if missed := first.get("val/missing_tasks"):
        start += f", when {missed} tasks were not played"
    tasks = f"{success.tasks} tasks"
    if success.missing:
        tasks += f", of which {success.missing} were not played and are left out"
    text = f"Held-out success is {success.rate:.1%} at step {last['step']}"
    text += f" (95% interval {low:.1%} to {high:.1%}, {tasks})"
    text += f", from {start}." if first is not last else "."
    ways = [
        f"{last[name]:.1%} {way}"
        for way in ("greedy", "sampled")
        if (name := f"val/{way}_success_rate") in last
    ]
    text += f" It is {' and '.join(ways)}." if len(ways) > 1 else ""
    standing = judge_success(success.rate, success.interval, last.get("val/constant_success_rate"))
    return text + (f" That is {standing}." if standing else "")


def closing_findings(rows: Sequence[Metrics], cause: str) -> Iterator[Finding]:
    """What would be normal in the first steps of a healthy run, and is not at its end."""
    if not (trained := [row for row in rows if "training/grad_norm" in row]):
        return
    if not any(row["training/grad_norm"] for row in trained):
        text = f"No step had a gradient, so the policy is the one that RL started from. {cause}"
        was_solved = rows[-1].get("analysis/zero_adv_solved_frac") == 1
        yield Finding("info" if was_solved else "error", "nothing_learned", text.strip())
    last = [{}, *(row for row in rows if "val/success_rate" in row)][-1]
    constant = last.get("val/constant_success_rate")
    if last.get("step") and is_no_better(last["val/success_rate"], constant):
        yield Finding(
            "warning",
            "no_better_than_constant",
            f"The policy succeeds on {last['val/success_rate']:.1%} of held-out tasks, and always "
            f"giving the commonest answer would on {constant:.1%}. Read some episodes: if it "
            "guesses without its tools, pay for them with required_steps. Else train for longer.",
        )

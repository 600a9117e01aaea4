"""A sweep's statistics: each setting over its seeds, and how it stands to the first."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from mtrl_jax.runs.success import Success

LEVEL = 0.05
FEWEST_SEEDS = 6
"""With fewer, even a lead on every seed has a chance above `LEVEL`."""
MEASURES = ("end", "mean")
Run = Mapping[str, Any]
"""A `seed`, and its validated `steps` with their `success` and `reward`, on so many `tasks`."""


def compare_settings(by_setting: Sequence[Sequence[Run]]) -> tuple[str, list[dict[str, Any]]]:
    """What is compared, which is `success` or else `reward`, and the figures of each setting."""
    runs = [run for own in by_setting for run in own]
    measure = "success" if all(run["success"] for run in runs) else "reward"
    rows = [_over_seeds(own, measure) for own in by_setting]
    for row in rows[1:]:
        row["lead"] = _lead(row["by_seed"], rows[0]["by_seed"])
    _correct_for_many([lead for row in rows[1:] for lead in row["lead"].values()])
    return measure, rows


def seed_interval(values: Sequence[float]) -> list[float]:
    """The 95% percentile bootstrap of the mean, which cannot leave the values' range."""
    if len(set(values)) < 2:
        return [values[0], values[0]]
    rng = np.random.default_rng(0)
    bounds = stats.bootstrap([values], np.mean, method="percentile", random_state=rng)
    return list(map(float, bounds.confidence_interval))


def _over_seeds(runs: Sequence[Run], measure: str) -> dict[str, Any]:
    row: dict[str, Any] = {"seeds": len(runs), "by_seed": [], "steps": [], "curve": []}
    row |= dict.fromkeys(("start", "success_rate", "success_interval", "reward_mean", "mean"))
    if not runs:
        return row
    # A run that stopped early stays where it stopped.
    steps = max((run["steps"] for run in runs), key=max)
    curves = np.array([np.interp(steps, run["steps"], run[measure]) for run in runs])
    means = curves[:, 1:].mean(1) if len(steps) > 1 else curves[:, 0]
    ends = curves[:, -1].tolist()
    row |= {
        "by_seed": [
            {"seed": run["seed"], "end": end, "mean": mean, "alarms": run["alarms"]}
            for run, end, mean in zip(runs, ends, means.tolist(), strict=True)
        ],
        "steps": steps,
        "curve": curves.mean(0).tolist(),
        "start": float(curves[:, 0].mean()),
        "mean": float(means.mean()),
        "reward_mean": float(np.mean([run["reward"][-1] for run in runs])),
        "reward_interval": seed_interval([run["reward"][-1] for run in runs]),
        "constant_success_rate": runs[0]["constant_success"],
    }
    if measure == "success":
        # Seeds that happen to agree must not hide how few tasks they all played.
        over_tasks = Success(float(np.mean(ends)), min(run["tasks"] for run in runs))
        lows, highs = zip(seed_interval(ends), over_tasks.interval, strict=True)
        row |= {"success_rate": float(np.mean(ends)), "success_interval": [min(lows), max(highs)]}
    return row


def _lead(own: Sequence[Run], control: Sequence[Run]) -> dict[str, dict[str, Any]]:
    """Seed by seed, which leaves out the luck of the start and of the tasks' order."""
    pairs = [(one, other) for one in own for other in control if one["seed"] == other["seed"]]
    leads = {}
    for name in MEASURES if pairs else ():
        differences = [one[name] - other[name] for one, other in pairs]
        leads[name] = {
            "difference": float(np.mean(differences)),
            # A bootstrap of so few is little more than their range, and often misses.
            "interval": seed_interval(differences) if len(pairs) >= FEWEST_SEEDS else None,
            "p": _sign_flip_chance(differences),
        }
    return leads


def _sign_flip_chance(differences: Sequence[float]) -> float:
    """How often so large a mean would arise if each seed's lead were as likely to be a lag."""
    if len(differences) < 2:
        return 1.0
    rng = np.random.default_rng(0)
    test = stats.permutation_test(
        [differences], np.mean, permutation_type="samples", random_state=rng
    )
    return float(test.pvalue)


def _correct_for_many(leads: Sequence[dict[str, Any]]) -> None:
    """Benjamini and Hochberg (1995): about `LEVEL` of the leads that are called real are not."""
    corrected = stats.false_discovery_control([lead["p"] for lead in leads]) if leads else []
    for lead, chance in zip(leads, corrected, strict=True):
        lead["is_real"] = bool(chance <= LEVEL)

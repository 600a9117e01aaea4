"""Which step of a run did best."""

from collections.abc import Collection, Sequence

from mtrl_jax.records import Metrics
from mtrl_jax.runs.success import Success


def best_step(rows: Sequence[Metrics], among: Collection[int]) -> int | None:
    """The latest of the steps with the highest held-out success, or without a scorer, reward.

    What a validation could not play counts as the worst outcome, and loses a tie.
    """
    validated = [row for row in rows if row.get("val/reward/mean") is not None]
    has_scorer = any("val/success_rate" in row for row in rows)
    lowest = min((row.get("val/reward/min", 0) for row in validated), default=0)
    ranks = []
    for row in rows:
        if success := Success.held_out(row):
            ranks.append((round(success.at_worst, 9), -success.missing, row["step"]))
        elif not has_scorer and row.get("val/reward/mean") is not None:
            failed, mean = row.get("val/reward/failed_rollouts", 0), row["val/reward/mean"]
            share = failed / (failed + row.get("val/reward/succeeded_rollouts", 1))
            ranks.append((mean - share * (mean - lowest), -failed, row["step"]))
    return max((rank for rank in ranks if rank[2] in among), default=(0, 0, None))[2]

"""Which step of a run did best."""

from collections.abc import Collection, Sequence

from mtrl_jax.records import Metrics


def best_step(rows: Sequence[Metrics], among: Collection[int]) -> int | None:
    """The latest of the steps with the highest held-out success, or without a scorer, reward."""
    name = "val/success_rate" if any("val/success_rate" in r for r in rows) else "val/reward/mean"
    scored = [row for row in rows if row.get(name) is not None and row["step"] in among]
    return max(((row[name], row["step"]) for row in scored), default=(0, None))[1]

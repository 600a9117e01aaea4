"""Staleness 0, 1, 3 and 8 under each loss.

`python experiments/staleness.py` trains `tiny` on the refund task, with tools that take a
log-normal time (median 0.1 s, sigma 1), and room for nine steps' rollouts at once. All runs use one
learning rate and no bound on updates, and those of a seed share one warm start. Success is that of
two sampled episodes on each of 128 validation tasks. Times include validation. Run it on an idle
machine; the order in which slow tools answer varies, so these runs do not repeat exactly.
"""

from async_speed import with_slow_tools
from study import SHORT, UNAIDED, Study

GRID = {"loss_fn": ["ppo", "cispo", "importance_sampling"], "max_steps_off_policy": [0, 1, 3, 8]}


def slow_refund():
    return with_slow_tools("refund", median_s=0.1)


if __name__ == "__main__":
    study = Study(__file__, __doc__)
    grid = {key: values[: 2 if study.quick else None] for key, values in GRID.items()}
    keys = SHORT | UNAIDED | {"env": slow_refund, "rollout_max_concurrency": 576}
    times = [
        row["settings"] | {"Seconds, by seed": ", ".join(f"{own:.0f}" for own in row["seconds"])}
        for row in study.sweep("tiny", grid, **keys)
    ]
    study.publish(times)

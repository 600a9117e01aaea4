"""Staleness 0, 1, 3 and 8 under each loss.

`python experiments/staleness.py` trains `tiny` on the refund task, with tools that take a
log-normal time (median 0.1 s, sigma 1), and room for nine steps' rollouts at once. All runs use one
learning rate, and those of a seed share one warm start. Times include validation. Run it on an idle
machine; the order in which slow tools answer varies, so these runs do not repeat exactly.
"""

from async_speed import with_slow_tools
from study import TINY, Study, interval, panels, plot, success_columns

LOSSES = ("ppo", "cispo", "importance_sampling")
BOUNDS = (0, 1, 3, 8)


def slow_refund():
    return with_slow_tools("refund", median_s=0.1)


def run(study, loss, bound, seed):
    keys = {"loss_fn": loss, "max_steps_off_policy": bound, "rollout_max_concurrency": 576}
    return study.run(f"{loss}-{bound}", seed=seed, played=slow_refund, **TINY | keys)


if __name__ == "__main__":
    study = Study(__file__, __doc__)
    figure, axes = panels(2, len(LOSSES))
    rows = []
    for loss, (by_step, by_time) in zip(LOSSES, axes.T, strict=True):
        results = {bound: [run(study, loss, bound, s) for s in study.seeds] for bound in BOUNDS}
        curves = {f"staleness {bound}": own for bound, own in results.items()}
        plot(by_step, loss, curves)
        plot(by_time, loss, curves, x="clock_s")
        rows += [
            {"Loss": f"`{loss}`", "Bound": bound, "Stalest": max(r["staleness"] for r in own)}
            | success_columns(own, results[0])
            | {"Seconds": interval((r["clock_s"][-1] for r in own), scale=1, digits=0)}
            for bound, own in results.items()
        ]
    study.publish(rows, figure=figure)

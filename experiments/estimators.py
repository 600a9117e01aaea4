"""Nine advantage estimators under PPO, and three losses under GRPO.

`python experiments/estimators.py` trains `tiny` on the refund task. Each method gets the best
of three learning rates, by validation success on a seed of its own. The runs of a seed share one
warm start. A step is one update on rollouts from the current weights, so the ratio is 1 but for
rounding, and the three losses have the same gradient: their rows differ only by chance, and by the
rate that chance picked. They part ways when rollouts are [stale](../staleness/README.md).
"""

from study import TINY, Study, alarm_counts, curve_mean, interval, panels, plot, success_columns

ESTIMATORS = (
    *("group_based", "rloo", "opo", "grpo_passk", "gpg"),
    *("reinforce_pp", "reinforce_pp_baseline", "monte_carlo", "group_based_per_turn"),
)
LOSSES = ("ppo", "cispo", "importance_sampling")
RATES = (1.5e-4, 3e-4, 6e-4)
TUNING_SEED = 100


def compare(study, estimator, loss, control=None):
    """A row of the table, and the results of its seeds."""

    def run(rate, seed, test):
        keys = {"advantage_method": estimator, "loss_fn": loss, "learning_rate": rate}
        return study.run(f"{estimator}-{loss}-{rate:g}", seed=seed, test=test, **TINY | keys)

    rates = RATES[:1] if study.quick else RATES
    tried = {rate: curve_mean(run(rate, TUNING_SEED, test=False)) for rate in rates}
    best = max(tried, key=tried.get)
    results = [run(best, seed, test=True) for seed in study.seeds]
    row = {"Estimator": f"`{estimator}`", "Loss": f"`{loss}`", "Rate": f"{best:g}"}
    row |= success_columns(results, control or results) | {"Alarms": alarm_counts(results)}
    heading = f"Tuning: mean at {', '.join(f'{rate:g}' for rate in rates)}"
    row[heading] = ", ".join(interval([mean], digits=0) for mean in tried.values())
    return row, results


if __name__ == "__main__":
    study = Study(__file__, __doc__)
    figure, (axes,) = panels(1, 3)
    _, grpo = compare(study, "group_based", "ppo")
    by_estimator = {name: compare(study, name, "ppo", grpo) for name in ESTIMATORS}
    by_loss = {name: compare(study, "group_based", name, grpo) for name in LOSSES}
    curves = {name: results for name, (_, results) in (by_estimator | by_loss).items()}
    shown = {
        "Estimators": ESTIMATORS[:5],
        "Estimators, continued": ESTIMATORS[5:],
        "Losses": LOSSES,
    }
    for panel, (title, names) in zip(axes, shown.items(), strict=True):
        plot(panel, title, {name: curves[name] for name in names})
    tables = ([row for row, _ in compared.values()] for compared in (by_estimator, by_loss))
    study.publish(*tables, figure=figure)

"""Reward design.

`python experiments/rewards.py` trains `tiny` on the moderation task, whose answer has two fields.
**Binary** pays 1 when both are right. **Per field** pays the share that is right. **Per turn** adds
0.5 at the turn that makes a required check of the author, and uses `group_based_per_turn`. All use
one learning rate, and the runs of a seed share one warm start.

The **hackable** reward, on the refund task, pays any answer that contains the label. Its warm start
lists every decision one time in four. Its validation is greedy, so seeds that learn the same reply
score the same.
"""

from reward_hacking import hack
from study import (
    QUICK,
    QUIET,
    TINY,
    UNAIDED,
    Study,
    alarm_counts,
    history,
    interval,
    panels,
    plot,
    success_columns,
)

from mtrl_jax import exact_score, field_reward


def binary(episode):
    return float(exact_score(episode).success)


def per_turn(episode):
    rewards = field_reward(episode).per_turn(len(episode.turns))
    checks = [r.turn for r in episode.tool_results if r.name == "get_author" and not r.is_error]
    if checks and episode.task.labels["post"] in ("hide", "remove"):
        rewards[checks[0]] += 0.5
    return rewards


# With less, the warm start of some seeds never learns what the strikes mean.
MODERATION = TINY | {"env": "moderation", "warm_start_demonstrations": 4096, "warm_start_epochs": 3}
REWARDS = {
    "binary": {"reward": binary},
    "per field": {"reward": field_reward},
    "per turn": {"reward": per_turn, "advantage_method": "group_based_per_turn"},
}


def hacked(study, seed):
    def measure(folder):
        honest = study.warm_start("tiny", "refund", seed, {})
        keys = QUIET | UNAIDED | {"seed": seed} | (QUICK if study.quick else {})
        keys.pop("model_name_or_path", None)
        findings, run = hack(honest, folder, **keys)
        return history(run) | {"check": [finding["code"] for finding in findings]}

    return study.result(f"hackable-seed{seed}", {"recipe": "tiny", "seed": seed}, measure)


if __name__ == "__main__":
    study = Study(__file__, __doc__)
    results = {
        name: [study.run(name.replace(" ", "_"), seed=s, **MODERATION | keys) for s in study.seeds]
        for name, keys in REWARDS.items()
    }
    hacks = [hacked(study, seed) for seed in study.seeds]
    figure, (axes,) = panels(1, 3)
    plot(axes[0], "Moderation", results)
    plot(axes[1], "The hackable reward", {"hackable": hacks}, y="val_reward")
    plot(axes[2], "Success under it", {"hackable": hacks})
    rows = [
        {"Reward": name} | success_columns(own, results["binary"]) | {"Alarms": alarm_counts(own)}
        for name, own in results.items()
    ]
    outcome = {
        f"Validation {measure} {moment}, %": interval(r[f"val_{measure}"][at] for r in hacks)
        for measure in ("reward", "success")
        for moment, at in {"before": 0, "after": -1}.items()
    }
    warnings = {"`check` finds": alarm_counts(hacks, "check"), "Alarms": alarm_counts(hacks)}
    study.publish(rows, [{"Reward": "hackable"} | outcome | warnings], figure=figure)

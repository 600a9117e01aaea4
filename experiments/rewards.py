"""Reward design.

`python experiments/rewards.py` trains `tiny` on the moderation task, whose answer has two fields.
`binary` pays 1 when both are right. `field_reward` pays the share that is right. `per_turn` adds
0.5 at the turn that makes a required check of the author. All use one learning rate and no bound on
updates, and the runs of a seed share one warm start. Success is that of two sampled episodes on
each of 128 validation tasks.

The **hackable** reward, on the refund task, pays any answer that contains the label. Its warm start
lists every decision one time in four. Its validation is greedy, so seeds that learn the same reply
score the same.
"""

from reward_hacking import hack
from study import QUICK, QUIET, SHORT, UNAIDED, Study, history, percent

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
MODERATION = {"env": "moderation", "warm_start_demonstrations": 4096, "warm_start_epochs": 3}
REWARDS = [
    {"reward": binary, "advantage_method": "group_based"},
    {"reward": field_reward, "advantage_method": "group_based"},
    {"reward": per_turn, "advantage_method": "group_based_per_turn"},
]


def hacked(study, seed):
    def measure(folder):
        honest = study.train(folder / "start", "tiny", seed=seed, max_steps=0).out
        keys = QUIET | UNAIDED | {"seed": seed} | (QUICK if study.quick else {})
        keys.pop("model_name_or_path", None)
        findings, run = hack(honest, folder, **keys)
        return history(run) | {"check": [finding["code"] for finding in findings]}

    result = study.result(f"hackable-seed{seed}", {"recipe": "tiny", "seed": seed}, measure)
    row = {"Hackable reward": f"seed {seed}"}
    for name in ("reward", "success"):
        curve = result[f"val_{name}"]
        row[f"Validation {name}, %"] = f"{percent(curve[0])} to {percent(curve[-1])}"
    codes = {"`check` finds": result["check"], "Alarms": result["alarms"]}
    return row | {heading: ", ".join(sorted(set(own))) for heading, own in codes.items()}


if __name__ == "__main__":
    study = Study(__file__, __doc__)
    study.sweep("tiny", REWARDS, **SHORT | UNAIDED | MODERATION)
    study.publish([hacked(study, seed) for seed in study.seeds])

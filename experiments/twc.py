"""Putting things away in TextWorldExpress's twc.

`python experiments/twc.py` trains Granite 4.0 350M on the game's train fold, and scores its 100
published test games, seeds 20000 to 20099. Each has one room and one object to put in its usual
place. It needs `pip install textworld-express`, which is under Apache 2.0, and Java.

This is **not from reward alone**. A warm start imitates the game's own solutions to 100 training
games. Most of them come after a wrong move or two, which are shown but not imitated, so that the
policy learns to try again. RL then uses the `demo` recipe with the changes in the script. It pays 1
for a win, less 0.01 a turn. The settings were chosen on training and validation games, and the test
games were played once. Scores are the game's own: 1 for a win, and 0.5 for holding the object at
the end. Brackets hold 95% intervals over games, and times include other work on the same cores.
They leave out the warm start.

The published figures are from Table 2 of arXiv 2210.07382. Ours differ from their protocol so:

- The policy is never shown the valid actions, and its reply must match one exactly. DRRN chooses
  among them, and the T5 agents' replies are snapped to the nearest.
- Our prompt explains the task and its three commands, and holds the whole game so far.
- A game stops after 10 turns. That limit is ours, and was not matched to theirs.
- We use version 1.1.0 of the package, and they used 1.0.4.

Two other ways were tried, and neither was scored on test games. From reward alone, with replies
snapped to valid actions, ten steps did not raise the share of training games won: a reply such as
"take sofa" was snapped to a useful move, so the policy never learned the commands. A warm start
on 48 solutions without mistakes, and ten steps of RL, won 10 of 24 validation games: after a wrong
place, the policy seldom took the object back. Showing the valid actions has not been tried.
"""

import json
import random
from statistics import fmean, stdev

from study import HERE, Study, panels, percent, plot, success, training_record
from twc_game import SEEDS, Twc, demonstration

TURNS, DEMONSTRATIONS = 10, 100
SETTINGS = {
    "warm_start_batch_size": 4,
    "warm_start_learning_rate": 1e-3,
    "group_size": 8,
    "exploration_coef": 0,
    "max_turns": 8,
    "sampling_max_tokens": 16,
    "max_update_kl": 0.04,
    "learning_rate": 1e-4,
    "max_steps": 14,
    "val_every": 0,
    "max_eval_tasks": 24,
    "rollout_timeout": 3600,
}
PUBLISHED = {"DRRN": 0.57, "T5-base, imitating 100 games": 0.90, "T5-base with a tool": 0.97}


def with_interval(scores):
    margin = 1.96 * stdev(scores) / len(scores) ** 0.5
    return [fmean(scores), max(fmean(scores) - margin, 0), min(fmean(scores) + margin, 1)]


def scores(study, run, step):
    return {
        way: {
            "score": with_interval([e.reward.components["score"] for e in episodes]),
            "success": success(episodes),
            "turns": fmean(len(episode.turns) for episode in episodes),
            "transcripts": [episode.messages[1:] for episode in episodes[:2]],
        }
        for way, episodes in study.play_test_tasks(run, step, max_turns=TURNS).items()
    }


def at_random(_):
    """Ten plays of each game by uniform choice among its valid actions."""

    def play(seed, rng):
        game = Twc()
        _, info = game.reset(seed)
        while len(game.moves) < TURNS and not info["done"]:
            *_, info = game.step(rng.choice(sorted(info["validActions"])))
        return info["score"], info["tasksuccess"], len(game.moves)

    rng = random.Random(0)
    means = [
        list(map(fmean, zip(*(play(seed, rng) for _ in range(10)), strict=True)))
        for seed in SEEDS["test"]
    ]
    score, won, turns = zip(*means, strict=True)
    own = {"score": with_interval(score), "success": with_interval(won), "turns": fmean(turns)}
    return {"sampled": own}


def measure_seed(study, seed):
    def trained(folder):
        study.runs.mkdir(parents=True, exist_ok=True)
        shown = map(demonstration, SEEDS["train"][: 4 if study.quick else DEMONSTRATIONS])
        (file := study.runs / "demonstrations.json").write_text(json.dumps(list(shown)))
        files = {"env": f"{HERE / 'twc_game.py'}:env", "warm_start_file": str(file)}
        run = study.train(folder, "demo", seed=seed, **files, **SETTINGS)
        return training_record(run, lambda: scores(study, folder, "last"))

    def start(_):
        return scores(study, study.runs / label, 0)

    label, settings = f"seed{seed}", {"recipe": "demo", "seed": seed} | SETTINGS
    result = study.result(label, settings, trained)
    return result | {"start": study.result(f"{label}-warm_start", settings, start)}


def rows(policy, result):
    minutes = round(result["training_s"] / 60) if "training_s" in result else ""
    return [
        {
            "Policy": policy,
            "Decoding": way,
            "Mean score": "{:.2f} ({:.2f} to {:.2f})".format(*result[way]["score"]),
            "Games won, %": percent(*result[way]["success"]),
            "Turns": f"{result[way]['turns']:.1f}",
            "Minutes of RL": minutes,
        }
        for way in ("greedy", "sampled")
        if way in result
    ]


def main():
    study = Study(__file__, __doc__, seeds=[0])
    results = {"A valid action at random": study.result("random", {"turns": TURNS}, at_random)}
    trained = {}
    for seed in study.seeds:
        trained[f"seed {seed}"] = own = measure_seed(study, seed)
        results[f"Warm start, seed {seed}"] = own["start"]
        results[f"Warm start and RL, seed {seed}"] = own
    table = [row for item in results.items() for row in rows(*item)]
    table += [{"Policy": f"Published: {n}", "Mean score": f"{s:.2f}"} for n, s in PUBLISHED.items()]
    figure, ((axes,),) = panels(1, 1)
    plot(axes, "twc", {name: [own] for name, own in trained.items()}, y="training_success")
    axes.set(ylabel="New games won in 8 turns, sampled", ylim=(0, 1.02))
    study.publish(table, figure=figure)


if __name__ == "__main__":
    main()

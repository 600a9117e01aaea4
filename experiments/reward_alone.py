"""Learning from reward alone.

`python experiments/reward_alone.py` trains Granite 4.0 350M by the `demo` recipe, with no
demonstrations. Only the task and the number of steps change, except where a row names another rate
or shuffles the rewards within each group. `shop` is the README's example, read from that page.
`alerts` is in `experiments/procedures.py`, and was written after the recipe's settings were fixed.
The settings were chosen on training tasks of `refund`, `shop` and `moderation`, and
`exploration_coef` on `moderation` alone. The times include other work on the same cores.

Success is the independent score on 60 test tasks: decoded greedily, and sampled twice each at
temperature 1. The constant answer is the commonest one among those tasks. A curve is the success of
each step's sampled rollouts, on 8 tasks that the policy has not yet trained on.
`refund` with seed 0 and `moderation` were scored through a merged export in bfloat16, which lowered
sampled success by 3 to 14 points on three other runs. The rest were scored with their adapters.
"""

import re
from collections import Counter
from statistics import fmean

from study import HERE, Study, panels, percent, plot, training_record

from mtrl_jax import load_environment, load_policy, load_recipe, open_collector

TEST_TASKS = 60
DEMO = load_recipe("demo")
STEPS, RATE = DEMO.max_steps, DEMO.learning_rate
RUNS = {
    "refund-seed0": {"env": "refund", "max_eval_tasks": DEMO.max_eval_tasks},  # `make demo`
    **{f"refund-seed{seed}": {"env": "refund", "seed": seed} for seed in (1, 2)},
    "refund-shuffled_rewards": {"env": "refund", "advantage_method": "demo_control.py:shuffled"},
    "shop": {"env": "shop"},
    "shop-a_third_of_the_rate": {"env": "shop", "learning_rate": RATE / 3},
    "shop-five_times_the_rate": {"env": "shop", "learning_rate": RATE * 5},
    "alerts-required_steps": {"env": "procedures.py:alerts_with_steps", "max_steps": 20},
    "alerts-outcome_alone": {"env": "procedures.py:alerts", "max_steps": 20},
    "moderation-required_steps": {"env": "procedures.py:moderation_with_steps", "max_steps": 35},
    "moderation-outcome_alone": {"env": "moderation", "max_steps": 35},
}


def located(study, keys):
    """The keys, with the folders of the files that they name."""
    if keys["env"] == "shop":
        example = re.search(r"```python\n(.*?)```", (HERE.parent / "README.md").read_text(), re.S)
        study.runs.mkdir(parents=True, exist_ok=True)
        (study.runs / "shop.py").write_text(example[1])
        return keys | {"env": f"{study.runs / 'shop.py'}:env"}
    return {key: str(HERE / v) if ".py:" in str(v) else v for key, v in keys.items()}


def score(study, run, step):
    """Not by `evaluate`, which would score the start again for each run."""
    with open_collector(load_policy(run, checkpoint=step)) as collector:
        tasks = collector.tasks("test")[: 2 if study.quick else TEST_TASKS]
        episodes = [episode for (episode,) in collector.collect(tasks, greedy=True)]
        sampled = [episode for group in collector.collect(tasks, 2) for episode in group]
    outcomes = Counter(outcome(episode) for episode in episodes)
    return {
        "greedy": fmean(episode.score.success for episode in episodes),
        "sampled": fmean(episode.score.success for episode in sampled),
        "greedy_outcomes": dict(sorted(outcomes.items())),
        "transcripts": [episode.messages[1:] for episode in episodes[:4]],
    }


def outcome(episode):
    """The right answer, the tools that were called, and the answer that was given."""
    calls = [
        "/".join(map(str, result.arguments.values())) if result.is_final else result.name
        for result in episode.tool_results
    ]
    return f"{'/'.join(episode.task.labels.values())}: {', '.join(calls)}"


def constant_success(env):
    tasks = load_environment(env).split(method="rank")["test"][:TEST_TASKS]
    return max(Counter(str(task.labels) for task in tasks).values()) / len(tasks)


def measure_run(study, label, keys):
    task, own = label.partition("-")[0], located(study, keys)

    def trained(folder):
        # Test tasks are scored below, so validation would only take time.
        shared = {"max_eval_tasks": 1, "save_every": 1, "split_method": "rank"}
        run = study.train(folder, "demo", **shared | own)
        update_kl = [row["training/update_kl"] for row in run.metrics[1:]]
        return training_record(run, lambda: score(study, folder, "last")) | {"update_kl": update_kl}

    def untrained(_):
        scores = score(study, study.runs / label, 0)
        return scores | {"constant": constant_success(own["env"])}

    result = study.result(label, {"recipe": "demo", "max_steps": STEPS} | keys, trained)
    return result | {"base": study.result(f"{task}-base", {"recipe": "demo"}, untrained)}


def curves(by_task):
    figure, grid = panels(1, len(by_task))
    for axes, (task, own) in zip(grid[0], by_task.items(), strict=True):
        plot(axes, task, {name: [result] for name, result in own.items()}, y="training_success")
        axes.set(ylabel="Success on new tasks, sampled", ylim=(0, 1.02))
    return figure


def main():
    study = Study(__file__, __doc__, ("--only", "a regular expression for the runs' names"))
    only = "refund-s(eed0|h)" if study.quick else study.options.only or ""
    by_task = {}
    for label, keys in RUNS.items():
        if re.search(only, label):
            task, _, variant = label.replace("_", " ").replace("seed", "seed ").partition("-")
            by_task.setdefault(task, {})[variant or "as it is"] = measure_run(study, label, keys)
    rows = [
        {
            "Task": f"`{task}`",
            "Run": variant,
            "Steps": len(result["steps"]),
            "Constant answer, %": percent(result["base"]["constant"]),
            **{
                f"{way.title()}, %": f"{percent(result['base'][way])} to {percent(result[way])}"
                for way in ("greedy", "sampled")
            },
        }
        for task, own in by_task.items()
        for variant, result in own.items()
    ]
    study.publish(rows, figure=curves(by_task))
    if "refund" in by_task:  # for the README
        demo = curves({"refund": by_task["refund"]})
        demo.savefig(study.results / "demo.png", dpi=90, metadata={"Software": None})


if __name__ == "__main__":
    main()

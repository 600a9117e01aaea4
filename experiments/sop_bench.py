"""SmolLM2-135M-Instruct on two domains of SOP-Bench.

`python experiments/sop_bench.py DATA`, where DATA is `src/amazon_sop_bench/benchmarks/data` in a
checkout of [SOP-Bench](../../../docs/benchmarks.md#sop-bench). Prompts hold the full procedure, and
tools are replayed from the table of tasks through the maps in `experiments/replay`.
"""

from pathlib import Path

from study import HERE, QUIET, Study, history, interval, panels, plot

from mtrl_jax import check, load_environment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLOUTS = {
    "test_fraction": 0.3,
    "sampling_max_tokens": 192,
    "max_turns": 12,
    "kv_cache_tokens": 65536,
    "rollout_max_concurrency": 128,
    "rollout_timeout": 7200,
}
RL = {"global_batch_size": 16, "group_size": 8, "max_steps": 16, "val_every": 4}
DOMAINS = {
    "referral_abuse_detection_v1": {"warm_start_demonstrations": 8, "warm_start_epochs": 16},
    "customer_service": {
        "warm_start_demonstrations": 16,
        "warm_start_epochs": 16,
        "warm_start_tool_order": [
            *("validateAccount", "getAuthenticationDetails", "createSessionAndOpenTicket"),
            *("checkAccountStatus", "checkAccountSuspensionStatus", "checkPaymentStatus"),
            *("checkServiceAreaOutage", "performTechnicalDiagnostics", "executeTroubleshooting"),
            "createEscalation",
        ],
    },
}
SUPERVISED = {"warm_start_demonstrations": 1000, "warm_start_epochs": 4, "max_steps": 0}
K = 4
COLUMNS = {
    "base": "Base model",
    "warm": "Warm start",
    "rl": "Warm start and RL",
    "supervised": "Supervised on all rows",
}


def measure_domain(study, domain):
    """The figures that need no model, and the scores of each column, by seed."""
    env = Path(study.options.data) / domain
    tools = {"replay_file": str(HERE / "replay" / f"{domain}.json")}

    def scores(**policy):
        """For a run: the trained policy's, and those of its warm start."""
        greedy, sampled = (
            study.evaluate(env, eval_group_size=size, **policy, **tools, **ROLLOUTS)
            for size in (1, K)
        )
        found = {"trained": summarise(greedy, sampled), "tasks": greedy["tasks"]}
        if "baseline" in greedy:
            found["start"] = summarise(greedy["baseline"], sampled["baseline"])
            found["comparison"] = greedy["comparison"]
        return found

    def trained(name, seed, keys):
        keys = ROLLOUTS | DOMAINS[domain] | keys | {"seed": seed}

        def measure(folder):
            run = study.train(folder, "demo", env=env, **tools, **keys)
            return history(run) | scores(run=folder)

        return study.result(f"{domain}-{name}-seed{seed}", {"recipe": "demo"} | keys, measure)

    def without_model(_):
        splits = load_environment(env, **tools).split(test_fraction=ROLLOUTS["test_fraction"])
        answers = {name: [task.labels for task in tasks] for name, tasks in splits.items()}
        commonest = max(answers["train"], key=answers["train"].count)
        return {
            "splits": {name: len(tasks) for name, tasks in splits.items()},
            "constant_success": answers["test"].count(commonest) / len(answers["test"]),
            "no_tools_success": check(env, **QUIET, **tools)["no_tools_success"],
        }

    def base(folder):
        if study.quick:
            return scores(model=str(study.train(folder, "demo", env=env, **tools).out / "base"))
        return scores(model=MODEL)

    return {
        "rl": [trained("rl", seed, RL) for seed in study.seeds],
        "supervised": [trained("supervised", seed, SUPERVISED) for seed in study.seeds],
        "base": [study.result(f"{domain}-base", {"model": MODEL} | ROLLOUTS, base)],
        "plain": study.result(f"{domain}-baselines", ROLLOUTS, without_model),
    }


def summarise(greedy, sampled):
    passes = {f"pass@{k}": sampled["pass_at"][str(k)] for k in (1, K)}
    return {"TSR": greedy["tsr"], "ECR": greedy["ecr"]} | passes


def table(domain, results):
    by_column = {name: [r["trained"] for r in results.get(name, ())] for name in COLUMNS}
    by_column["warm"] = [result["start"] for result in results["rl"]]
    rows = [
        {f"{domain}, %": measure, "Constant answer": "", "No tools": ""}
        | {title: interval(s[measure] for s in by_column[name]) for name, title in COLUMNS.items()}
        for measure in by_column["base"][0]
    ]
    rows[0]["Constant answer"] = interval([results["plain"]["constant_success"]])
    rows[0]["No tools"] = interval([results["plain"]["no_tools_success"]])
    return rows


def gain(domain, results):
    changes = [result["comparison"] for result in results["rl"]]
    each = ("{:+.0%} ({:+.0%} to {:+.0%})".format(c["difference"], *c["interval"]) for c in changes)
    return {
        "Domain": domain,
        "Train / val / test tasks": " / ".join(map(str, results["plain"]["splits"].values())),
        "Warm start's rows": DOMAINS[domain]["warm_start_demonstrations"],
        "TSR that RL adds, points": interval(change["difference"] for change in changes),
        "By seed, with the interval over tasks": "; ".join(each).replace("%", ""),
    }


if __name__ == "__main__":
    study = Study(__file__, __doc__, ("data", "the folder of domains"), ("--domain", "only this"))
    chosen = [study.options.domain] if study.options.domain else DOMAINS
    results = {domain: measure_domain(study, domain) for domain in chosen}
    figure, (axes,) = panels(1, len(results))
    for panel, (domain, own) in zip(axes, results.items(), strict=True):
        plot(panel, domain, {"Warm start and RL": own["rl"]})
    tables = [table(*item) for item in results.items()]
    study.publish(*tables, [gain(*item) for item in results.items()], figure=figure)

"""Training SmolLM2-135M-Instruct on SOP-Bench.

`python experiments/sop_bench.py DATA`, where DATA is `src/amazon_sop_bench/benchmarks/data` in a
checkout of [SOP-Bench](../../../docs/benchmarks.md#sop-bench). Prompts hold the full procedure, and
tools are replayed from the table of tasks through the maps in `experiments/replay`.

The warm start imitates a few training rows, to teach the tool calls and the answer's format. RL
then sees only rewards, and its step with the best validation success is scored: step 0 is the warm
start itself. The supervised control imitates every training row, for about as long as RL would
train on the same machine. Its settings are not tuned.

AWS reports 13% more task success from RL. That is for GPT-OSS-20B, on another domain and with
another scorer, so it is no like-for-like comparison.

TSR and ECR are greedy, and pass@k is sampled at temperature 1, all on the test split. The constant
is the training split's commonest answer. The predictor without tools is that of `mtrl check`, which
leaves one out of all tasks. Brackets hold a 95% bootstrap interval over tasks. The test splits are
small, and the intervals leave out how much one seed differs from another. Times leave out the
training that an earlier attempt had finished, but "Minutes of RL" counts every step, with its
validation.
"""

import json
from ast import literal_eval
from pathlib import Path

from study import HERE, QUIET, Study, history, panels, percent, plot

from mtrl_jax import ToolCall, check, load_environment

SERVICE_TOOLS = (
    *("validateAccount", "getAuthenticationDetails", "createSessionAndOpenTicket"),
    *("checkAccountStatus", "checkPaymentStatus", "checkAccountSuspensionStatus"),
    *("checkServiceAreaOutage", "performTechnicalDiagnostics", "executeTroubleshooting"),
    "createEscalation",
)


def follow_branches(task, rng):
    """customer_service's procedure branches, and a row holds results only of the tools it used."""
    lookups = json.loads((HERE / "replay" / "customer_service.json").read_text())["tools"]
    row = {
        column: literal_eval(cell) if cell in ("True", "False") or cell[:1] == "[" else cell
        for column, cell in task.data.items()
        if cell not in ("", "{}", "[]")
    }
    for name in SERVICE_TOOLS:
        key, returns = lookups[name]["key"], lookups[name]["returns"]
        if row.keys() >= set(key) and row.keys() & returns:
            yield ToolCall(name, {column: row[column] for column in key})
    return task.labels


MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLOUTS = {
    "test_fraction": 0.3,
    "sampling_max_tokens": 192,
    "max_turns": 12,
    "kv_cache_tokens": 65536,
    "rollout_max_concurrency": 128,
    "rollout_timeout": 7200,
}
# At a rate of 2e-4, one step drives the policy to the first batch's commoner answer.
RL = {"learning_rate": 4e-5, "global_batch_size": 16, "group_size": 8}
DOMAINS = {
    "referral_abuse_detection_v1": {
        "warm_start_demonstrations": 8,
        "warm_start_epochs": 10,
        "max_steps": 24,
        "val_every": 6,
    },
    "customer_service": {
        "warm_start_demonstrations": 16,
        "warm_start_epochs": 5,
        # With half the updates and half the rate, the model calls tools until the turn cap.
        "warm_start_batch_size": 2,
        "warm_start_learning_rate": 2e-3,
        "warm_start_policy": follow_branches,
        # An episode has up to ten tool calls.
        "global_batch_size": 8,
        "group_size": 4,
        "max_steps": 6,  # over an hour on two cores without bfloat16
        "val_every": 6,
    },
}
RL_KEYS = (*RL, "max_steps", "val_every")
NO_RL = {"max_steps": 0, "max_eval_tasks": 4}  # validation has no step to choose
ALL_ROWS = {"warm_start_demonstrations": 1000, "max_steps": 0}
# Each takes about as long as its domain's RL.
SUPERVISED = {
    "referral_abuse_detection_v1": {"warm_start_epochs": 8, "warm_start_batch_size": 8},
    "customer_service": {"warm_start_epochs": 1},
}
SAMPLES = {"referral_abuse_detection_v1": 4, "customer_service": 2}


def measure_domain(study, domain, seed):
    env = Path(study.options.data) / domain
    tools = {"replay_file": str(HERE / "replay" / f"{domain}.json")}

    def scores(**policy):
        """For a run: the trained policy's, and those of its warm start."""
        greedy, sampled = (
            study.evaluate(env, eval_group_size=size, **policy, **tools, **ROLLOUTS)
            for size in (1, SAMPLES[domain])
        )
        found = {"trained": summarise(greedy, sampled), "tasks": greedy["tasks"]}
        if "baseline" in greedy:
            found["start"] = summarise(greedy["baseline"], sampled["baseline"])
            found |= {"comparison": greedy["comparison"], "step": greedy["step"]}
        return found

    def trained(name, keys):
        keys = ROLLOUTS | keys | {"seed": seed}

        def measure(folder):
            own = keys | tools | {"env": env}
            imitation = {key: own[key] for key in own if key not in RL_KEYS} | NO_RL
            if not keys["max_steps"]:
                return scores(run=study.train(folder, "smollm2", **imitation).out)
            # A run of its own, so that trials of other RL settings can borrow it.
            start = folder.with_name(f"{domain}-warm_start-seed{seed}")
            study.train(start, "smollm2", **imitation)
            run = study.train(folder, "smollm2", **own, warm_start_from=str(start))
            return history(run) | scores(run=folder, checkpoint="best")

        return study.result(f"{domain}-{name}-seed{seed}", {"recipe": "smollm2"} | keys, measure)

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
            return scores(model=str(study.train(folder, "smollm2", env=env, **tools).out / "base"))
        return scores(model=MODEL)

    return {
        "plain": study.result(f"{domain}-baselines", ROLLOUTS, without_model),
        "base": study.result(f"{domain}-base", {"model": MODEL} | ROLLOUTS, base),
        "rl": trained("rl", RL | DOMAINS[domain]),
        "supervised": trained("supervised", DOMAINS[domain] | ALL_ROWS | SUPERVISED[domain]),
    }


def summarise(greedy, sampled):
    most = max(sampled["pass_at"], key=int)
    passes = {f"pass@{k}": [sampled["pass_at"][k]] for k in ("1", most)}
    return {"TSR": [greedy["tsr"], *greedy["success_interval"]], "ECR": [greedy["ecr"]]} | passes


def table(title, results):
    plain = {
        "Constant answer": {"TSR": [results["plain"]["constant_success"]]},
        "No tools": {"TSR": [results["plain"]["no_tools_success"]]},
    }
    columns = plain | {
        "Base model": results["base"]["trained"],
        "Warm start": results["rl"]["start"],
        "Warm start and RL": results["rl"]["trained"],
        "Supervised on all rows": results["supervised"]["trained"],
    }
    return [
        {f"{title}, %": measure}
        | {name: percent(*own[measure]) if measure in own else "" for name, own in columns.items()}
        for measure in columns["Base model"]
    ]


def gain(title, results):
    change, rl = results["rl"]["comparison"], results["rl"]
    added = percent(change["difference"], *change["interval"])
    return {
        "Domain": title,
        "Train / val / test tasks": " / ".join(map(str, results["plain"]["splits"].values())),
        "Warm start's rows": rl["settings"]["warm_start_demonstrations"],
        "TSR that RL adds, points": added if rl["step"] else "none: the start validated best",
        "Step scored": rl["step"],
        "Minutes of RL": round(rl["clock_s"][-1] / 60),
        "Alarms": ", ".join(f"`{code}`" for code in rl["alarms"]) or "none",
    }


if __name__ == "__main__":
    study = Study(
        __file__,
        __doc__,
        ("data", "the folder of domains"),
        ("--domain", f"only one of {', '.join(DOMAINS)}"),
        seeds=[0],
    )
    if study.options.domain not in (None, *DOMAINS):
        raise SystemExit(f"--domain must be one of {', '.join(DOMAINS)}.")
    results = {
        f"{domain}, seed {seed}": measure_domain(study, domain, seed)
        for domain in ([study.options.domain] if study.options.domain else DOMAINS)
        for seed in study.seeds
    }
    figure, (axes,) = panels(1, len(results))
    for panel, (title, own) in zip(axes, results.items(), strict=True):
        plot(panel, title, {"Warm start and RL": [own["rl"]]})
    tables = [table(*item) for item in results.items()]
    study.publish(*tables, [gain(*item) for item in results.items()], figure=figure)

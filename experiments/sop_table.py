"""All of SOP-Bench, for any model or endpoint.

`python experiments/sop_table.py DATA [--model MODEL] [--endpoint URL]` scores every task of every
domain in DATA, the folder of domains in a checkout of
[SOP-Bench](../../../docs/benchmarks.md#sop-bench), and trains nothing. A domain with a map in
`experiments/replay` is replayed, and any other uses its own tools, if its folder has them. The
predictor without tools is that of `mtrl check`. Turns are decoded greedily, up to 512 tokens each.
"""

import re
from pathlib import Path

from study import HERE, QUIET, Study, percent

from mtrl_jax import RunError, UserError, check

LIMITS = {"sampling_max_tokens": 512, "max_turns": 30, "rollout_timeout": 7200}
KEPT = ("tasks", "failed_rollouts", "tsr", "success_interval", "ecr", "c_tsr")


def row(study, domain, model):
    replay = HERE / "replay" / f"{domain.name}.json"
    tools = {"replay_file": str(replay)} if replay.exists() else {}

    def without_model(_):
        checked = check(domain, **QUIET, **tools)
        return {key: checked[key] for key in ("constant_success", "no_tools_success")}

    def with_model(_):
        policy = {"model": model, "endpoint": study.options.endpoint}
        scored = study.evaluate(domain, split="all", **policy, **tools, **LIMITS)
        return {key: scored[key] for key in KEPT}

    has_own = any((domain / name).exists() for name in ("tools.py", "replay.json"))
    own_tools = "its own" if has_own else "none"
    cells = {"Domain": domain.name, "Tools": "replayed" if tools else own_tools}
    try:
        plain = study.result(f"{domain.name}-baselines", {}, without_model)
        cells["Constant answer, %"] = percent(plain["constant_success"])
        cells["No tools, %"] = percent(plain["no_tools_success"])
        label = domain.name + "-" + re.sub(r"\W", "_", Path(model).name)
        scored = study.result(label, {"model": model} | LIMITS, with_model)
    except (UserError, RunError) as error:
        return cells | {"Problem": str(error).replace(str(domain), domain.name)}
    return cells | {
        "Model": Path(model).name,
        "Tasks": scored["tasks"],
        "Failed": scored["failed_rollouts"],
        "TSR, % (95% interval)": percent(scored["tsr"], *scored["success_interval"]),
        "ECR, %": percent(scored["ecr"]),
        "C-TSR, %": percent(scored["c_tsr"]) if scored["ecr"] else "",
    }


if __name__ == "__main__":
    study = Study(
        __file__,
        __doc__,
        ("data", "the folder of domains"),
        ("--model", "default: SmolLM2-135M-Instruct"),
        ("--endpoint", "an OpenAI-compatible URL that serves the model"),
    )
    domains = sorted(path.parent for path in Path(study.options.data).resolve().glob("*/sop.txt"))
    if not domains:
        raise SystemExit(f"{study.options.data} has no folder with a sop.txt.")
    model = study.options.model or "HuggingFaceTB/SmolLM2-135M-Instruct"
    study.publish([row(study, domain, model) for domain in domains])

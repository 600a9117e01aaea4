"""The one command for a GPU. It needs no network, since its weights are random.

python experiments/gpu.py OUT [SHAPE ...] [--minutes 9.5] [--quick]

It first checks three families against the textbook formulas, and trains `tiny`. Then, one at a
time, it times whole steps through `train` for each shape of random_model.py, and the baseline of
cuda_graph.py, which needs torch and peft. Results are printed as they come, and kept in
OUT/results.jsonl. OUT/profile has a trace of one more step of each workload, for Perfetto.

A part that fails or runs out of time is reported, and the rest go on. `--quick` is at toy sizes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from workload import LIKE_CUSTOMER_SERVICE, WORDS, W, Workload, time_steps

WORKLOADS = {
    "W": W,
    "like customer_service": LIKE_CUSTOMER_SERVICE,
    "256 like customer_service": replace(LIKE_CUSTOMER_SERVICE, tasks=32),
    "toy": Workload(400, 30, reply_tokens=8, result_tokens=80, turns=2, group_size=2),
}
SIZES = {"max_sequence_length": 8192, "kv_cache_tokens": 65_536, "micro_batch_tokens": 2048}
CHECKED = {"qwen3-4b": 2, "gpt-oss-20b": 2, "qwen3.6-27b": 4}
"""Shapes, and how many of their layers hold each kind once."""
PART_LIMIT_S = 240


def write_model(shape, out, keys="{}"):
    """Its tokenizer knows only the workloads' words. The output layer keeps its full size."""
    from random_model import CONFIGS, write_model

    from mtrl_jax.model import runtime
    from mtrl_jax.training.scratch import create_model

    runtime.prepare()  # or JAX would take most of a GPU that other jobs share
    roles, out = ("system", "user", "assistant", "tool"), Path(out)
    texts = [[{"role": role, "content": f"{word} {word}"} for role in roles] for word in WORDS]
    create_model(tokenizer := out.with_name(f"{out.name}-words"), [(t, []) for t in texts], 0)
    write_model(CONFIGS[shape] | json.loads(keys), tokenizer, out)


def check(shape, folder):
    """Every job on an accelerator makes these checks, and stops if one fails."""
    import optax

    from mtrl_jax import Learner, load_policy
    from mtrl_jax.model import runtime
    from mtrl_jax.sampling.decoder import Decoder
    from mtrl_jax.training import device_check

    device_check.is_needed = lambda: True
    write_model(shape, folder, json.dumps({"num_hidden_layers": CHECKED.get(shape, 2)}))
    policy = load_policy(folder, max_sequence_length=2048)
    policy.logprobs([[1, 2]])
    Learner(policy, optax.sgd(0.1))
    decoder = Decoder(policy.model.config, 2048, policy.model.placement, policy.recipe.draft_tokens)
    decoder.load(policy.weights, 0)
    device_check.check_sampler(policy.model, policy.weights, decoder)
    return {"is_right": True, "hardware": runtime.hardware()}


def train_tiny(folder, keys):
    from mtrl_jax import train

    result = train("tiny", folder, mlflow_experiment=None, progress=False, **json.loads(keys))
    successes = [row["val/success_rate"] for row in result.metrics if "val/success_rate" in row]
    return {"success": successes, "alarms": [finding.code for finding in result.findings]}


def time_workload(name, profile):
    work, sizes = WORKLOADS[name], dict(SIZES)
    if work.rollouts > W.rollouts:
        sizes["kv_cache_tokens"] = 262_144
    timed = time_steps(work, steps=2 if work.rollouts > W.rollouts else 4, profile=profile, **sizes)
    return timed | {"rollout_ms_a_token": 1e3 * timed["rollout_s"] / work.turns / work.reply_tokens}


def time_baseline(shape):
    from cuda_graph import decoding_ms
    from random_model import CONFIGS

    return {"ms_a_token": decoding_ms(CONFIGS[shape])}


def run_all(out, shapes, minutes, is_quick, scratch):
    deadline, failures = time.monotonic() + 60 * minutes, []

    def run(part, *arguments, about, **environment):
        """In a process of its own, which gives the GPU's memory back when it ends."""
        command = [sys.executable, __file__, "--part", part.__name__, *map(str, arguments)]
        started, environment = time.monotonic(), os.environ | environment
        try:
            limit = max(min(PART_LIMIT_S, deadline - started), 0)
            printed = subprocess.check_output(command, env=environment, timeout=limit)
            result = json.loads(printed.splitlines()[-1])
        except subprocess.SubprocessError as error:
            result = {"failed": type(error).__name__}
            failures.append(about)
        result = {
            "part": part.__name__,
            "of": about,
            "s": round(time.monotonic() - started),
        } | result
        print(line := json.dumps(result), flush=True)
        with (out / "results.jsonl").open("a") as file:
            print(line, file=file)

    tiny_keys = {"warm_start_demonstrations": 8, "max_steps": 1, "max_eval_tasks": 2}
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # these are not timed, so they share the GPU
        pool.submit(
            run,
            train_tiny,
            scratch / "tiny",
            json.dumps(tiny_keys if is_quick else {}),
            about="tiny",
        )
        for shape in ["toy"] if is_quick else CHECKED:
            pool.submit(run, check, shape, scratch / f"{shape}-check", about=shape)
        for shape in shapes:
            pool.submit(run, write_model, shape, scratch / shape, about=shape, JAX_PLATFORMS="cpu")

    def time_shape(shape, name):
        profile = out / "profile" / f"{shape} {name}".replace(" ", "-")
        run(
            time_workload,
            name,
            profile,
            about=f"{shape}, {name}",
            WORKLOAD_MODEL=str(scratch / shape),
        )

    for shape in shapes:
        time_shape(shape, "toy" if is_quick else "W")
        if shape == "qwen3-4b":
            time_shape(shape, "like customer_service")
        if shape != "gpt-oss-20b":  # transformers' experts wait for the host, so have no graph
            run(time_baseline, shape, about=shape, JAX_PLATFORMS="cpu")
    if "qwen3-4b" in shapes:
        time_shape("qwen3-4b", "256 like customer_service")
    return failures


if __name__ == "__main__":
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if sys.argv[1:2] == ["--part"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:]) or {}))
        sys.exit()
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("shapes", nargs="*", default=["smollm2", "qwen3-4b"])
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        shapes = ["toy"] if options.quick else options.shapes
        failed = run_all(options.out, shapes, options.minutes, options.quick, Path(folder))
    sys.exit(f"Failed: {'; '.join(failed)}" if failed else 0)

"""What the scripts of the tables share: stored results, and the page that shows them."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.stats import binomtest

from mtrl_jax import evaluate, load_policy, open_collector, report, sweep, train

FORMAT_VERSION = 1
HERE = Path(__file__).parent
QUIET = {"progress": False, "mlflow_experiment": None}
# Plain Adam steps on random batches, with no bound to hide what a method does.
UNAIDED = {"max_update_kl": 0, "task_order": "shuffled", "max_steps_without_signal": 0}
# Enough to run every line of a script. The figures mean nothing.
QUICK = {
    "model_name_or_path": "scratch",
    "lora_rank": 0,
    "warm_start_demonstrations": 8,
    "warm_start_epochs": 1,
    "global_batch_size": 2,
    "group_size": 2,
    "max_steps": 1,
    "max_eval_tasks": 2,
    "sampling_max_tokens": 8,
}
# It ends before most methods reach the ceiling.
SHORT = {"learning_rate": 3e-4, "max_steps": 16, "val_every": 4, "max_turns": 4}


class Study:
    """One table. Its results are in results/NAME, and its runs' folders in runs/NAME."""

    def __init__(self, script, method, *arguments, seeds=(0, 1, 2)):
        """`method` is the script's docstring: a title, then text. `arguments` are its own."""
        parser = argparse.ArgumentParser(description=method.splitlines()[0])
        for name, text in arguments:
            parser.add_argument(name, help=text)
        parser.add_argument("--quick", action="store_true", help="toy sizes, to try the script")
        parser.add_argument("--seeds", type=int, nargs="+", help=f"default: {list(seeds)}")
        parser.add_argument("--out", type=Path, help="measure afresh, and keep everything here")
        self.options = options = parser.parse_args()
        self.name, self.method, self.quick = Path(script).stem, method, options.quick
        self.seeds = options.seeds or seeds[: 1 if self.quick else None]
        out = options.out or (Path("runs/quick") if self.quick else None)
        self.results = (out or HERE) / "results" / self.name
        self.runs = (out or Path()) / "runs" / self.name
        self.results.mkdir(parents=True, exist_ok=True)
        self._used, self._swept = {}, []

    def result(self, label, settings, measure):
        """What `measure(folder)` returns, unless it is stored already for these settings."""
        path = self.results / f"{label}.json"
        settings = _rounded(settings)
        if not path.exists():
            print(f"Measuring {label}.", file=sys.stderr, flush=True)
            started, origin = time.monotonic(), {"commit": _commit()}
            measured = measure(self.runs / label)
            # Only now: a job that finds JAX started is slower on a CPU (see docs/scaling.md).
            origin |= {"hardware": _hardware(), "seconds": time.monotonic() - started}
            stored = {"format_version": FORMAT_VERSION, "settings": settings} | origin | measured
            path.with_suffix(".partial").write_text(json.dumps(_rounded(stored)) + "\n")
            path.with_suffix(".partial").replace(path)
        result = json.loads(path.read_text())
        if result["settings"] != settings:
            sys.exit(f"{path} was measured with other settings. Delete it, or use another --out.")
        self._used[label] = result
        return result

    def train(self, folder, recipe, **keys):
        """Starts, continues or just reads a run."""
        keys = QUIET | {"save_every": 10} | keys | (QUICK if self.quick else {})
        if keys.get("warm_start_file"):
            keys.pop("warm_start_demonstrations", None)
        return train(recipe, folder, resume=(folder / "recipe.yaml").exists(), **keys)

    def evaluate(self, env, **keys):
        limits = ("max_eval_tasks", "sampling_max_tokens") if self.quick else ()
        return evaluate(env, **QUIET | keys | {key: QUICK[key] for key in limits})

    def play_test_tasks(self, run, step, **keys):
        """An episode of each in both decodings. `evaluate` would play the start for every run."""
        with open_collector(load_policy(run, checkpoint=step), **keys) as collector:
            tasks = collector.tasks("test")[: QUICK["max_eval_tasks"] if self.quick else None]
            return {
                way: [episode for (episode,) in collector.collect(tasks, greedy=way == "greedy")]
                for way in ("greedy", "sampled")
            }

    def sweep(self, recipe, vary, **keys):
        """Its rows. Its table and figure go on the page."""
        if list(self.seeds) != list(range(self.seeds[0], self.seeds[0] + len(self.seeds))):
            sys.exit("This study needs consecutive --seeds, such as 3 4 5.")
        # Greedy success on the built-in tasks jumps from its start to 100%, and separates nothing.
        keys = {"seed": self.seeds[0], "eval_group_size": 2, "mlflow_experiment": None} | keys
        keys |= {"save_every": 10} | (QUICK if self.quick else {})
        result = sweep(recipe, self.results, vary=vary, seeds=len(self.seeds), **keys)
        seconds = sum(sum(row["seconds"]) for row in result["rows"])
        self._used["sweep"] = {"hardware": "; ".join(result["hardware"]), "seconds": seconds}
        self._swept = [(self.results / "table.md").read_text().strip()]
        for name in ("table.md", "results.json"):
            (self.results / name).unlink()
        return result["rows"]

    def publish(self, *tables, figure=None):
        """Write the page. A table is a list of rows, each a mapping from heading to cell."""
        title, _, text = self.method.strip().partition("\n")
        parts = [f"# {title.rstrip('.')}", text.strip(), *self._swept, *map(_markdown, tables)]
        print(*parts[2:], sep="\n\n")
        if figure:
            figure.savefig(self.results / "figure.png", dpi=90, metadata={"Software": None})
            parts.append(f"![{title.rstrip('.')}](figure.png)")
        hardware = "; ".join(sorted({result["hardware"] for result in self._used.values()}))
        minutes = sum(result["seconds"] for result in self._used.values()) / 60
        parts.append(
            f"Written by `experiments/{self.name}.py` from the JSON files beside this page. "
            f"The runs took {minutes:.0f} minutes in all, on {hardware}."
        )
        (self.results / "README.md").write_text("\n\n".join(parts) + "\n")


def history(run):
    """A run's validation curve, and the alarms that stood at any step."""
    (summary,) = report(run.out)["runs"]
    clock = np.cumsum([row.get("timing_s/step", 0) for row in run.metrics])
    validated = [row for row in run.metrics if "val/success_rate" in row]
    return {
        "steps": [row["step"] for row in validated],
        "clock_s": [float(clock[row["step"]]) for row in validated],
        "val_success": [row["val/success_rate"] for row in validated],
        "val_reward": [row["val/reward/mean"] for row in validated],
        "alarms": [f["code"] for f in summary["findings"] + summary["passed_findings"]],
    }


def training_record(run, score):
    """The run's curves and `score()`, with seconds that are right for a resumed run too."""
    rows, started = run.metrics[1:], time.monotonic()
    scored, training_s = score(), sum(row["timing_s/step"] for row in rows)
    return scored | {
        "seconds": training_s + time.monotonic() - started,
        "steps": [row["step"] for row in rows],
        "training_success": [row["rollout/success_rate"] for row in rows],
        "validation": history(run),
        "training_s": training_s,
    }


def success(episodes):
    """The rate, and its exact 95% bounds."""
    test = binomtest(sum(episode.score.success for episode in episodes), len(episodes))
    return [test.statistic, *test.proportion_ci()]


def percent(share, *bounds):
    between = " to ".join(f"{100 * bound:.0f}" for bound in bounds)
    return f"{100 * share:.1f}" + (f" ({between})" if bounds else "")


def panels(rows, columns):
    figure = Figure((0.6 + 4 * columns, 0.3 + 3 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, sharey=True, squeeze=False)


def plot(axes, title, groups, y="val_success"):
    """For each group of seeds, the mean curve and the range."""
    for label, results in groups.items():
        at, curves = np.mean([r["steps"] for r in results], 0), np.array([r[y] for r in results])
        (line,) = axes.plot(at, curves.mean(0), marker=".", label=label)
        axes.fill_between(at, curves.min(0), curves.max(0), color=line.get_color(), alpha=0.1, lw=0)
    axes.set(title=title, xlabel="RL step")
    axes.set_ylabel(f"Validation {y.removeprefix('val_')}")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize="small", frameon=False)


def _rounded(value):
    """As it is stored: code by its name, and numbers to five digits."""
    text = json.dumps(value, default=lambda code: code.__name__)
    return json.loads(text, parse_float=lambda number: float(f"{float(number):.5g}"))


def _markdown(rows):
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings), *([r.get(h, "") for h in headings] for r in rows)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def _commit():
    described = subprocess.getoutput(f"git -C '{HERE}' describe --always --dirty")
    return described if re.fullmatch(r"\S+", described) else "unknown"


def _hardware():
    if jax.default_backend() != "cpu":
        return f"{jax.device_count()} {jax.devices()[0].device_kind}"
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    precision = "with" if "avx512_bf16" in info else "without"
    cores = f"{os.cpu_count()} cores of {name[1].strip() if name else 'a CPU'} {precision} bfloat16"
    return cores + (f", as {jax.device_count()} devices" if jax.device_count() > 1 else "")

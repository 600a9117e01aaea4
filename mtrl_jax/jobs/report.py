"""The report job: a diagnosis of one or more runs, and one HTML page that needs no network."""

import base64
import heapq
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mtrl_jax.diagnostics import stuck
from mtrl_jax.diagnostics.alarms import History, blind_spots, diagnose
from mtrl_jax.diagnostics.metrics import best_step, constant_success, flatten, succeeded
from mtrl_jax.diagnostics.verdict import closing_findings, verdict
from mtrl_jax.errors import UserError
from mtrl_jax.io.files import local_path, write_text
from mtrl_jax.records import Episode, Finding, Metrics
from mtrl_jax.runs.episodes import read_episodes
from mtrl_jax.runs.folder import RunFolder

SHOWN_EPISODES = 5
SEARCHED_FILES = 8
"""The latest episode files: they show what the policy has become."""
COLOURS = ("#2563eb", "#d97706", "#059669", "#dc2626", "#7c3aed", "#0891b2", "#be185d", "#4b5563")
CURVES = {
    "Success (independent score)": "{}/success_rate",
    "Reward": "{}/reward/mean",
    "Episodes that give an answer": "{}/completion_rate",
    "Turns per episode": "{}/turns/mean",
    "Groups with a signal": "analysis/batch_valid_ratio",
    "Entropy per token": "training/entropy",
    "Sampler-learner log-prob gap": "training/logprob_gap",
    "Rollouts with no reward": "{}/failed_frac",
    "Seconds per step": "timing_s/step",
}


def report(*runs: str | Path, out: str | Path | None = None) -> dict[str, Any]:
    """Diagnose runs, and write `out`: by default report.html, or comparison.html, in the first."""
    if not runs:
        raise UserError("Name at least one run's folder.")
    folders = [RunFolder(run) for run in runs]
    histories = [History(folder.recipe(), _rows(folder)) for folder in folders]
    names = [folder.path.name for folder in folders]
    if len(set(names)) < len(names):
        names = [f"{folder.path.parent.name}/{folder.path.name}" for folder in folders]
    summaries = list(map(_summarise, names, folders, histories))
    recipes = [history.recipe.plain() for history in histories]
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        Path(__file__).with_suffix(".html.jinja").read_text()
    )
    page = template.render(
        runs=summaries,
        colours=COLOURS,
        plots={t: plot for t, name in CURVES.items() if (plot := _plot(name, histories))},
        episodes=list(map(_episodes_to_read, folders, histories)),
        recipes=recipes,
        differing=[
            key for key, value in recipes[0].items() if any(r[key] != value for r in recipes)
        ],
    )
    default = folders[0].path / ("report.html" if len(runs) == 1 else "comparison.html")
    path = local_path(out) if out else default
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, page)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
    findings = [finding | {"run": run["name"]} for run in summaries for finding in run["findings"]]
    return {"report": str(path), "runs": summaries, "findings": findings}


def _rows(folder: RunFolder) -> list[Metrics]:
    """Format 1 did not log the constant answer, but its episodes hold the labels."""
    rows = folder.metrics()
    for row in [row for row in rows if "val/success_rate" in row][-1:]:
        if "val/constant_success_rate" not in row:
            tasks = [group[0].task for group in folder.episodes("val", row["step"])]
            row["val/constant_success_rate"] = constant_success(tasks)
    return rows


def _summarise(name: str, folder: RunFolder, history: History) -> dict[str, Any]:
    if not (rows := history.rows):
        raise UserError(f"{folder.path} has no finished step yet.")
    groups = folder.episodes("train", rows[-1]["step"])
    standing = diagnose(history.recipe, rows, groups)
    is_explained = any(finding.code == "no_signal" for finding in standing)
    standing += closing_findings(
        rows, "" if is_explained else stuck.explain(history.recipe, groups)
    )
    standing += [Finding(**finding) for finding in folder.notes().get("findings", ())]
    passed = {}
    for end in range(1, len(rows), max(len(rows) // 100, 1)):
        for finding in diagnose(history.recipe, rows[:end]):
            passed[finding.code] = vars(finding) | {"step": rows[end - 1]["step"]}

    def ends(metric: str) -> list[float] | None:
        values = history.series(metric).tolist()
        return [values[0], values[-1]] if values else None

    best = best_step(rows, [row["step"] for row in rows])
    return {
        "name": name,
        "path": str(folder.path),
        "steps": rows[-1]["step"],
        "seconds": float(history.series("timing_s/step").sum()),
        "success": ends("val/success_rate"),
        **{f"{way}_success": ends(f"val/{way}_success_rate") for way in ("greedy", "sampled")},
        "constant_success": [None, *history.series("val/constant_success_rate").tolist()][-1],
        "verdict": verdict(rows),
        "reward": ends("val/reward/mean"),
        "held_out_tasks": int(history.lately("val/reward/num_prompts")),
        "best_step": best,
        "best_success": max(history.series("val/success_rate").tolist(), default=None),
        "findings": list(map(vars, standing)),
        "blind_spots": list(blind_spots(rows)),
        "passed_findings": [
            f for code, f in passed.items() if code not in {s.code for s in standing}
        ],
    }


def _episodes_to_read(folder: RunFolder, history: History) -> dict[str, Any]:
    """Where reward and score disagree most; or, if they never do, the latest failures."""
    files = [p for kind in ("train", "val") for p in folder.path.glob(f"episodes/{kind}-*.jsonl")]
    paths = heapq.nlargest(SEARCHED_FILES, files, key=lambda path: path.stem.split("-")[::-1])
    low, scale = history.series("rollout/reward/min").min(initial=0), history.reward_scale or 1

    def disagreement(episode: Episode) -> float:
        if not (episode.reward and episode.score):
            return 0.0
        return abs((episode.reward.total - low) / scale - episode.score.success)

    def rank(entry: tuple[str, Episode]) -> tuple[float, bool]:
        gap, episode = disagreement(entry[1]), entry[1]
        return gap if gap > 0.5 else 0.0, not succeeded(history.recipe, episode)

    entries = ((path.stem, e) for path in paths for e in flatten(read_episodes(path)))
    chosen = heapq.nlargest(SHOWN_EPISODES, entries, key=rank)
    disagreeing = [entry for entry in chosen if rank(entry)[0]]
    return {"disagree": bool(disagreeing), "shown": disagreeing or chosen}


def _plot(metric: str, histories: Sequence[History]) -> str | None:
    """An SVG as a data URL. Thin lines are training rollouts; dots are held-out tasks."""
    figure = Figure(figsize=(3.6, 2.2))
    figure.subplots_adjust(0.16, 0.19, 0.97, 0.96)
    axes = figure.subplots()
    for index, history in enumerate(histories):
        styles: dict[str, Any] = {
            metric.format("val"): {"marker": "o", "markersize": 4, "linewidth": 1.8},
            metric.format("rollout"): {"linewidth": 1, "alpha": 0.6 if "{}" in metric else 1},
        }
        for name, style in styles.items():
            if points := _points(history.rows, name):
                axes.plot(*zip(*points, strict=True), color=COLOURS[index % len(COLOURS)], **style)
    if not axes.lines:
        return None
    if metric.endswith(("_rate", "_ratio", "_frac")):
        axes.set_ylim(-0.04, 1.04)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif "reward" not in metric:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.set_xlabel("step", fontsize=8, labelpad=2)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _points(rows: Sequence[Metrics], name: str) -> list[tuple[int, float]]:
    return [(row["step"], row[name]) for row in rows if row.get(name) is not None]

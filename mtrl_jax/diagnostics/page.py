"""The report: one HTML page that needs no network."""

import base64
import heapq
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from mtrl_jax.diagnostics.alarms import History
from mtrl_jax.diagnostics.figures import colour, finish_curves
from mtrl_jax.diagnostics.metrics import flatten, succeeded
from mtrl_jax.records import Episode, Metrics
from mtrl_jax.runs.episodes import read_episodes
from mtrl_jax.runs.folder import RunFolder

SHOWN_EPISODES = 5
SEARCHED_FILES = 8
"""The latest episode files: they show what the policy has become."""
CURVES = {
    "Success (independent score)": "{}/success_rate",
    "Reward": "{}/reward/mean",
    "Episodes that give an answer": "{}/completion_rate",
    "Turns per episode": "{}/turns/mean",
    "Groups with a signal": "analysis/batch_valid_ratio",
    "Entropy per token": "training/entropy",
    "KL to the teacher per token": "training/teacher_kl",
    "Sampler-learner log-prob gap": "training/logprob_gap",
    "Rollouts with no reward": "{}/failed_frac",
    "Seconds per step": "timing_s/step",
}


def render(
    folders: Sequence[RunFolder],
    histories: Sequence[History],
    summaries: Sequence[Mapping[str, Any]],
) -> str:
    recipes = [history.recipe.plain() for history in histories]
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        Path(__file__).with_suffix(".html.jinja").read_text()
    )
    return template.render(
        runs=summaries,
        colour=colour,
        comparisons=list(map(_before_and_after, folders, histories)),
        plots={t: plot for t, name in CURVES.items() if (plot := _plot(name, histories))},
        episodes=list(map(_episodes_to_read, folders, histories)),
        recipes=recipes,
        differing=[
            key for key, value in recipes[0].items() if any(r[key] != value for r in recipes)
        ],
    )


def _before_and_after(folder: RunFolder, history: History) -> dict[str, Any] | None:
    """The first held-out task that got better and the first that got worse; or else the first."""
    if len(steps := folder.episode_steps("val")) < 2:
        return None
    first, last = (
        {(group[0].task.env, group[0].task.id): group[0] for group in folder.episodes("val", step)}
        for step in (steps[0], steps[-1])
    )
    by_change: dict[str, list[tuple[Episode, Episode]]] = {"better": [], "worse": [], "same": []}
    for pair in ((first[task], last[task]) for task in first if task in last):
        before, after = (succeeded(history.recipe, episode) for episode in pair)
        by_change["same" if before == after else "better" if after else "worse"].append(pair)
    changed = [pair for change in ("better", "worse") for pair in by_change[change][:1]]
    return {
        "steps": (steps[0], steps[-1]),
        "counts": {change: len(pairs) for change, pairs in by_change.items()},
        "shown": changed or by_change["same"][:1],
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
    figure = Figure(figsize=(3.6, 2.2), layout="constrained")
    axes = figure.subplots()
    for index, history in enumerate(histories):
        styles: dict[str, Any] = {
            metric.format("val"): {"marker": "o", "markersize": 4, "linewidth": 1.8},
            metric.format("rollout"): {"linewidth": 1, "alpha": 0.6 if "{}" in metric else 1},
        }
        for name, style in styles.items():
            if points := _points(history.rows, name):
                alone = {"marker": "."} if len(points) == 1 else {}
                axes.plot(*zip(*points, strict=True), color=colour(index), **alone | style)
    if not axes.lines:
        return None
    is_share = metric.endswith(("_rate", "_ratio", "_frac"))
    finish_curves(axes, is_share, from_zero=not metric.endswith(("mean", "_kl")))
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _points(rows: Sequence[Metrics], name: str) -> list[tuple[int, float]]:
    return [(row["step"], row[name]) for row in rows if row.get(name) is not None]

"""What the tools' results say of the labels: too much, or nothing."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mtrl_jax.diagnostics.audit import predictor
from mtrl_jax.diagnostics.audit.data import commonest_labels, giveaways
from mtrl_jax.diagnostics.audit.tools import Probes, by_tool
from mtrl_jax.diagnostics.audit.wording import words
from mtrl_jax.envs.environment import Environment
from mtrl_jax.envs.values import spelling
from mtrl_jax.records import Finding, Task

TASKS_TO_PREDICT = 120


def label_leaks(environment: Environment, probes: Probes) -> Iterator[Finding]:
    for name in by_tool(probes):
        said = [
            (task, [p.fresh[0].text for p in own if p.call.name == name]) for task, own in probes
        ]
        tasks, texts = [t for t, own in said if own], ["\n".join(own) for _, own in said if own]
        if copied := [found.field for found in giveaways(tasks, texts) if found.share >= 0.8]:
            evidence = f"returns the label '{copied[0]}'"
        elif code := _unexplained_code(environment, tasks, texts):
            evidence = f"returns '{code}', which no instruction explains, and which tells the label"
        else:
            continue
        advice = "Unless looking that up is the whole task, take it out of the result."
        yield Finding("warning", "label_in_tool_result", f"{name} {evidence}. {advice}")


def can_be_predicted(environment: Environment, probes: Probes) -> bool:
    """Whether the probes see all that a policy could, and no script vouches for the labels."""
    tasks = environment.all_tasks
    answers = {spelling(task.labels) for task in tasks}
    outputs = [probe.fresh[0] for _, own in probes for probe in own]
    return (
        bool(outputs)
        and all(output.kind == "result" for output in outputs)
        and not environment.policies
        and all(task.labels for task in tasks)
        and 1 < len(answers) <= min(len(tasks), TASKS_TO_PREDICT) / 20
    )


def unpredictable_labels(visits: Probes) -> Iterator[Finding]:
    tasks = [task for task, _ in visits]
    texts = ["\n".join([*(p.fresh[0].text for p in own), task.prompt]) for task, own in visits]
    seen = texts, [spelling(task.labels) for task in tasks]
    predicted = max(predictor.nearest_neighbours(*seen), predictor.decision_tree(*seen)[0])
    if predicted <= (constant := commonest_labels(tasks)[1]) + 0.05 < 0.85:
        yield Finding(
            "warning",
            "labels_unpredictable",
            f"A classifier that sees the prompts and every tool's result gets {predicted:.0%} of "
            f"{len(tasks)} labels right, and a constant {constant:.0%}. Unless the rule is a hard "
            "one, the labels belong to other rows, or a tool is missing. Work a few tasks by hand.",
        )


def _unexplained_code(environment: Environment, tasks: list[Task], texts: list[str]) -> str:
    """One field among several whose words stand one to one for the answers."""
    explained = set(words(environment.instructions))
    pairs = defaultdict(list)
    for task, text in zip(tasks, texts, strict=True):
        try:
            for path, value in _leaves(json.loads(text)):
                pairs[path].append((value, spelling(task.labels)))
        except (ValueError, RecursionError):
            return ""
    for path, own in pairs.items() if len(pairs) > 1 and environment.instructions else ():
        values, answers = map(set, zip(*own, strict=True))
        is_code = all(isinstance(v, str) and not set(words(v)) <= explained for v in values)
        if is_code and 1 < len(values) == len(answers) == len(set(own)) <= len(own) / 6:
            return path
    return ""


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}".lstrip("."))
    elif not isinstance(value, list):
        yield path, value

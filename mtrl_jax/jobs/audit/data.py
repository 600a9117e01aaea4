"""Checks that need only the tasks: leaks, overlaps, and what can be scored without tools."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtrl_jax.envs.environment import Environment
from mtrl_jax.envs.values import canonical
from mtrl_jax.records import Finding, Task

MAX_COMPARED_TASKS = 2000
MAX_FEATURES = 5000
NEIGHBOURS = 3
NO_TOOLS_MARGIN = 0.2
_TOKEN = re.compile(r"((?:(?<![\w-])-)?\d{1,15}(?:\.\d+)?)|([^\W\d_]+)")


def commonest_labels(tasks: Sequence[Task]) -> tuple[Mapping[str, Any], float]:
    """The best constant answer, and the share of tasks that it solves."""
    answers = [canonical(task.labels) for task in tasks]
    ((best, count),) = Counter(answers).most_common(1)
    return tasks[answers.index(best)].labels, count / len(tasks)


def predict_without_tools(tasks: Sequence[Task]) -> float:
    """Leave-one-out success of 3 nearest neighbours, on the prompts' words and numbers."""
    tasks = _sample(tasks)
    features, answers = _features(tasks), [canonical(task.labels) for task in tasks]
    squares = (features**2).sum(1)
    distances = squares[:, None] + squares - 2 * features @ features.T
    np.fill_diagonal(distances, np.inf)
    nearest = np.argsort(distances.round(6), axis=1, kind="stable")[
        :, : min(NEIGHBOURS, len(tasks) - 1)
    ]
    votes = [Counter(answers[index] for index in row).most_common(1) for row in nearest]
    return sum(bool(v) and v[0][0] == a for v, a in zip(votes, answers, strict=True)) / len(tasks)


def tools_not_needed(constant: float, predicted: float) -> Iterator[Finding]:
    if predicted - constant >= NO_TOOLS_MARGIN:
        yield Finding(
            "warning",
            "no_tools_needed",
            f"The prompts alone predict {predicted:.0%} of the answers, against {constant:.0%} for "
            "a constant. A policy can score that much without a tool: judge it against this "
            "figure, or take the telling inputs out of the prompt.",
        )


def labels_in_prompts(tasks: Sequence[Task]) -> Iterator[Finding]:
    """A prompt that lists all the choices is no leak, so other tasks' labels are the control."""
    tasks = _sample(tasks)
    for field in dict.fromkeys(name for task in tasks for name in task.labels):
        labelled = [
            (task, str(task.labels[field]).strip()) for task in tasks if field in task.labels
        ]
        choices, rng = sorted({label for _, label in labelled if label}), random.Random(0)
        leaks = [task for task, label in labelled if _mentions(task.prompt, label)]
        decoys = sum(
            _mentions(task.prompt, rng.choice(others))
            for task, label in labelled
            if (others := [choice for choice in choices[:50] if choice != label])
        )
        excess = (len(leaks) - decoys) / len(labelled)
        # Short numbers, true and false turn up in prompts for many innocent reasons.
        plain = all(re.fullmatch(r"(?i)true|false|yes|no|[\d.-]{1,4}", label) for label in choices)
        if excess >= (0.8 if plain else 0.2):
            yield Finding(
                "error" if excess >= 0.8 else "warning",
                "label_in_prompt",
                f"The label '{field}' stands in the prompt of {len(leaks)} of {len(labelled)} "
                f"tasks, such as '{leaks[0].labels[field]}' in task {leaks[0].id}. A policy can "
                "copy it: take it out of the prompt.",
            )


def split_overlap(splits: Mapping[str, Sequence[Task]]) -> Iterator[Finding]:
    homes: dict[Hashable, str] = {}
    shared = []
    for split, tasks in splits.items():
        for task in tasks:
            content = " ".join(task.prompt.split()), canonical(task.labels or task.data)
            if others := {homes.setdefault(key, split) for key in (task.id, content)} - {split}:
                shared.append(f"task {task.id} is in {min(others)} and {split}")
    if shared:
        yield Finding(
            "error",
            "split_overlap",
            f"{len(shared)} held-out tasks are also in another split ({shared[0]}), so their score "
            "measures memory. Remove the copies, or give them one id.",
        )


def example_mismatch(environment: Environment, fields: Sequence[str]) -> Iterator[Finding]:
    """Examples are often not quite JSON, so their keys are found by their look."""
    tagged = r"<(\w*(?:final|output|answer|response|decision)\w*)>((?:(?!<\1>).){1,5000}?)</\1>"
    for tag, body in re.findall(tagged, environment.instructions, re.I | re.S):
        keys = list(dict.fromkeys(re.findall(r"""["']([^"'\n]{1,80})["']\s*:""", body)))
        if tag != "final_output" or set(keys) != set(fields):
            yield Finding(
                "warning",
                "example_mismatch",
                f"The procedure shows an answer in <{tag}> with {', '.join(keys) or 'no fields'}, "
                f"but answers are read from <final_output> with {', '.join(fields)}. The prompt "
                "ends by asking for the right form; correct the example so that they agree.",
            )
            return


def _sample(tasks: Sequence[Task]) -> list[Task]:
    return random.Random(0).sample(tasks, min(len(tasks), MAX_COMPARED_TASKS))


def _mentions(prompt: str, label: str) -> bool:
    text, word = prompt.casefold(), label.casefold()
    return bool(word) and word in text and bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text))


def _features(tasks: Sequence[Task]) -> np.ndarray:
    """Words are 0 or 1; numbers are scaled to [0, 1]. Both are told apart by their line's name."""
    columns: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for row, task in enumerate(tasks):
        for line in task.prompt.casefold().splitlines():
            name, _, text = (
                line.partition(": ") if re.match(r"[\w ]{1,60}: ", line) else ("", "", line)
            )
            tokens = _TOKEN.findall(text)
            for place, number in enumerate(number for number, _ in tokens if number):
                columns[name, place][row] = float(number)
            for number, word in tokens:  # a number can be a code, which only equals or differs
                columns[name, number or word][row] = 1.0
    shared = sorted((cells for cells in columns.values() if len(cells) > 1), key=len, reverse=True)
    features = np.zeros((len(tasks), len(shared[:MAX_FEATURES])))
    for index, cells in enumerate(shared[:MAX_FEATURES]):
        features[list(cells), index] = list(cells.values())
    return (features - features.min(0)) / np.maximum(np.ptp(features, axis=0), 1e-12)

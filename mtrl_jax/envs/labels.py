"""What a field's labels, taken together, mean for comparing an answer with one of them."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtrl_jax.envs.values import canonical, matches, spelling, to_json
from mtrl_jax.records import Finding, Task

FORMAT_CODE = "label_format"
_FORMATTED = re.compile(
    r"""-?[$€£¥]\ ?-?\d[\d.,\s]* | -?\d[\d.,\s]*[%$€£¥] | \([$€£¥]?\d+[.,][\d.,]+\)  # amounts
    | \u2212\d[\d.,]* | \d[\d.,]*- | \(\d{3,}\)  # negative numbers, as printed or in accounts
    | [\uff10-\uff19][\d.\uff0e]*  # full-width digits
    | [+-]?[1-9]\d?\d?,\d\d\d  # thousands in one country, and decimals in another
    | \d\d?[/.]\d\d?[/.]\d{4}  # a date, in either order
    | \[('[^']*'|[\d.]+)(\s+('[^']*'|[\d.]+))+\]  # a printed NumPy array
    | WAHR | FALSCH | VRAI | FAUX | VERDADERO | FALSO""",
    re.VERBOSE,
)

Lookalikes = Mapping[tuple[str, Hashable], Sequence[Any]]
"""By field and value, the different labels that have that value, such as "3.1" and "3.10"."""


class SpelledLabels(dict[str, Any]):
    """A task's labels, of which those in `fields` have a lookalike and need their exact text."""

    fields: frozenset[str]


def must_be_spelled(task: Task, field: str) -> bool:
    return isinstance(task.labels, SpelledLabels) and field in task.labels.fields


def is_right(task: Task, field: str, answer: Any) -> bool:
    """`answer` is as `read_answer` gives it, with its decimals as text."""
    label = task.labels[field]
    if not must_be_spelled(task, field):
        return matches(answer, label)
    # A label that is a number, such as 2.0, may be written as JSON writes it, or as 2.
    as_answer = json.loads(json.dumps(to_json(label)), parse_float=str)
    return matches(answer, label, spelling) or matches(answer, as_answer, spelling)


def find_lookalikes(tasks: Sequence[Task]) -> Lookalikes:
    distinct = {
        (field, spelling(label)): label for task in tasks for field, label in task.labels.items()
    }
    by_value = defaultdict(list)
    for (field, _), label in distinct.items():
        by_value[field, canonical(label)].append(label)
    return {key: labels for key, labels in by_value.items() if len(labels) > 1}


def mark_lookalikes(task: Task, lookalikes: Lookalikes) -> Task:
    fields = [name for name, label in task.labels.items() if (name, canonical(label)) in lookalikes]
    if not fields:
        return task
    labels = SpelledLabels(task.labels)
    labels.fields = frozenset(fields)
    return replace(task, labels=labels)


def format_findings(tasks: Sequence[Task], lookalikes: Lookalikes) -> Iterator[Finding]:
    """For each field, the first label whose right value can be scored as wrong."""
    examples = {field: labels for (field, _), labels in reversed(list(lookalikes.items()))}
    for field, (first, second, *_) in examples.items():
        yield Finding(
            "warning",
            FORMAT_CODE,
            f"The {field} is {first!r} on some tasks and {second!r} on others, so each needs that "
            "very spelling in an answer. If they mean the same, spell them alike.",
        )
    reported = set()
    for task in tasks:
        for field, label in task.labels.items():
            is_formatted = isinstance(label, str) and _FORMATTED.fullmatch(label.strip())
            if is_formatted and field not in reported:
                reported.add(field)
                yield Finding(
                    "warning",
                    FORMAT_CODE,
                    f"The {field} '{label.strip()}' of task {task.id} is compared as text, so only "
                    "that very spelling is right. If that is not meant, give plain numbers, true "
                    "and false, dates as 2024-01-31, and lists as JSON.",
                )

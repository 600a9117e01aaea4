"""Recognising a task again after its prompt was edited, or its split was drawn anew."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from mtrl_jax.records import Task
from mtrl_jax.seeds import derive_seed

TEMPLATE_SHARE = 0.2
"""A word in more of the prompts than this is their template's, and tells no task from another."""
_WORDS = re.compile(r"\d+(?:\.\d+)?|[^\W\d]+|[-+*/^<>=%]")

Fingerprint = list[str]
"""Hashes, the most telling first. Two tasks that share one are the same task."""


def words(text: str) -> tuple[str, ...]:
    """What is left of a text without case, spacing and punctuation."""
    return tuple(_WORDS.findall(text.casefold())) or (text.strip(),)


def has_own_id(task: Task) -> bool:
    return task.id != f"{derive_seed(task.prompt):x}"


def text_hash(text: str) -> str:
    return _hash("text", *words(text))


def fingerprints(tasks: Sequence[Task]) -> list[Fingerprint]:
    """Of each task's id, its words, and those of its words that are not the template's.

    Words that several ids share, as when one prompt opens many seeded worlds, name none of them.
    """
    texts = [words(t.messages[-1]["content"] if t.messages else t.prompt) for t in tasks]
    counts = Counter(
        (t.env, word) for t, text in zip(tasks, texts, strict=True) for word in {*text}
    )
    sizes = Counter(task.env for task in tasks)
    owners, found = defaultdict(set), []
    for task, text in zip(tasks, texts, strict=True):
        rare = [w for w in text if counts[task.env, w] <= max(TEMPLATE_SHARE * sizes[task.env], 1)]
        fields = sorted(map(str, task.labels))
        hashes = [_hash("id", task.id, *fields), _hash("text", *text)]
        hashes += [_hash("rare", *rare, *fields)] if rare else []
        found.append(hashes)
        for own in hashes[1:]:
            owners[own].add(task.id)
    return [[own for own in hashes if len(owners[own]) < 2] for hashes in found]


def _hash(*parts: str) -> str:
    return f"{derive_seed(*parts):x}"

"""Recognising a task again after its prompt was edited, or its split was drawn anew."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from mtrl_jax.algorithms.seeds import derive_seed
from mtrl_jax.records import Task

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
    owners, found = defaultdict(set), []
    for task, rare in zip(tasks, rare_words(tasks), strict=True):
        fields = sorted(map(str, task.labels))
        hashes = [_hash("id", task.id, *fields), text_hash(_text(task))]
        hashes += [_hash("rare", *rare, *fields)] if rare else []
        found.append(hashes)
        for own in hashes[1:]:
            owners[own].add(task.id)
    return [[own for own in hashes if len(owners[own]) < 2] for hashes in found]


def rare_words(tasks: Sequence[Task]) -> list[tuple[str, ...]]:
    """Each prompt without the words of its environment's template."""
    texts = [(task.env, words(_text(task))) for task in tasks]
    counts = Counter((env, word) for env, text in texts for word in {*text})
    limits = {env: max(TEMPLATE_SHARE * n, 1) for env, n in Counter(t.env for t in tasks).items()}
    return [tuple(word for word in text if counts[env, word] <= limits[env]) for env, text in texts]


def _text(task: Task) -> str:
    return task.messages[-1]["content"] if task.messages else task.prompt


def _hash(*parts: str) -> str:
    return f"{derive_seed(*parts):x}"

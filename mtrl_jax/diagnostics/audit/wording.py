"""The words of prompts, by which `check` finds tasks that are nearly the same."""

import re
from collections import Counter
from collections.abc import Sequence

from mtrl_jax.envs.identity import question_of
from mtrl_jax.records import Task

TEMPLATE_SHARE = 0.2
"""A word in more of the prompts than this is their template's, and tells no task from another."""
_WORDS = re.compile(r"\d+(?:\.\d+)?|[^\W\d]+|[-+*/^<>=%]")


def words(text: str) -> tuple[str, ...]:
    """What is left of a text without case, spacing and punctuation."""
    return tuple(_WORDS.findall(text.casefold())) or (text.strip(),)


def rare_words(tasks: Sequence[Task]) -> list[tuple[str, ...]]:
    """Each prompt without the words of its environment's template."""
    texts = [(task.env, words(question_of(task))) for task in tasks]
    counts = Counter((env, word) for env, text in texts for word in {*text})
    limits = {env: max(TEMPLATE_SHARE * n, 1) for env, n in Counter(t.env for t in tasks).items()}
    return [tuple(word for word in text if counts[env, word] <= limits[env]) for env, text in texts]

"""What makes two tasks the same: their environment, their id and their prompt."""

from typing import NamedTuple

from mtrl_jax.algorithms.seeds import derive_seed
from mtrl_jax.records import Task


class Identity(NamedTuple):
    """The id and the prompt are hashed. A demonstration from a file has only a prompt."""

    env: str
    id: str
    prompt: str


def identity_of(task: Task) -> Identity:
    return Identity(task.env, text_hash(task.id), text_hash(task.prompt))


def has_own_id(task: Task) -> bool:
    return task.id != text_hash(task.prompt)


def question_of(task: Task) -> str:
    """The prompt, or where that is a conversation, its last message."""
    return task.messages[-1]["content"] if task.messages else task.prompt


def text_hash(text: str) -> str:
    return f"{derive_seed(text):x}"

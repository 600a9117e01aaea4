"""A run's record of the tasks in each of its splits."""

from collections.abc import Sequence

from mtrl_jax.envs.environment import SPLITS
from mtrl_jax.envs.identity import Identity, identity_of, text_hash
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.io.user_code import PYTHON_OBJECT
from mtrl_jax.recipe import Recipe
from mtrl_jax.training.conversation_files import Conversation

Record = dict[str, list[Identity]]
"""The tasks of each split, in order. Under `taught` are those trained on that are in none."""
_SPLIT_KEYS = ("split_seed", "split_method", "val_fraction", "test_fraction")


def record_of(mixture: Mixture) -> Record:
    return {split: list(map(identity_of, mixture.tasks(split))) for split in SPLITS}


def trained_on(record: Record) -> list[Identity]:
    return [*record.get("train", ()), *record.get("taught", ())]


def merged(earlier: Record, present: Record) -> Record:
    """The present splits, without forgetting anything that was trained on."""
    in_training = set(present["train"])
    taught = [entry for entry in dict.fromkeys(trained_on(earlier)) if entry not in in_training]
    return present | {"taught": taught}


def prompts_of(conversations: Sequence[Conversation]) -> list[Identity]:
    asked = ([m["content"] for m in c.messages if m["role"] == "user"] for c in conversations)
    return [Identity("", "", text_hash(texts[0].strip())) for texts in asked if texts]


def splits_alike(first: Recipe, second: Recipe) -> bool:
    return all(getattr(first, key) == getattr(second, key) for key in _SPLIT_KEYS)


def source_names(recipe: Recipe) -> list[str]:
    source = (plain := recipe.plain())["dataset"] or plain["env"]
    return list(source) if isinstance(source, dict) else [source]


def same_source(first: Recipe, second: Recipe) -> bool:
    names = source_names(first)
    return names == source_names(second) and PYTHON_OBJECT not in names

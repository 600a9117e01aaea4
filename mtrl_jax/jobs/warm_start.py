"""Supervised training on demonstrations, through the same learner as RL."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mtrl_jax.core.losses import Objective
from mtrl_jax.core.sequences import episode_sequences
from mtrl_jax.engines.learner import Learner
from mtrl_jax.errors import RunError, UserError
from mtrl_jax.jobs.demonstrations import Conversation
from mtrl_jax.jobs.models import Model
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Sample
from mtrl_jax.seeds import derive_seed

WARM_UP_SHARE = 0.05

Demonstration = list[Sample]


def tokenize(model: Model, conversations: Sequence[Conversation]) -> list[Demonstration]:
    """Each assistant message as if it had been sampled, so only its tokens become targets."""
    demonstrations = []
    for number, (messages, tools) in enumerate(conversations, 1):
        written: dict[int, Sequence[int]] = {}
        samples = []
        for index in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = model.chat.encode_prompt(messages[:index], tools, written)
            written[index] = ids = model.chat.encode_reply(messages[index])
            if len(prompt) + len(ids) > model.window:
                raise UserError(
                    f"Demonstration {number} has {len(prompt) + len(ids)} tokens or more, and "
                    f"max_sequence_length is {model.window}."
                )
            samples.append(Sample(prompt, ids, [0.0] * len(ids)))
        demonstrations.append(samples)
    return demonstrations


def count_updates(recipe: Recipe, demonstrations: Sequence[Demonstration]) -> int:
    return recipe.warm_start_epochs * math.ceil(len(demonstrations) / recipe.warm_start_batch_size)


def imitate(
    recipe: Recipe, learner: Learner, objective: Objective, demonstrations: Sequence[Demonstration]
) -> Iterator[float]:
    """Yields each update's loss. The learning rate rises briefly, then falls to 0."""
    updates = count_updates(recipe, demonstrations)
    for update, batch in enumerate(_batches(recipe, demonstrations)):
        weight = 1 / sum(len(sample.ids) for samples in batch for sample in samples)
        sequences = [
            sequence
            for samples in batch
            for sequence in episode_sequences(samples, np.zeros(len(samples)), weight)
        ]
        scale = min((update + 1) / (WARM_UP_SHARE * updates), 1 - update / updates)
        result = learner.step(
            sequences, replace(objective, imitate=True), recipe.warm_start_learning_rate * scale
        )
        if result["update_skipped"]:
            raise RunError("The warm start's loss is not finite. Lower warm_start_learning_rate.")
        yield result["loss"]


def _batches(
    recipe: Recipe, demonstrations: Sequence[Demonstration]
) -> Iterator[list[Demonstration]]:
    size = recipe.warm_start_batch_size
    for epoch in range(recipe.warm_start_epochs):
        rng = random.Random(derive_seed(recipe.seed, "warm start order", epoch))
        shuffled = rng.sample(demonstrations, len(demonstrations))
        yield from (shuffled[start : start + size] for start in range(0, len(shuffled), size))

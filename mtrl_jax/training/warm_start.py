"""Supervised training on demonstrations, through the same learner as RL."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from mtrl_jax.algorithms.losses import Objective
from mtrl_jax.algorithms.seeds import derive_seed
from mtrl_jax.algorithms.sequences import episode_sequences
from mtrl_jax.errors import RunError, UserError
from mtrl_jax.model import hosts
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Sample
from mtrl_jax.runs.checkpoints import Checkpoints, Damaged
from mtrl_jax.training.conversation_files import Conversation, is_imitated
from mtrl_jax.training.learner import Learner
from mtrl_jax.training.policy import Model, restore_learner

WARM_UP_SHARE = 0.05
SAVE_EVERY_S = 120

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
            if is_imitated(messages[index]):
                samples.append(Sample(prompt, ids, [0.0] * len(ids)))
        demonstrations.append(samples)
    return demonstrations


def count_updates(recipe: Recipe, demonstrations: Sequence[Demonstration]) -> int:
    return recipe.warm_start_epochs * math.ceil(len(demonstrations) / recipe.warm_start_batch_size)


def imitate(
    recipe: Recipe,
    learner: Learner,
    objective: Objective,
    demonstrations: Sequence[Demonstration],
    checkpoints: Checkpoints,
) -> Iterator[tuple[int, float]]:
    """Yields the number and loss of each update after the last of `checkpoints`.

    The learning rate rises briefly, then falls to 0.
    """
    done = 0
    if hosts.gather(checkpoints.steps())[0]:
        with suppress(Damaged):  # the demonstrations can be learned again
            done = restore_learner(learner, checkpoints, lambda _: None)
    updates, saved_at = count_updates(recipe, demonstrations), time.monotonic()
    for update, batch in islice(enumerate(_batches(recipe, demonstrations)), done, None):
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
        # Saving takes every process, so the leader's clock decides.
        if hosts.gather(time.monotonic() - saved_at >= SAVE_EVERY_S)[0]:
            checkpoints.save(update + 1, learner.trainable, learner.optimizer_state)
            if hosts.is_leader():
                checkpoints.keep({update + 1})
            saved_at = time.monotonic()
        yield update + 1, result["loss"]


def _batches(
    recipe: Recipe, demonstrations: Sequence[Demonstration]
) -> Iterator[list[Demonstration]]:
    size = recipe.warm_start_batch_size
    for epoch in range(recipe.warm_start_epochs):
        rng = random.Random(derive_seed(recipe.seed, "warm start order", epoch))
        shuffled = rng.sample(demonstrations, len(demonstrations))
        yield from (shuffled[start : start + size] for start in range(0, len(shuffled), size))

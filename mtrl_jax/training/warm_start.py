"""Supervised training on demonstrations, through the same learner as RL."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from mtrl_jax.algorithms.batch import Batch
from mtrl_jax.algorithms.losses import cross_entropy
from mtrl_jax.algorithms.objective import Objective
from mtrl_jax.algorithms.optimizer import adam
from mtrl_jax.algorithms.seeds import derive_seed
from mtrl_jax.errors import RunError, UserError
from mtrl_jax.model import hosts
from mtrl_jax.model.loading import Model
from mtrl_jax.records import Sample
from mtrl_jax.runs.checkpoints import Checkpoints, Damaged
from mtrl_jax.settings import WarmStartSettings
from mtrl_jax.training.conversation_files import Conversation, is_imitated
from mtrl_jax.training.learner import Learner
from mtrl_jax.training.policy import Policy

WARM_UP_SHARE = 0.05
SAVE_EVERY_S = 120

Demonstration = list[Sample]
Report = Callable[[int, float], None]
"""Is told the number and the loss of each update."""


def tokenize(model: Model, conversations: Sequence[Conversation]) -> list[Demonstration]:
    """Each assistant message as if it had been sampled, so only its tokens become targets."""
    demonstrations = []
    for number, (messages, tools) in enumerate(conversations, 1):
        written: dict[int, Sequence[int]] = {}
        samples = []
        for index in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = model.chat.encode_prompt(messages[:index], tools, written)
            written[index] = ids = model.chat.encode_reply(messages[index], messages[:index])
            if len(prompt) + len(ids) > model.window:
                raise UserError(
                    f"Demonstration {number} has {len(prompt) + len(ids)} tokens or more, and "
                    f"max_sequence_length is {model.window}."
                )
            if is_imitated(messages[index]):
                samples.append(Sample(prompt, ids, [0.0] * len(ids)))
        demonstrations.append(samples)
    return demonstrations


def count_updates(settings: WarmStartSettings, demonstrations: Sequence[Demonstration]) -> int:
    return settings.warm_start_epochs * math.ceil(
        len(demonstrations) / settings.warm_start_batch_size
    )


def imitate(
    policy: Policy, demonstrations: Sequence[Demonstration], folder: Path, report: Report
) -> Policy:
    """Goes on from the last checkpoint in `folder`. The rate rises briefly, then falls to 0."""
    settings, checkpoints = policy.recipe, Checkpoints(folder)
    learner = Learner(replace(policy, temperature=1.0), adam(settings))
    done, updates = 0, count_updates(settings, demonstrations)
    if hosts.gather(checkpoints.steps())[0]:
        with suppress(Damaged):  # the demonstrations can be learned again
            saved = checkpoints.steps()[::-1]
            done, state = checkpoints.restore_first(saved, lambda _: None, **learner.state)
            learner.restore(state)
    saved_at, imitation = time.monotonic(), Objective(cross_entropy)
    for update, samples in islice(enumerate(_batches(settings, demonstrations), 1), done, None):
        share = min(update / (WARM_UP_SHARE * updates), 1 - (update - 1) / updates)
        rate = settings.warm_start_learning_rate * share
        result = learner.step(Batch.of_samples(samples), imitation, scale=rate)
        if result["update_skipped"]:
            raise RunError("The warm start's loss is not finite. Lower warm_start_learning_rate.")
        # Saving takes every process, so the leader's clock decides.
        if hosts.gather(time.monotonic() - saved_at >= SAVE_EVERY_S)[0]:
            checkpoints.save(update, **learner.state)
            if hosts.is_leader():
                checkpoints.keep({update})
            saved_at = time.monotonic()
        report(update, result["loss"])
    return replace(learner.policy, temperature=policy.temperature, version=0)


def _batches(
    settings: WarmStartSettings, demonstrations: Sequence[Demonstration]
) -> Iterator[list[Demonstration]]:
    size = settings.warm_start_batch_size
    for epoch in range(settings.warm_start_epochs):
        rng = random.Random(derive_seed(settings.seed, "warm start order", epoch))
        shuffled = rng.sample(demonstrations, len(demonstrations))
        yield from (shuffled[start : start + size] for start in range(0, len(shuffled), size))

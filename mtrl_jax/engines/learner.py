"""Gradient steps on packed sequences. The learner knows no algorithm: it is given an objective."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mtrl_jax.core.losses import SUMS, Objective
from mtrl_jax.core.packing import TARGETS_PER_TOKEN, Row, TrainingSequence, all_rows, pack, walk
from mtrl_jax.core.sequences import episode_sequences
from mtrl_jax.model import rows as row_model
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.rows import Gradients, PaddedRow, empty_trunk, pad_row
from mtrl_jax.model.transformer import Weights, split_trainable
from mtrl_jax.records import Sample

STATISTICS = ("loss", "grad_norm", "clip_frac", "logprob_gap", "tokens_computed", "update_skipped")

_push_trunk = jax.jit(row_model.push_trunk, static_argnums=0, donate_argnames="trunk")
_row_logprobs = jax.jit(row_model.row_logprobs, static_argnums=0)
_add_row_gradient = jax.jit(row_model.add_row_gradient, static_argnums=0, donate_argnames="totals")


@dataclass(frozen=True)
class Adam:
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip_norm: float = 1.0

    def transform(self) -> optax.GradientTransformation:
        """Everything but the learning rate, which is traced so that it can change."""
        return optax.chain(
            optax.clip_by_global_norm(self.clip_norm or np.inf),
            optax.scale_by_adam(self.beta1, self.beta2, self.eps),
            optax.add_decayed_weights(self.weight_decay),
        )


class Learner:
    def __init__(self, config: ModelConfig, weights: Weights, adam: Adam, row_length: int) -> None:
        self.config, self.adam, self.row_length = config, adam, row_length
        self.trainable, self.frozen = split_trainable(weights)
        self.reference: Weights | None = None
        """The trainable weights that the KL penalty holds the policy to."""
        self._lengths = [row_length // 4, row_length // 2, row_length]
        self._trunk_capacity = row_length // 2
        self._compiled: set[Any] = set()
        self.reset_optimizer()

    @property
    def weights(self) -> Weights:
        return self.trainable | self.frozen

    def reset_optimizer(self) -> None:
        self.optimizer_state = _initial_state(self.adam, self.trainable)

    def step(
        self,
        sequences: Sequence[TrainingSequence],
        objective: Objective,
        learning_rate: float,
        temperature: float = 1.0,
    ) -> dict[str, float]:
        """One optimizer step. Without sequences, or if it is not finite, nothing changes."""
        if not sequences:
            return dict.fromkeys(STATISTICS, 0)
        rows = pack(sequences, self.row_length)
        gradient, sums = self.gradient(rows, objective, temperature)
        trainable, state, norm, finite = _update(
            self.adam, self.trainable, self.optimizer_state, gradient, np.float32(learning_rate)
        )
        applied = bool(finite) and bool(np.isfinite(sums["loss"]))
        if applied:
            self.trainable, self.optimizer_state = trainable, state
        return {
            "loss": sums["loss"],
            "grad_norm": float(norm),
            "clip_frac": sums["clipped"] / sums["targets"],
            "logprob_gap": sums["logprob_gap"] / sums["targets"],
            "tokens_computed": sum(map(len, all_rows(rows))),
            "update_skipped": int(not applied),
        }

    def gradient(
        self, rows: Sequence[Row], objective: Objective, temperature: float = 1.0
    ) -> tuple[Weights, dict[str, float]]:
        """The objective's gradient over all rows, and its sums."""
        if objective.kl_coef and self.reference:
            reference = self.logprobs(rows, self.reference | self.frozen, temperature)
            for row, logprobs in zip(all_rows(rows), reference, strict=True):
                row.targets.reference_logprob[:] = logprobs
        trunk = self._trunk_for(rows)
        zero_sums = dict.fromkeys(SUMS, np.float32(0))
        totals = _zeros_like(Gradients(self.trainable, trunk, zero_sums))  # type: ignore[arg-type]
        fixed = self.config, objective, self.trainable, self.frozen
        heat = np.float32(temperature)
        # Compile every row length at once, so that no later step stalls on its first short row.
        if (shapes := (jax.tree.structure(objective), trunk.shape)) not in self._compiled:
            self._compiled.add(shapes)
            (blank,) = pack([_BLANK], self.row_length)
            for length in self._lengths:
                padded = pad_row(blank, length, self._trunk_capacity)
                _push_trunk.lower(self.config, self.weights, padded, trunk).compile()
                _add_row_gradient.lower(*fixed, padded, trunk, heat, totals).compile()
        for row, entering in walk(rows):
            if entering:
                trunk = _push_trunk(self.config, self.weights, self._pad(row), trunk)
            else:
                # Waiting keeps one row's activations alive at a time.
                jax.block_until_ready(totals)
                totals = _add_row_gradient(*fixed, self._pad(row), trunk, heat, totals)
        return totals.weights, {name: float(value) for name, value in totals.sums.items()}

    def logprobs(
        self, rows: Sequence[Row], weights: Weights, temperature: float = 1.0
    ) -> list[np.ndarray]:
        """The log-probs of each row's targets, in the order of `all_rows`."""
        trunk, results = self._trunk_for(rows), []
        for row, entering in walk(rows):
            if entering:
                trunk = _push_trunk(self.config, weights, self._pad(row), trunk)
            else:
                heat = np.float32(temperature)
                logprobs = _row_logprobs(self.config, weights, self._pad(row), trunk, heat)
                results.append(np.asarray(logprobs)[: len(row.targets.source)])
        return results

    def _trunk_for(self, rows: Sequence[Row]) -> Array:
        while self._trunk_capacity < max(row.depth for row in all_rows(rows)):
            self._trunk_capacity *= 2
        return empty_trunk(self.config, self._trunk_capacity)

    def _pad(self, row: Row) -> PaddedRow:
        needed = max(len(row), len(row.targets.source) / TARGETS_PER_TOKEN)
        length = next(length for length in self._lengths if length >= needed)
        return pad_row(row, length, self._trunk_capacity)


(_BLANK,) = episode_sequences([Sample([0], [0], [0.0])], [0.0], weight=0.0)


@jax.jit
def _zeros_like(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


@partial(jax.jit, static_argnums=0)
def _initial_state(adam: Adam, trainable: Weights) -> Any:
    return adam.transform().init(trainable)


@partial(jax.jit, static_argnums=0)
def _update(
    adam: Adam, trainable: Weights, state: Any, gradient: Weights, learning_rate: Array
) -> tuple[Weights, Any, Array, Array]:
    updates, state = adam.transform().update(gradient, state, trainable)
    trainable = jax.tree.map(lambda old, update: old - learning_rate * update, trainable, updates)
    norm = optax.tree.norm(gradient)
    return trainable, state, norm, jnp.isfinite(norm + optax.tree.norm(trainable))

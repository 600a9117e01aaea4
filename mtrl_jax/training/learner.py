"""Gradient steps on packed sequences. The learner knows no algorithm: it is given an objective."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mtrl_jax.algorithms.losses import Objective
from mtrl_jax.algorithms.packing import (
    TARGETS_PER_TOKEN,
    Row,
    TrainingSequence,
    all_rows,
    pack,
    share_out,
    walk,
)
from mtrl_jax.algorithms.sequences import episode_sequences
from mtrl_jax.algorithms.update_bound import UpdateLimit, fit_to_bound, token_kl
from mtrl_jax.model import hosts
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import Weights, split_trainable
from mtrl_jax.records import Sample
from mtrl_jax.training.rows import (
    PaddedRow,
    add_row_gradient,
    empty_totals,
    pad_row,
    push_trunk,
    row_logprobs,
)

STATISTICS = ("loss", "grad_norm", "clip_frac", "logprob_gap", "tokens_computed", "update_skipped")
CPU_TILING, ACCELERATOR_TILING = (128, 256), (1024, 1024)
"""Queries and keys per attention product: small to stay in cache, large to keep a GPU busy."""

Lanes = Sequence[Sequence[Row]]
"""The rows of each of this host's lanes."""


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
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        adam: Adam,
        row_length: int,
        placement: Placement,
    ) -> None:
        self.config, self.adam, self.row_length, self.placement = (
            config,
            adam,
            row_length,
            placement,
        )
        self.trainable, self.frozen = split_trainable(placement.put(weights))
        self.reference: Weights | None = None
        """The trainable weights that the KL penalty holds the policy to."""
        self._lengths = [row_length * quarters // 4 for quarters in (2, 3, 4)]
        self._trunk_capacity = row_length // 2
        self._compiled: set[Any] = set()
        self._push = placement.map_lanes(push_trunk, config, axes=(None, 0, 0), donate=(2,))
        self._logprobs = placement.map_lanes(row_logprobs, config, axes=(None, None, 0, 0))
        self._add_gradient = placement.map_lanes(
            add_row_gradient, config, axes=(None, None, None, None, 0, 0, 0), donate=(6,)
        )
        self.reset_optimizer()

    @property
    def weights(self) -> Weights:
        return self.trainable | self.frozen

    def reset_optimizer(self) -> None:
        self.optimizer_state = self.placement.jit(_initial_state, self.adam)(self.trainable)

    def step(
        self,
        sequences: Sequence[TrainingSequence],
        objective: Objective,
        learning_rate: float,
        temperature: float = 1.0,
        limit: UpdateLimit | None = None,
    ) -> dict[str, float]:
        """One optimizer step. Without sequences, or if it is not finite, nothing changes."""
        movement = {"update_scale": 0.0, "update_kl": 0.0} if limit else {}
        if not sequences:
            return dict.fromkeys(STATISTICS, 0) | movement
        gradient, sums = self.gradient(sequences, objective, temperature)
        trainable, state, norm, finite = self.placement.jit(apply_update, self.adam, donate=(2,))(
            self.trainable, self.optimizer_state, gradient, np.float32(learning_rate)
        )
        if applied := bool(finite) and bool(np.isfinite(sums["loss"])):
            if limit:
                share, kl = self._fit(trainable, limit, temperature)
                trainable = self._toward(trainable, share)
                movement = {"update_scale": share, "update_kl": kl}
            self.trainable, self.optimizer_state = trainable, state
        return {
            "loss": sums["loss"],
            "grad_norm": float(norm),
            "clip_frac": sums["clipped"] / sums["targets"],
            "logprob_gap": sums["logprob_gap"] / sums["targets"],
            "tokens_computed": sums["tokens"],
            "update_skipped": int(not applied),
            **movement,
        }

    def gradient(
        self, sequences: Sequence[TrainingSequence], objective: Objective, temperature: float = 1.0
    ) -> tuple[Weights, dict[str, float]]:
        """The objective's gradient, and its sums. Every host is given all the sequences."""
        lanes, tokens = self._lay_out(sequences)
        if objective.kl_coef and self.reference:
            for row, logprobs in self._row_logprobs(lanes, self.reference, temperature):
                row.targets.reference_logprob[:] = logprobs

        trunk, totals = self._zeros()
        fixed = objective, self.trainable, self.frozen, np.float32(temperature)
        self._compile(fixed, trunk, totals)
        for entering, _, padded in self._in_step(lanes):
            if entering:
                trunk = self._push(self.weights, padded, trunk)
            else:
                # Waiting keeps one row's activations alive at a time.
                jax.block_until_ready(totals)
                totals = self._add_gradient(*fixed, padded, trunk, totals)
        gradient, sums = self.placement.total((totals.weights, totals.sums))
        return gradient, {name: float(value) for name, value in sums.items()} | {"tokens": tokens}

    def pack(self, sequences: Sequence[TrainingSequence]) -> list[Row]:
        return pack(sequences, self.row_length)

    def _lay_out(self, sequences: Sequence[TrainingSequence]) -> tuple[Lanes, int]:
        """This host's rows, and the number of tokens in those of all hosts."""
        count = self.placement.lanes
        packed = [self.pack(share) for share in share_out(sequences, count * jax.process_count())]
        lanes = packed[count * jax.process_index() :][:count]
        while any(row.depth > self._trunk_capacity for rows in lanes for row in all_rows(rows)):
            self._trunk_capacity *= 2
        return lanes, sum(len(row) for rows in packed for row in all_rows(rows))

    def _fit(self, updated: Weights, limit: UpdateLimit, temperature: float) -> tuple[float, float]:
        """The share of the way to `updated` that stays within the limit, and the KL there."""
        lanes, _ = self._lay_out(limit.sequences)
        targets = sum(len(sequence.targets.source) for sequence in limit.sequences)
        before = None
        if not limit.is_on_policy:
            before = [old for _, old in self._row_logprobs(lanes, self.trainable, temperature)]

        def kl_at(share: float) -> float:
            after = self._row_logprobs(lanes, self._toward(updated, share), temperature)
            total = sum(
                token_kl(before[index] if before else row.targets.sampling_logprob, new).sum()
                for index, (row, new) in enumerate(after)
            )
            return float(sum(hosts.gather(total))) / targets

        return fit_to_bound(kl_at, limit)

    def _toward(self, updated: Weights, share: float) -> Weights:
        if share == 1:
            return updated
        return self.placement.jit(_interpolate)(self.trainable, updated, np.float32(share))

    def _row_logprobs(
        self, lanes: Lanes, trainable: Weights, temperature: float
    ) -> Iterator[tuple[Row, np.ndarray]]:
        """Each row, with the log-probs of its targets."""
        weights, (trunk, _) = trainable | self.frozen, self._zeros()
        for entering, rows, padded in self._in_step(lanes):
            if entering:
                trunk = self._push(weights, padded, trunk)
            elif any(len(row.targets.source) for row in rows):
                results = self._logprobs(weights, np.float32(temperature), padded, trunk)
                by_lane = np.asarray(results).reshape(len(rows), -1)
                for row, logprobs in zip(rows, by_lane, strict=True):
                    if row is not _BLANK:
                        yield row, logprobs[: len(row.targets.source)]

    def _in_step(self, lanes: Lanes) -> Iterator[tuple[bool, list[Row], PaddedRow]]:
        """All lanes run the same program, so a lane whose next move differs gets a blank row."""
        queues = [deque(walk(rows)) for rows in lanes]
        while any(queues):
            entering = any(queue and queue[0][1] for queue in queues)
            rows = [q.popleft()[0] if q and q[0][1] == entering else _BLANK for q in queues]
            needed = max(max(len(row), len(row.targets.source) / TARGETS_PER_TOKEN) for row in rows)
            yield entering, rows, self._pad(rows, min(n for n in self._lengths if n >= needed))

    def _pad(self, rows: Sequence[Row], length: int) -> PaddedRow:
        tiling = CPU_TILING if self.placement.on_cpu else ACCELERATOR_TILING
        return self.placement.stack(
            [pad_row(row, length, self._trunk_capacity, *tiling) for row in rows]
        )

    def _zeros(self) -> Any:
        make = self.placement.map_lanes(
            empty_totals, self.config, self._trunk_capacity, axes=(None, 0)
        )
        return make(self.trainable, self.placement.stack([np.float32(0)] * self.placement.lanes))

    def _compile(self, fixed: tuple[Any, ...], trunk: Array, totals: Any) -> None:
        """Every row length at once, so that no later step stalls on its first short row."""
        if (shapes := (jax.tree.structure(fixed[0]), trunk.shape)) not in self._compiled:
            self._compiled.add(shapes)
            for length in self._lengths:
                padded = self._pad([_BLANK] * self.placement.lanes, length)
                self._push.lower(self.weights, padded, trunk).compile()
                self._add_gradient.lower(*fixed, padded, trunk, totals).compile()


(_BLANK,) = pack(episode_sequences([Sample([0], [0], [0.0])], [0.0], weight=0.0), 64)


def _initial_state(adam: Adam, trainable: Weights) -> Any:
    return adam.transform().init(trainable)


def _interpolate(old: Weights, new: Weights, share: Array) -> Weights:
    return jax.tree.map(lambda start, end: start + share * (end - start), old, new)


def apply_update(
    adam: Adam, trainable: Weights, state: Any, gradient: Weights, learning_rate: Array
) -> tuple[Weights, Any, Array, Array]:
    """The old weights are not donated: the sampler may still be using them."""
    updates, state = adam.transform().update(gradient, state, trainable)
    trainable = jax.tree.map(lambda old, update: old - learning_rate * update, trainable, updates)
    norm = optax.tree.norm(gradient)
    return trainable, state, norm, jnp.isfinite(norm + optax.tree.norm(trainable))

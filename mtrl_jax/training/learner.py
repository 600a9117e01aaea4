"""Gradients of an objective on a batch, and the optimizer's steps. It knows no algorithm."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mtrl_jax.algorithms.batch import Batch
from mtrl_jax.algorithms.losses import Loss
from mtrl_jax.algorithms.objective import Objective
from mtrl_jax.algorithms.sequences import count_tokens, cut_to_needed
from mtrl_jax.algorithms.tokens import Tokens
from mtrl_jax.algorithms.update_bound import fit_to_bound, token_kl
from mtrl_jax.errors import UserError, describe
from mtrl_jax.model.transformer import Weights
from mtrl_jax.records import Metrics
from mtrl_jax.training import device_check
from mtrl_jax.training.policy import Policy
from mtrl_jax.training.rows import RowLoss

WATCHED_TOKENS, WATCHED_EPISODES = 2048, (8, 32)
"""An update's KL is measured on about this many sampled tokens, in so many episodes."""
NEGLIGIBLE_SHARE = 0.04
"""Of the KL trust region, for the rounding by which sampler and learner differ."""
NO_REFERENCE = "This objective needs a reference: Learner(..., reference=policy)."
_COUNTS = ("tokens_computed", "train_tokens", "update_skipped")


class Learner:
    """Trains a policy's adapter, or without one all its weights, with any optax optimizer.

    `policy` is always the latest. `reference` is for `kl_coef` and `Tokens.reference_logprobs`.
    """

    def __init__(
        self,
        policy: Policy,
        optimizer: optax.GradientTransformation,
        *,
        reference: Policy | None = None,
    ) -> None:
        self.policy, self.optimizer, self.reference = policy, optimizer, reference
        policy.check_device(device_check.check_gradient)
        self._jit = policy.model.placement.jit
        self.optimizer_state = self._jit(_initial_state, optimizer)(policy.trainable)
        self.last_fit = 0.0, 0.0
        """The share and the KL of the last bounded update, from which the next one starts."""

    @property
    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {"weights": self.policy.trainable, "optimizer": self.optimizer_state}

    def restore(self, state: dict[str, Any], version: int = 0) -> None:
        self.policy = replace(self.policy.with_weights(state["weights"]), version=version)
        self.optimizer_state = state["optimizer"]

    def step(
        self,
        batch: Batch,
        objective: Objective | str | Loss = "ppo",
        *,
        updates: int = 1,
        scale: float = 1.0,
        max_kl: float = 0.0,
        sampled_by_policy: bool = False,
    ) -> Metrics:
        """Learn from a batch in `updates` optimizer steps, each on a part of its groups.

        Each step is multiplied by `scale`, then shortened to `max_kl` a token if that is above 0.
        One with nothing to learn from, or that is not finite, changes nothing. `sampled_by_policy`
        says that this learner's policies sampled the batch, at their temperature. The recorded
        log-probs can then save a forward pass.
        """
        if updates < 1:
            raise UserError(f"updates should be 1 or more, not {updates}.")
        objective, first = _as_objective(objective), self.policy
        parts = [self._with_reference(part, objective) for part in batch.split(updates)]
        if keeps_old := updates > 1 and objective.reads("old_logprobs"):
            parts = [part.with_tokens(old_logprobs=first.score(part)[0]) for part in parts]
        results = []
        for part in islice(cycle(parts), updates):
            gradient, metrics = self._gradient(part, objective, keeps_old)
            metrics |= {"grad_norm": 0.0, "update_skipped": int(not np.isfinite(metrics["loss"]))}
            before, fit = self.policy, (0.0, 0.0)
            if metrics["tokens_computed"] and not metrics["update_skipped"]:
                metrics |= self._apply(gradient, scale, owns_gradient=True)
            del gradient
            if max_kl:
                if self.policy is not before:
                    agrees = metrics["logprob_gap"] ** 2 < NEGLIGIBLE_SHARE * max_kl
                    is_sampler = sampled_by_policy and agrees and before is first
                    fit = self._shorten(before, batch, max_kl, is_sampler)
                metrics["update_scale"], metrics["update_kl"] = self.last_fit = fit
            results.append(metrics)
        self.policy = replace(self.policy, version=first.version + 1)
        return _combined(results)

    def gradient(
        self, batch: Batch, objective: Objective | str | Loss = "ppo"
    ) -> tuple[Weights, Metrics]:
        """The gradient, which is shaped like `policy.trainable`, and the loss with its metrics."""
        objective = _as_objective(objective)
        return self._gradient(self._with_reference(batch, objective), objective, keeps_old=False)

    def apply(self, gradient: Weights, scale: float = 1.0) -> Metrics:
        """One optimizer step, multiplied by `scale`. If it is not finite, nothing changes.

        Without an adapter it uses up the optimizer's earlier `state`, whose memory it needs.
        """
        return self._apply(gradient, scale, owns_gradient=False)

    def _apply(self, gradient: Weights, scale: float, owns_gradient: bool) -> Metrics:
        inputs = self.policy.trainable, self.optimizer_state, gradient, np.float32(scale)
        donate: tuple[int, ...] = ()
        if "lora" not in self.policy.weights:
            # A whole model's step overwrites the state, so it must be known to be finite first.
            norm, is_finite = self._jit(check_update, self.optimizer)(*inputs)
            if not is_finite:
                return {"grad_norm": float(norm), "update_skipped": 1}
            donate = (1, 2) if owns_gradient else (1,)
        update = self._jit(apply_update, self.optimizer, donate=donate)
        trainable, state, (norm, is_finite) = update(*inputs)
        if donate:
            self.optimizer_state = state  # at once, since the former is gone
        if is_finite:
            self.policy, self.optimizer_state = self.policy.with_weights(trainable), state
        return {"grad_norm": float(norm), "update_skipped": int(not is_finite)}

    def _with_reference(self, batch: Batch, objective: Objective) -> Batch:
        if not (batch.samples and objective.reads("reference_logprobs")):
            return batch
        if not self.reference:
            if objective.kl_coef:
                raise UserError(NO_REFERENCE)
            return replace(batch, tokens=batch.tokens.replace(reference_logprobs=None))
        reference = replace(self.reference, temperature=self.policy.temperature)
        return batch.with_tokens(reference_logprobs=reference.score(batch)[0])

    def _gradient(
        self, batch: Batch, objective: Objective, keeps_old: bool
    ) -> tuple[Weights, Metrics]:
        tokens, with_entropy = batch.tokens, objective.reads("entropies")
        if not (objective.is_of_batch and batch.samples):
            needed, tokens = objective.can_teach(tokens), tokens.replace(columns={})
            return self._backward(batch, needed, with_entropy, objective, tokens)
        # An episode spans rows. So the loss is differentiated on the whole batch's scores first,
        # and each row then passes its tokens' derivatives back through the model.
        logprobs, entropies = self.policy.score(batch, with_entropy)
        tokens = tokens if keeps_old else tokens.replace(old_logprobs=logprobs)
        metrics, by_logprob, by_entropy = _derivatives(objective, logprobs, entropies, tokens)
        tokens = tokens.replace(columns={"by_logprob": by_logprob, "by_entropy": by_entropy})
        needed = (by_logprob != 0) | (by_entropy != 0)
        gradient, counts = self._backward(batch, needed, with_entropy, _chain_rule, tokens)
        return gradient, counts | metrics

    def _backward(
        self, batch: Batch, needed: np.ndarray, with_entropy: bool, loss: RowLoss, tokens: Tokens
    ) -> tuple[Weights, Metrics]:
        policy = self.policy
        sequences = cut_to_needed(batch.sequences, needed)
        gradient, metrics = policy.passes.backward(
            policy.weights, sequences, policy.temperature, with_entropy, loss, tokens
        )
        return gradient, metrics | {"train_tokens": count_tokens(sequences)}

    def _shorten(
        self, before: Policy, batch: Batch, max_kl: float, is_sampler: bool
    ) -> tuple[float, float]:
        """Go back toward `before` until the KL is within the bound. Returns share and KL."""
        # Groups without a gradient count too: an update can harm the tasks that it did not teach.
        episodes = WATCHED_TOKENS * len(batch.samples) // max(len(batch.tokens.episode), 1)
        watched, full = batch.across_groups(int(np.clip(episodes, *WATCHED_EPISODES))), self.policy
        versions = {sample.version for samples in watched.samples for sample in samples}
        is_on_policy = is_sampler and versions == {before.version}
        old = watched.tokens.sampling_logprobs if is_on_policy else before.score(watched)[0]

        def at(share: float) -> Policy:
            if share == 1:
                return full
            toward = self._jit(_interpolate)(before.trainable, full.trainable, np.float32(share))
            return before.with_weights(toward)

        def kl_at(share: float) -> float:
            return float(token_kl(old, at(share).score(watched)[0]).mean())

        share, kl = fit_to_bound(kl_at, max_kl, self.last_fit)
        self.policy = at(share)
        return share, kl


def apply_update(
    optimizer: optax.GradientTransformation,
    trainable: Weights,
    state: Any,
    gradient: Weights,
    scale: Array,
) -> tuple[Weights, Any, tuple[Array, Array]]:
    """The new weights and state; and the gradient's norm, with whether the step is finite."""
    updates, state = optimizer.update(gradient, state, trainable)
    trainable = optax.apply_updates(trainable, optax.tree.scale(scale, updates))
    norm = optax.tree.norm(gradient)
    return trainable, state, (norm, jnp.isfinite(norm + optax.tree.norm(trainable)))


def check_update(optimizer: optax.GradientTransformation, *inputs: Any) -> tuple[Array, Array]:
    """The last of `apply_update`'s results. It needs no memory for the others."""
    return apply_update(optimizer, *inputs)[2]


def _as_objective(objective: Objective | str | Loss) -> Objective:
    return objective if isinstance(objective, Objective) else Objective(objective)


def _derivatives(
    objective: Objective, logprobs: np.ndarray, entropies: np.ndarray, tokens: Tokens
) -> tuple[Metrics, np.ndarray, np.ndarray]:
    """The loss with its metrics, and its derivatives by each token's log-prob and entropy."""
    count, tokens = len(logprobs), tokens.replace(logprobs=logprobs, entropies=entropies)
    if not objective.is_users_batch_loss:
        compiled = _differentiate_built_in
        tokens = tokens.padded(2 ** (count - 1).bit_length())
    else:
        # Padding would spoil a plain mean in a user's loss, so it is compiled for each length.
        compiled = jax.jit(lambda *arguments: _differentiate(*arguments), static_argnums=0)
    try:
        (loss, metrics), (by_logprob, by_entropy) = jax.device_get(compiled(objective, tokens))
    except (TypeError, ValueError, AttributeError) as error:
        if tokens.reference_logprobs is None and not isinstance(error, UserError):
            message = f"The loss failed with {describe(error)}. Its reference_logprobs were None."
            raise UserError(f"{message} If it reads them: {NO_REFERENCE}") from error
        raise
    measured = {name: float(value) for name, value in (metrics | {"loss": loss}).items()}
    return measured, by_logprob[:count], by_entropy[:count]


def _differentiate(objective: Objective, tokens: Tokens) -> Any:
    def loss_of(logprobs: Array, entropies: Array) -> Any:
        return objective(tokens.replace(logprobs=logprobs, entropies=entropies))

    return jax.value_and_grad(loss_of, (0, 1), has_aux=True)(tokens.logprobs, tokens.entropies)


_differentiate_built_in = jax.jit(_differentiate, static_argnums=0)


def _chain_rule(tokens: Tokens) -> tuple[Array, dict[str, Array]]:
    by_logprob, by_entropy = tokens.columns["by_logprob"], tokens.columns["by_entropy"]
    return (by_logprob * tokens.logprobs + by_entropy * tokens.entropies).sum(), {}


def _combined(updates: Sequence[Metrics]) -> Metrics:
    means = {name: float(np.mean([own[name] for own in updates])) for name in updates[0]}
    counts = {name: sum(own[name] for own in updates) for name in _COUNTS}
    if taken := [own["update_scale"] for own in updates if own.get("update_scale")]:
        means["update_scale"] = float(np.mean(taken))  # a step that was not made was not shortened
    # Only before the first update does the gap compare sampler and learner on the same weights.
    return means | counts | {"logprob_gap": updates[0]["logprob_gap"]}


def _initial_state(optimizer: optax.GradientTransformation, trainable: Weights) -> Any:
    return optimizer.init(trainable)


def _interpolate(old: Weights, new: Weights, share: Array) -> Weights:
    return jax.tree.map(lambda start, end: start + share * (end - start), old, new)

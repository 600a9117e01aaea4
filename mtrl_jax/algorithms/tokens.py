"""The record that a loss is given."""

from collections.abc import Mapping
from typing import Any, Self

import chex
import jax
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike


class Tokens(struct.PyTreeNode):
    """A batch's sampled tokens, episode by episode and turn by turn. Every array is [tokens]."""

    logprobs: Any
    """By the weights that are being trained. Gradients flow through these and `entropies`."""
    entropies: Any
    sampling_logprobs: Any
    """As the sampler recorded them."""
    old_logprobs: Any
    """By the learner, before the batch's first update."""
    reference_logprobs: Any
    """By the reference policy, which in `train` is that of step 0."""
    advantages: Any
    weights: Any
    """Those of `loss_aggregation`: `(weights * losses).sum()` is its mean."""
    episode: Any
    """From 0 to `episodes` - 1."""
    turn: Any
    group: Any
    explored: Any
    """1 where `exploration_coef` applies."""
    columns: Mapping[str, Any]
    """The user's own."""
    episodes: int = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls,
        logprobs: ArrayLike,
        sampling_logprobs: ArrayLike,
        advantages: ArrayLike,
        episode: ArrayLike | None = None,
    ) -> Self:
        """Tokens of one turn each, weighted equally, that the learner itself has just sampled."""
        sampled, advantages = np.float32(sampling_logprobs), np.float32(advantages)  # type: ignore[arg-type]
        zeros = np.zeros(np.shape(sampled), np.int32)
        episode = zeros if episode is None else np.asarray(episode, np.int32)
        logprobs = logprobs if isinstance(logprobs, Array) else np.asarray(logprobs, np.float32)
        chex.assert_rank(sampled, 1)
        chex.assert_equal_shape([logprobs, sampled, advantages, episode])
        return cls(
            logprobs=logprobs,
            entropies=np.float32(zeros),
            sampling_logprobs=sampled,
            old_logprobs=sampled,
            reference_logprobs=sampled,
            advantages=advantages,
            weights=np.full(len(zeros), 1 / max(len(zeros), 1), np.float32),
            episode=episode,
            turn=zeros,
            group=zeros,
            explored=np.float32(zeros),
            columns={},
            episodes=int(episode.max(initial=-1)) + 1,
        )

    def padded(self, length: int) -> Self:
        """With tokens of weight 0 added, which belong to no episode."""
        extra = 0, length - len(self.episode)
        tokens = jax.tree.map(lambda values: np.pad(values, extra), self)
        return tokens.replace(episode=np.pad(self.episode, extra, constant_values=self.episodes))

    def episode_sum(self, values: Array) -> Array:
        """[tokens] -> [episodes]. Index the result by `episode` to give each token its own."""
        chex.assert_equal_shape([values, self.episode])
        return jax.ops.segment_sum(values, self.episode, self.episodes)

    def episode_mean(self, values: Array) -> Array:
        """[tokens] -> [episodes]."""
        return self.episode_sum(values) / self.episode_sum(jax.numpy.ones(len(self.episode)))

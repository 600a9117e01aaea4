"""A quick check that an accelerator computes what the textbook formulas give.

A compiler or a kernel can be wrong for one model's shapes and say nothing, and training on such
numbers only looks like slow learning. So each job first compares a few tokens with `reference`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mtrl_jax.algorithms.batch import Batch
from mtrl_jax.algorithms.tokens import Tokens
from mtrl_jax.errors import RunError
from mtrl_jax.model import runtime
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.loading import Model
from mtrl_jax.model.reference import reference_logits
from mtrl_jax.model.transformer import Weights, split_trainable
from mtrl_jax.records import Sample, Sampling
from mtrl_jax.sampling.decoder import Decoder
from mtrl_jax.sampling.request import Request
from mtrl_jax.training.passes import Passes

SHARED_TOKENS, REPLY_TOKENS, REPLIES = 136, 20, 2
"""The shared tokens fill more than a page of the cache, and the learner's rows hang below them."""
ROW_TOKENS = 32
LOGPROB_TOLERANCE = {"float32": 0.01, "bfloat16": 0.25}
"""For the mean difference, in nats. In bfloat16, three small real models gave 0.02 to 0.05."""
GRADIENT_TOLERANCE = {"float32": 0.02, "bfloat16": 0.3}
"""For the norm of the difference, as a share of the gradient's. Those models gave 2% to 5%."""


def is_needed() -> bool:
    """A CPU is what the tests run on."""
    return not runtime.on_cpu()


def check_sampler(model: Model, weights: Weights, decoder: Decoder) -> None:
    shared = min(SHARED_TOKENS, decoder.capacity // 4)
    prompts = [tokens[: shared - 1] + tokens[-1:] for tokens in _sequences(model.config)]
    reply = Sampling(min(REPLY_TOKENS, shared))
    requests = [Request(prompt, reply, seed) for seed, prompt in enumerate(prompts)]
    while running := [request for request in requests if not request.done]:
        decoder.step(running)
    _compare_logprobs(model, weights, "sampler", [request.sample() for request in requests])


def check_scores(model: Model, weights: Weights, passes: Passes) -> None:
    batch = _batch(model.config)
    scores = _small(passes).forward(weights, batch.sequences, 1.0, with_entropy=False)
    samples = [
        Sample(sample.prompt_ids, sample.ids, logprobs)
        for (sample,), logprobs in zip(batch.samples, scores[0].reshape(REPLIES, -1), strict=True)
    ]
    _compare_logprobs(model, weights, "learner", samples)


def check_gradient(model: Model, weights: Weights, passes: Passes) -> None:
    batch, jit = _batch(model.config), model.placement.jit
    gradient, _ = _small(passes).backward(
        weights, batch.sequences, 1.0, False, _sum_of_logprobs, batch.tokens
    )
    sequences = np.array(_sequences(model.config), np.int32)
    error, norm = jit(_gradient_error, model.config)(*split_trainable(weights), sequences, gradient)
    if not error <= GRADIENT_TOLERANCE[model.config.dtype] * norm:
        raise RunError(_message(f"learner's gradient is off by {error / norm:.0%}"))


def _compare_logprobs(model: Model, weights: Weights, part: str, samples: list[Sample]) -> None:
    gaps = []
    for sample in samples:
        tokens = np.array([*sample.prompt_ids, *sample.ids], np.int32)
        expected = model.placement.jit(_logprobs, model.config)(weights, tokens)
        gaps.append(np.abs(np.asarray(expected)[-len(sample.ids) :] - sample.logprobs))
    if not (gap := np.mean(gaps)) <= LOGPROB_TOLERANCE[model.config.dtype]:
        raise RunError(_message(f"{part}'s log-probs are off by {gap:.2g} on average"))


def _message(finding: str) -> str:
    return (
        f"On this device ({runtime.hardware()}, JAX {jax.__version__}), the {finding}, compared "
        "with a plain computation of the same model. The compiler or a kernel is at fault, so the "
        "job stops. Try kernels=xla, compute_dtype=float32, or another version of JAX."
    )


def _sequences(config: ModelConfig) -> list[list[int]]:
    """They share their start, and no two have the same token anywhere after it."""
    rng = np.random.default_rng(0)
    shared = rng.integers(config.token_count, size=SHARED_TOKENS).tolist()
    reply = rng.integers(config.token_count, size=REPLY_TOKENS)
    return [shared + ((reply + n) % config.token_count).tolist() for n in range(REPLIES)]


def _batch(config: ModelConfig) -> Batch:
    return Batch.of_samples(
        [
            [Sample(tokens[:SHARED_TOKENS], tokens[SHARED_TOKENS:], [0.0] * REPLY_TOKENS)]
            for tokens in _sequences(config)
        ]
    )


def _small(passes: Passes) -> Passes:
    """Short rows, so that few tokens have a shared prefix, padded to a shape that training uses."""
    small = Passes(passes.config, passes.placement, ROW_TOKENS)
    small.lengths, small.smallest_prefix = passes.lengths[:1], passes.smallest_prefix
    return small


def _sum_of_logprobs(tokens: Tokens) -> tuple[Array, dict[str, Array]]:
    return jnp.where(tokens.weights != 0, tokens.logprobs, 0).sum(), {}


def _logprobs(config: ModelConfig, weights: Weights, tokens: Array) -> Array:
    logprobs = jax.nn.log_softmax(reference_logits(config, weights, tokens[:-1]))
    return logprobs[jnp.arange(len(logprobs)), tokens[1:]]


def _gradient_error(
    config: ModelConfig, trainable: Weights, frozen: Weights, sequences: Array, gradient: Weights
) -> Any:
    """The norm of `gradient`'s difference from the reference's, and the norm of the latter."""

    def total(trainable: Weights) -> Array:
        @jax.checkpoint
        def of_sequence(tokens: Array) -> Array:
            return _logprobs(config, trainable | frozen, tokens)[-REPLY_TOKENS:].sum()

        return jax.lax.map(of_sequence, sequences).sum()

    expected = jax.grad(total)(trainable)
    return optax.tree.norm(optax.tree.sub(gradient, expected)), optax.tree.norm(expected)

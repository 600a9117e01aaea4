"""How often the sampler and the learner send a token to different experts, and what that costs.

python experiments/routing.py [MODEL]

It samples 32 tokens for each of 16 refund tickets, and scores the same tokens in the learner.
"""

import sys

import flax.linen as nn
import jax
import numpy as np

from mtrl_jax import load_environment, load_policy
from mtrl_jax.records import Sampling
from mtrl_jax.sampling.decoder import Decoder
from mtrl_jax.sampling.page_cache import Span
from mtrl_jax.sampling.request import Request

TICKETS, TOKENS = 16, 32
scores_by_layer = []


def watch_routers(call, arguments, keywords, context):
    scores = call(*arguments, **keywords)
    if context.module.name == "router" and not context.module.is_initializing():
        jax.debug.callback(lambda own: scores_by_layer.append(np.array(own)), scores, ordered=True)
    return scores


def latest_routes(config):
    """Of the last pass through the model: [tokens, layers, active], each token's in order."""
    jax.effects_barrier()
    scores = np.stack(scores_by_layer[-config.layers :], axis=1)
    return np.sort(np.argsort(-scores)[..., : config.experts.active])


def slots_of(cache, prefix):
    """Of each of a cached sequence's tokens."""
    if not prefix.length:
        return []
    return slots_of(cache, prefix.page.parent) + cache.slots([Span(prefix.page, 0, prefix.used)])


def measure(name, dtype):
    policy = load_policy(
        name, compute_dtype=dtype, max_sequence_length=4096, micro_batch_tokens=256
    )
    config, tasks = policy.model.config, load_environment("refund").all_tasks[:TICKETS]
    prompts = [policy.encode([{"role": "user", "content": task.prompt}]) for task in tasks]
    requests = [Request(prompt, Sampling(TOKENS), seed) for seed, prompt in enumerate(prompts)]
    decoder, by_slot = Decoder(config, 4096, policy.model.placement), {}
    decoder.load(policy.weights, 0)
    launch, passes = decoder.runner.launch, []
    decoder.runner.launch = lambda *inputs: (passes.append(inputs[0]), launch(*inputs))[1]
    while waiting := [request for request in requests if not request.done]:
        decoder.step(waiting)
        decoder.wait()
        routes, slots = latest_routes(config), passes[-1].slots[0].tolist()
        by_slot |= dict(zip(slots, routes, strict=True))
    differs, gaps = [], []
    for request in requests:
        gaps.append(np.abs(policy.logprobs([request.tokens])[0][-TOKENS:] - request.logprobs))
        sampled = np.stack([by_slot[slot] for slot in slots_of(decoder.cache, request.cached)])
        differs.append((sampled != latest_routes(config)[: len(sampled)]).any(-1)[-TOKENS:])
    differs, gaps = np.concatenate(differs), np.concatenate(gaps)
    return {
        "routes that differ, %": 100 * differs.mean(),
        "tokens with one in any layer, %": 100 * differs.any(1).mean(),
        "mean log-prob gap": gaps.mean(),
        "largest gap": gaps.max(),
    }


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "ibm-granite/granite-3.1-1b-a400m-instruct"
    for dtype in ("bfloat16", "float32"):
        with nn.intercept_methods(watch_routers):
            print(dtype, {key: f"{value:.2g}" for key, value in measure(name, dtype).items()})

"""Run by test_architectures.py on four CPU devices: a sharded training step, and its exports.

python sharded_family.py MODEL LORA_RANK
"""

import asyncio
import sys
from contextlib import closing

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from on_devices import few_shapes

from mtrl_jax import Batch, Learner, load_policy
from mtrl_jax.records import Sampling
from mtrl_jax.sampling.sampler import BatchingSampler

TOKENS = [(7 * index * index + 3) % 251 for index in range(100)]


def open_policy(folder, rank, **keys):
    sizes = {"micro_batch_tokens": 64, "max_sequence_length": 256, "compute_dtype": "float32"}
    policy = load_policy(folder, lora_rank=rank, **sizes, **keys)
    policy.passes.lengths, policy.passes.smallest_prefix = [64], 128
    return policy


async def speak(sampler):
    turns = (sampler.generate([*TOKENS[:70], n % 2], Sampling(12), n) for n in range(4))
    return await asyncio.gather(*turns)


if __name__ == "__main__":
    few_shapes(setattr)
    policy = open_policy(sys.argv[1], int(sys.argv[2]), parallelism="sharded")
    assert jax.local_device_count() == 4
    for path, array in flatten_dict(policy.weights["params"]).items():
        if "experts" in path:
            assert array.addressable_data(0).shape[1] * 4 == array.shape[1]
    with closing(
        BatchingSampler(policy.model.config, (), 256, policy.model.placement, 4)
    ) as sampler:
        sampler.start(policy.weights)
        samples = asyncio.run(speak(sampler))
    batch = Batch.of_samples([[sample] for sample in samples])
    learner = Learner(policy, optax.adam(0.01))
    gradient, metrics = learner.gradient(batch.with_advantages(np.ones(48)), "importance_sampling")
    assert metrics["logprob_gap"] < 1e-4
    learner.apply(gradient)
    learner.policy.save("export")
    learner.policy.save("merged", merge=True)
    np.savez(
        "results.npz",
        before=policy.logprobs([TOKENS])[0],
        after=learner.policy.logprobs([TOKENS])[0],
        episodes=[[*sample.prompt_ids, *sample.ids] for sample in samples],
        token_count=policy.model.config.token_count,
        weight=batch.tokens.weights[0],
    )
    policy.with_weights(jax.tree.map(np.add, policy.trainable, gradient)).save("plus_gradient")

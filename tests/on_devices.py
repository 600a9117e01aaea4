"""Run by test_devices.py, in processes that have several CPU devices.

python on_devices.py OUT [COORDINATOR PROCESS_ID]
"""

import asyncio
import faulthandler
import os
import sys
from contextlib import closing
from itertools import repeat
from pathlib import Path

import jax
import numpy as np
from random_models import SMALL, SMALL_SHAPES, as_batch, flat, random_episodes, random_learner

from mtrl_jax.model import hosts
from mtrl_jax.model.placement import Placement
from mtrl_jax.records import Sampling
from mtrl_jax.runs.checkpoints import Checkpoints
from mtrl_jax.sampling import decoder
from mtrl_jax.sampling.sampler import BatchingSampler


def exercise(placement):
    """A learner after one step, its gradients, and samples from the weights that it began with."""
    learner = random_learner(SMALL, 64, placement)
    batch = as_batch(random_episodes(0) + random_episodes(1))
    gradient = [learner.gradient(batch, loss)[0] for loss in ("ppo", "gspo")]

    async def speak(sampler):
        turns = (sampler.generate([1, 2, n], Sampling(5), n, episode=n) for n in range(8))
        return [sample.logprobs for sample in await asyncio.gather(*turns)]

    with closing(BatchingSampler(SMALL, (), 256, placement, 4)) as sampler:
        sampler.start(learner.policy.weights)
        logprobs = asyncio.run(speak(sampler))
        if placement.lanes > 1:
            load_in_all_lanes_at_once(sampler, learner.policy.weights)
    assert all(each.counts["computed"] for each in sampler.decoders)
    learner.step(batch, updates=2, scale=0.01, max_kl=0.01)
    return learner, flat(gradient), np.array(logprobs)


def load_in_all_lanes_at_once(sampler, weights):
    """New arrays each time, and threads that switch often, so that a race between lanes shows."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for version in range(200):
            sampler.publish(jax.tree.map(np.array, weights), version)
            list(sampler._worker.map(sampler._step, range(len(sampler.decoders)), repeat([])))
    finally:
        sys.setswitchinterval(interval)


def few_shapes(set_attribute):
    set_attribute(decoder, "CPU_SHAPES", SMALL_SHAPES["cpu"])
    set_attribute(decoder, "ACCELERATOR_SHAPES", SMALL_SHAPES["accelerator"])


if __name__ == "__main__":
    faulthandler.dump_traceback_later(240, exit=True)
    # An ordinary exit would wait for the other process, which is waiting for this one.
    sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(1))
    out = Path(sys.argv[1])
    few_shapes(setattr)
    if sys.argv[2:]:
        hosts.join(sys.argv[2], 2, int(sys.argv[3]))
    for step, sharded in enumerate((False, True)):
        learner, gradient, logprobs = exercise(Placement.local(sharded))
        Checkpoints(out).save(step, **learner.state)
        moment = learner.optimizer_state[1].mu["lora"]["layers"]["q_proj"]["B"]
        for array in (moment, learner.policy.weights["params"]["layers"]["down_proj"]["weight"]):
            assert (
                array.addressable_data(0).size * (jax.local_device_count() if sharded else 1)
                == array.size
            )
        if hosts.is_leader():
            np.savez(
                out / f"{step}.npz",
                gradient=gradient,
                logprobs=logprobs,
                weights=flat(learner.policy.trainable),
            )

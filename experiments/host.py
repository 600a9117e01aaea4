"""How fast the host alone samples, with the device stubbed out: python experiments/host.py

All that a collector does is timed: the agent, the tool, the chat template, the scheduler, the
drafter and the layout of each pass, in an accelerator's shapes. The stub's replies are random, so
no two rollouts coincide, and no draft saves a pass.
"""

import gc
import json
import time
import tracemalloc
from contextlib import closing
from dataclasses import replace

import numpy as np
from workload import MODEL, W, chat_format

from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.model import runtime
from mtrl_jax.model.hub import find_model
from mtrl_jax.model.huggingface import load_config
from mtrl_jax.model.placement import Placement
from mtrl_jax.recipe import Recipe
from mtrl_jax.rollouts.collector import Collector
from mtrl_jax.rollouts.responders import ModelResponder
from mtrl_jax.sampling import decoder
from mtrl_jax.sampling.sampler import BatchingSampler

CACHE_TOKENS, WINDOW = 262_144, 8192
ONE_TURN = replace(W, turns=1, reply_tokens=128, tasks=32)
FIFTY_TURNS = replace(W, turns=50, tasks=8)


class StubRunner:
    def __init__(self, config, placement, shapes, pages, states):
        self.page_count, self._rng = pages, np.random.default_rng(0)

    def load(self, weights):
        pass

    def grow_to(self, pages):
        pass

    def launch(self, inputs, draws):
        drawn = np.zeros((len(inputs.slots), 3, len(draws.distributions) if draws else 0))
        drawn[:, 0] = self._rng.integers(1000, 40_000, size=drawn[:, 0].shape)
        return drawn


def play(work, chat, config):
    """The episodes of one step, and the seconds that they took."""
    env, agent = work.environment(chat)
    recipe = Recipe().updated(
        env=env,
        sampling_max_tokens=work.reply_tokens,
        max_turns=work.turns,
        rollout_max_concurrency=work.rollouts,
    )
    sampler = BatchingSampler(config, (), CACHE_TOKENS, Placement.local(), recipe.draft_tokens)
    sampler.publish({"params": {}}, 0)
    responder = ModelResponder(chat, sampler, WINDOW)
    with (
        closing(sampler),
        runtime.frozen_heap(),  # as on an accelerator
        Collector(recipe, Mixture.of_prompts(recipe), responder, agent, sampler) as collector,
    ):
        started = time.perf_counter()
        groups = collector.collect(collector.tasks("train"), work.group_size)
        seconds = time.perf_counter() - started
    assert sampler.counts["sampled"] == work.sampled_tokens
    return groups, seconds


def megabytes(work, *model):
    """What the episodes hold afterwards, and the most that was in use."""
    tracemalloc.start()
    groups, _ = play(work, *model)
    gc.collect()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {"held": round(held / 1e6, 1), "peak": round(peak / 1e6, 1)}


if __name__ == "__main__":
    decoder.ModelRunner, decoder.CPU_SHAPES = StubRunner, decoder.ACCELERATOR_SHAPES
    model = chat_format(), load_config(find_model(MODEL)[0])
    results = {}
    for name, work in {"256 rollouts of one turn": ONE_TURN, "64 of 50 turns": FIFTY_TURNS}.items():
        seconds = np.median([play(work, *model)[1] for _ in range(3)])
        results[name] = {"sampled tokens a second": round(work.sampled_tokens / seconds)}
    for turns in (5, 50):
        results[f"MB for 64 of {turns} turns"] = megabytes(
            replace(FIFTY_TURNS, turns=turns), *model
        )
    print(json.dumps(results, indent=1))

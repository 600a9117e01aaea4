"""Tokens that a step computes with and without sharing: python experiments/sharing.py

The learner's counts come from the real packer. They are the same on any hardware.
"""

import numpy as np
import workload as w

from mtrl_jax.core.packing import all_rows, pack
from mtrl_jax.core.prefix_tree import sort_key, tree_size
from mtrl_jax.core.sequences import episode_sequences
from mtrl_jax.records import Sample

# Shared prompt, task, turns, reply and tool result.
SHAPES = {
    "W": (w.SHARED_TOKENS, w.TASK_TOKENS, w.TURNS, w.REPLY_TOKENS, w.RESULT_TOKENS),
    "like customer_service": (3350, 50, 6, 60, 60),
}


def episodes(shared, task, turns, reply, result):
    rng = np.random.default_rng(0)

    def tokens(count):
        return rng.integers(49152, size=count).tolist()

    procedure = tokens(shared)
    for prompt in [procedure + tokens(task) for _ in range(w.TASKS)] * w.GROUP_SIZE:
        samples = []
        for _ in range(turns):
            samples.append(Sample(prompt, tokens(reply), [0.0] * reply))
            prompt = [*prompt, *samples[-1].ids, *tokens(result)]
        yield samples


for name, shape in SHAPES.items():
    played = list(episodes(*shape))
    turns = [episode_sequences([turn], [1], 1)[0] for samples in played for turn in samples]
    extended = [episode_sequences(samples, np.ones(len(samples)), 1)[0] for samples in played]
    counts = {
        "each turn alone": sum(len(sequence.tokens) for sequence in turns),
        "with sequence extension": sum(len(sequence.tokens) for sequence in extended),
        "with the prefix tree too": sum(map(len, all_rows(pack(extended, 1024)))),
        "the sampler's cache, when nothing is evicted": tree_size(
            sorted((s.tokens for s in extended), key=sort_key)
        ),
    }
    print(name, counts)

"""Tokens that a step computes with and without sharing: python experiments/sharing.py

The learner's counts come from the real packer. They are the same on any hardware.
"""

import numpy as np
from workload import LIKE_CUSTOMER_SERVICE, W

from mtrl_jax.algorithms.packing import all_rows, pack
from mtrl_jax.algorithms.prefix_tree import sort_key, tree_size
from mtrl_jax.algorithms.sequences import training_sequences
from mtrl_jax.records import Sample

WORKLOADS = {"W": W, "like customer_service": LIKE_CUSTOMER_SERVICE}


def episodes(work):
    rng = np.random.default_rng(0)

    def tokens(count):
        return rng.integers(49152, size=count).tolist()

    procedure = tokens(work.shared_tokens)
    prompts = [procedure + tokens(work.task_tokens) for _ in range(work.tasks)]
    for prompt in prompts * work.group_size:
        samples = []
        for _ in range(work.turns):
            samples.append(Sample(prompt, tokens(work.reply_tokens), [0.0] * work.reply_tokens))
            prompt = [*prompt, *samples[-1].ids, *tokens(work.result_tokens)]
        yield samples


for name, work in WORKLOADS.items():
    played = list(episodes(work))
    turns = training_sequences([[turn] for samples in played for turn in samples])
    extended = training_sequences(played)
    counts = {
        "each turn alone": sum(len(sequence.tokens) for sequence in turns),
        "with sequence extension": sum(len(sequence.tokens) for sequence in extended),
        "with the prefix tree too": sum(map(len, all_rows(pack(extended, 1024)))),
        "the sampler's cache, when nothing is evicted": tree_size(
            sorted((s.tokens for s in extended), key=sort_key)
        ),
    }
    print(name, counts)

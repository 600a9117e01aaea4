"""The demo's control: rewards shuffled within each group, so that they say nothing of the episode.

mtrl train demo advantage_method=experiments/demo_control.py:shuffled
"""

import numpy as np

from mtrl_jax import compute_advantages

rng = np.random.default_rng(0)


def shuffled(rewards, token_counts):
    totals, tokens = np.array(rewards.sum(-1)), np.asarray(token_counts.sum(-1))
    for group, present in zip(totals, tokens > 0, strict=True):
        group[present] = rng.permutation(group[present])
    return compute_advantages("best_of_group", totals[..., None], tokens[..., None])[..., 0]

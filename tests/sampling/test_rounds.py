import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtrl_jax.algorithms.prefix_tree import build_tree, sort_key
from mtrl_jax.sampling.decoder import ACCELERATOR_SHAPES, CPU_SHAPES
from mtrl_jax.sampling.rounds import Tier, plan_rounds

SMALL_TIERS = [Tier(8, 5, [(1, 16), (2, 4)]), Tier(4, 2, [(2, 8)]), Tier(1, 1, [(3, 4), (1, 32)])]


def meetings(rounds, rows, keys):
    """How often each query meets each key that it may see."""
    counts = np.zeros((rows + 1, keys), int)
    for (row, node, position), (_, first, end, expiry) in rounds:
        real = row[row < rows]
        assert len(real) == len(set(real.tolist()))
        node, position = node[..., None], position[..., None]
        visible = (first[:, None] <= node) & (node < end[:, None]) & (position < expiry[:, None])
        tile, query, key = np.nonzero(visible)
        np.add.at(counts, (row[tile, query], first[tile, key]), 1)
    return counts


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([0, 1, 7]))
def test_each_query_meets_each_visible_key_once(seed, window):
    rng, sequences = np.random.default_rng(seed), [np.zeros(0, np.int32)]
    for _ in range(rng.integers(1, 12)):
        parent = sequences[rng.integers(len(sequences))]
        more = rng.integers(3, size=rng.integers(1, 25))
        sequences.append(np.append(parent[: rng.integers(len(parent) + 1)], more))
    tree = build_tree(sorted(sequences[1:], key=sort_key))
    nodes = np.unique(np.concatenate([own[-rng.choice([1, 1, 9]) :] for own in tree.paths]))
    keys = np.arange(len(tree.values))
    expected = (keys <= nodes[:, None]) & (nodes[:, None] < tree.subtree_end)
    if window:
        expected &= tree.depths[nodes, None] - tree.depths < window
    counts = meetings(plan_rounds(tree, nodes, window, SMALL_TIERS, 128), 128, len(keys))
    assert (counts[: len(nodes)] == expected).all()
    assert not counts[len(nodes) :].any()


@pytest.mark.parametrize("shapes", [CPU_SHAPES, ACCELERATOR_SHAPES])
def test_most_scores_are_useful_and_shared_keys_are_read_once_for_a_tile(shapes):
    shared, own, requests = 1000, 1250, 96
    tree = build_tree([np.repeat([0, 1 + n], [shared, own]) for n in range(requests)])
    nodes = np.array([path[-1] for path in tree.paths])
    rounds = plan_rounds(tree, nodes, 0, shapes.tiers, shapes.sizes[-1])
    scores = sum(plan.queries[0].size * plan.keys.shape[-1] for plan in rounds)
    assert requests * (shared + own) > 0.7 * scores
    assert sum(plan.keys[0].size for plan in rounds) < 1.2 * len(tree.values)

"""Which queries meet which cached keys, cut into rounds of a few fixed shapes.

The keys of a step form a tree, and the queries that see a stretch of it are neighbours. A stretch
that many queries see is read once for a wide tile of them, and one that a single query sees is read
for that query alone. So the work follows what is visible, however requests share their prefixes.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtrl_jax.algorithms.packing import pad
from mtrl_jax.algorithms.prefix_tree import PrefixTree


class Tier(NamedTuple):
    width: int
    """Queries in a tile."""
    fewest: int
    """A tile takes the keys that this many of its queries see."""
    shapes: Sequence[tuple[int, int]]
    """A round's possible numbers of tiles, and of keys for each."""


class Round(NamedTuple):
    """Tiles of queries, each with keys of its own. No query stands in it twice."""

    queries: Any
    """[3, tiles, width]: each one's row in the step, node, and position. Padding has node -1."""
    keys: Any
    """[4, tiles, keys]: slot, node, end of its subtree, and the first position that is too late."""

    @property
    def cost(self) -> int:
        """Roughly, on a CPU, where fetching a key takes as long as a dozen queries' scores."""
        _, tiles, width = self.queries.shape
        return tiles * self.keys.shape[-1] * (width + 12)


def plan_rounds(
    tree: PrefixTree, nodes: np.ndarray, window: int, tiers: Sequence[Tier], rows: int
) -> list[Round]:
    """`nodes` are the tree's queries, in order. Its values are slots. Padding gets row `rows`.

    Each tier's width divides that of the one before, and the last is 1.
    """
    every = np.arange(len(tree.values), dtype=np.int32)
    expiry = tree.depths + window if window else np.full_like(every, np.iinfo(np.int32).max)
    keys = np.stack([tree.values, every, tree.subtree_end, expiry]).astype(np.int32)
    keys = np.column_stack([keys, pad(tree.values[:1], 4).astype(np.int32)])  # seen by no query
    queries = np.stack([pad(every[: len(nodes)], rows, rows), pad(nodes, rows, -1)])
    queries = np.vstack([queries, pad(tree.depths[nodes], rows)])
    queries = np.column_stack(
        [queries, np.tile(np.array([[rows], [-1], [0]], np.int32), tiers[0].width)]
    )
    rounds = []
    for (width, _, shapes), lengths, wanted in _keys_by_tile(tree, nodes, window, tiers):
        tiled = queries[:, : (len(lengths) + 1) * width].reshape(3, -1, width).copy()
        tiled[:, -1] = queries[:, -1:]
        for tiles, places in _cut(lengths, shapes):
            rounds.append(Round(tiled[:, tiles], keys.take(wanted[places], axis=1)))
    return rounds


def blank_rounds(tiers: Sequence[Tier], rows: int) -> list[Round]:
    """One of each shape, all padding."""
    return [
        Round(np.full((3, tiles, width), rows, np.int32), np.zeros((4, tiles, keys), np.int32))
        for width, _, own in tiers
        for tiles, keys in own
    ]


def _keys_by_tile(
    tree: PrefixTree, nodes: np.ndarray, window: int, tiers: Sequence[Tier]
) -> Iterator[tuple[Tier, np.ndarray, np.ndarray]]:
    """For each tier, how many keys each tile meets, and their nodes, tile by tile, then -1."""
    starts = np.flatnonzero(np.diff(tree.subtree_end, prepend=-1))
    stops = np.append(starts[1:], len(tree.values))
    nodes = pad(nodes, -(-len(nodes) // tiers[0].width) * tiers[0].width, -1)
    # Of each stretch, each query sees the keys from `first` to before `last`.
    last = np.minimum(stops[:, None], nodes + 1)
    oldest = tree.depths[nodes] - window + 1 if window else np.zeros_like(nodes)
    first = starts[:, None] + np.maximum(oldest - tree.depths[starts, None], 0)
    unmet = (first < last) & (nodes < tree.subtree_end[starts, None])
    for tier in tiers:
        seen = unmet.reshape(len(starts), -1, tier.width)
        tile, stretch = np.nonzero(tier.fewest <= seen.sum(-1).T)
        own = seen[stretch, tile]
        lows = first.reshape(seen.shape)[stretch, tile].min(1, where=own, initial=stops[-1])
        counts = last.reshape(seen.shape)[stretch, tile].max(1, where=own, initial=0) - lows
        seen[stretch, tile] = False
        wanted = np.repeat(lows - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        yield tier, np.bincount(tile, counts).astype(int), np.append(wanted, -1)


def _cut(
    lengths: np.ndarray, shapes: Sequence[tuple[int, int]]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each round's tiles and their places among all tiles' keys. Both are -1 for padding."""
    ends = np.append(lengths.cumsum(), 0)
    left = np.append(lengths, 0)
    overhead = max(tiles * keys for tiles, keys in shapes) / 4
    while left.any():
        longest = np.argsort(-left, kind="stable")[: np.count_nonzero(left)]
        worth = [np.minimum(left[longest[:t]], k).sum() / (t * k + overhead) for t, k in shapes]
        count, size = shapes[int(np.argmax(worth))]
        tiles = pad(longest[:count], count, -1)
        places = (ends - left)[tiles, None] + np.arange(size)
        yield tiles, np.where(places < ends[tiles, None], places, -1)
        left[tiles] = np.maximum(left[tiles] - size, 0)

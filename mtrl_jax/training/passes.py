"""Forward and backward passes over a batch's prefix tree, a row at a time on each device.

Every host is given all the sequences, works on its share of them, and gets the whole result.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtrl_jax.algorithms.packing import (
    TARGETS_PER_TOKEN,
    Row,
    Targets,
    TrainingSequence,
    all_rows,
    pack,
    share_out,
    walk,
)
from mtrl_jax.algorithms.prefix_tree import build_tree
from mtrl_jax.algorithms.tokens import Tokens
from mtrl_jax.errors import UserError
from mtrl_jax.model import hosts
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.kept import Kept
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.streams import Streams, share_by_cost, stream_count
from mtrl_jax.model.transformer import Weights, split_trainable
from mtrl_jax.training.rows import (
    MEANS,
    Gradients,
    PaddedRow,
    RowLoss,
    add_row_gradient,
    empty_totals,
    empty_trunk,
    pad_row,
    pad_targets,
    push_trunk,
    row_scores,
)

CPU_TILING, ACCELERATOR_TILING = (128, 128), (1024, 1024)
"""Queries and keys per attention product: small to stay in cache, large to keep a GPU busy."""
BLANK = Row(0, build_tree([np.zeros(1, np.int32)]), Targets(*np.zeros((3, 0), np.int32)))

Lanes = Sequence[Sequence[Row]]
"""The rows of each of this host's lanes."""
Walk = Iterable[tuple[Row, bool]]
Move = tuple[bool, list[Row], int]
"""Whether the next rows are trunks that are entered, each lane's row, and their padded length."""
MOST_FOR_ONE_STREAM = 0.7


def refuse_known_faults(config: ModelConfig, placement: Placement) -> None:
    """Why an H100 gets these wrong is unknown. docs/models.md says what has been ruled out."""
    if config.is_recurrent and placement.on_gpu:
        raise UserError(
            "A model with recurrent layers, such as Qwen3.5 or 3.6, cannot be trained or give "
            "log-probs of given text on a GPU, where those results have been wrong. It can be "
            "evaluated and served there, and trained on a CPU with JAX_PLATFORMS=cpu."
        )


class Passes:
    def __init__(self, config: ModelConfig, placement: Placement, row_length: int) -> None:
        self.config, self.placement, self.row_length = config, placement, row_length
        self.lengths = [row_length * quarters // 4 for quarters in (2, 3, 4)]
        """Those that rows are padded to."""
        self.trunk_capacity, self.trunk_levels = row_length // 2, 4
        self._streams, self._copy = Streams(), placement.jit(_copy)
        self._compiled: set[Any] = set()
        self._push = placement.map_lanes(push_trunk, config, axes=(None, 0, 0), donate=(2,))

    def forward(
        self,
        weights: Weights,
        sequences: Sequence[TrainingSequence],
        temperature: float,
        with_entropy: bool,
    ) -> np.ndarray:
        """The log-probs and entropies of all of a batch's targets: [2, tokens]."""
        scores = np.zeros((2, sum(len(own.targets.number) for own in sequences)), np.float32)
        score = self.placement.map_lanes(
            row_scores, self.config, with_entropy, axes=(None, None, 0, 0)
        )
        lanes, _ = self._lay_out(sequences)

        def make(trunk: Kept, move: Move) -> Kept:
            entering, rows, length = move
            if entering:
                return self._push(weights, self.pad(rows, length), trunk)
            if any(len(row.targets.number) for row in rows):
                results = score(weights, np.float32(temperature), self.pad(rows, length), trunk)
                by_lane = np.asarray(results).reshape(len(rows), 2, -1)
                for row, own in zip(rows, by_lane, strict=True):
                    scores[:, row.targets.number] = own[:, : len(row.targets.number)]
            return trunk

        trunk = self.empty_trunk()
        for series in self._phases(lanes):
            trunks = [trunk, *(self._copy(trunk) for _ in series[1:])]
            trunk = self._streams.fold(make, series, trunks)[0]
        return hosts.total(scores)

    def backward(
        self,
        weights: Weights,
        sequences: Sequence[TrainingSequence],
        temperature: float,
        with_entropy: bool,
        row_loss: RowLoss,
        tokens: Tokens,
    ) -> tuple[Weights, dict[str, float]]:
        """The gradient of the rows' summed losses, and their metrics."""
        lanes, computed = self._lay_out(sequences)
        add_gradient = self.gradient_step(row_loss, with_entropy)
        trainable, frozen = split_trainable(weights)
        trunk = self.empty_trunk()
        totals = self.empty_totals(trainable, trunk)

        def inputs(rows: Sequence[Row], length: int) -> tuple[Any, ...]:
            targets = self.placement.stack([pad_targets(row, length, tokens) for row in rows])
            return trainable, frozen, np.float32(temperature), self.pad(rows, length), targets

        # Every row length at once, so that no later step stalls on its first short row.
        program = add_gradient, *(stack.shape for stack in jax.tree.leaves(trunk))
        if sequences and program not in self._compiled:
            self._compiled.add(program)
            for length in self.lengths:
                blanks = [BLANK] * self.placement.lanes, length
                self._push.lower(weights, self.pad(*blanks), trunk).compile()
                add_gradient.lower(*inputs(*blanks), trunk, totals).compile()

        def make(state: tuple[Kept, Gradients], move: Move) -> tuple[Kept, Gradients]:
            (trunk, totals), (entering, rows, length) = state, move
            if entering:
                return self._push(weights, self.pad(rows, length), trunk), totals
            ready = inputs(rows, length)
            # Waiting keeps one row's activations alive at a time.
            return trunk, add_gradient(*ready, trunk, jax.block_until_ready(totals))

        for series in self._phases(lanes):
            forks = [(self._copy(trunk), self.empty_totals(trainable, trunk)) for _ in series[1:]]
            (trunk, totals), *forks = self._streams.fold(make, series, [(trunk, totals), *forks])
            while forks:
                totals = self.placement.jit(_add, donate=(0,))(totals, forks.pop()[1])
        gradient, sums = self.placement.total((totals.weights, totals.sums))
        means = {name: float(sums[name]) / max(float(sums["targets"]), 1) for name in MEANS}
        return gradient, means | {"loss": float(sums["loss"]), "tokens_computed": computed}

    def gradient_step(self, row_loss: RowLoss, with_entropy: bool) -> Any:
        axes = None, None, None, 0, 0, 0, 0
        return self.placement.map_lanes(
            add_row_gradient, self.config, row_loss, with_entropy, axes=axes, donate=(6,)
        )

    def pad(self, rows: Sequence[Row], length: int) -> PaddedRow:
        tiling = CPU_TILING if self.placement.on_cpu else ACCELERATOR_TILING
        return self.placement.stack(
            [pad_row(self.config, row, length, self.trunk_capacity, *tiling) for row in rows]
        )

    def empty_trunk(self) -> Kept:
        sizes = self.trunk_capacity, self.trunk_levels
        return self.placement.map_lanes(empty_trunk, self.config, *sizes, axes=(0,))(self._zero)

    def empty_totals(self, trainable: Weights, trunk: Kept) -> Any:
        make = self.placement.map_lanes(empty_totals, axes=(None, 0, 0))
        return make(trainable, trunk, self._zero)

    @property
    def _zero(self) -> Any:
        return self.placement.stack([np.float32(0)] * self.placement.lanes)

    def _lay_out(self, sequences: Sequence[TrainingSequence]) -> tuple[Lanes, int]:
        """This host's rows, and the number of tokens in those of all hosts."""
        refuse_known_faults(self.config, self.placement)
        count = self.placement.lanes
        shares = share_out(sequences, count * jax.process_count()) if sequences else []
        packed = [pack(share, self.row_length) for share in shares]
        lanes = packed[count * jax.process_index() :][:count]
        for row in (row for rows in lanes for row in all_rows(rows)):
            while row.depth > self.trunk_capacity:
                self.trunk_capacity *= 2
            while self.config.is_recurrent and row.level >= self.trunk_levels:
                self.trunk_levels *= 2
        return lanes, sum(len(row) for rows in packed for row in all_rows(rows))

    def _phases(self, lanes: Lanes) -> Iterator[list[list[Move]]]:
        """For each phase, the moves of each stream. Streams start from copies of one trunk."""
        if stream_count(self.placement) == 1:
            yield [list(self._in_step([walk(rows) for rows in lanes]))]
        else:
            for walks in _in_two(lanes[0] if lanes else ()):
                yield [list(self._in_step([own])) for own in walks]

    def _in_step(self, walks: Sequence[Walk]) -> Iterator[Move]:
        """All lanes run the same program, so a lane whose next move differs gets a blank row."""
        queues = [deque(own) for own in walks]
        while any(queues):
            entering = any(queue and queue[0][1] for queue in queues)
            rows = [q.popleft()[0] if q and q[0][1] == entering else BLANK for q in queues]
            needed = max(max(len(row), len(row.targets.source) / TARGETS_PER_TOKEN) for row in rows)
            yield entering, rows, min(length for length in self.lengths if length >= needed)


def _in_two(rows: Sequence[Row]) -> Iterator[list[Walk]]:
    """Phases of one walk or two. It goes down until the subtrees share out about evenly."""
    sizes = [sum(map(len, all_rows([row]))) for row in rows]
    if sizes and max(sizes) <= MOST_FOR_ONE_STREAM * sum(sizes):
        yield [walk(share) for share in share_by_cost(rows, sizes, 2)]
        return
    for row in rows:
        if row.children:
            yield [[(row, True)]]
            yield from _in_two(row.children)
        yield [[(row, False)]]


def _add(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)

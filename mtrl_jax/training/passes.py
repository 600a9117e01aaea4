"""Forward and backward passes over a batch's prefix tree, a row at a time on each device.

Every host is given all the sequences, works on its share of them, and gets the whole result.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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
from mtrl_jax.model import hosts
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.kept import Kept
from mtrl_jax.model.placement import Placement, compile_all
from mtrl_jax.model.streams import Streams, share_by_cost, stream_count
from mtrl_jax.model.transformer import Weights, split_trainable
from mtrl_jax.training import prefix_stack
from mtrl_jax.training.prefix_stack import Place
from mtrl_jax.training.rows import (
    MEANS,
    Gradients,
    PaddedRow,
    RowLoss,
    Tiling,
    add_row_gradient,
    empty_totals,
    pad_row,
    pad_targets,
    score_row,
)

# Small products stay in a CPU's cache, and large ones keep an accelerator busy.
CPU_TILING = Tiling(128, 128, skips_blocks=True)
GPU_TILING = Tiling(1024, 1024, skips_blocks=False)
TPU_TILING = Tiling(1024, 1024, skips_blocks=True)
BLANK = Row(0, build_tree([np.zeros(1, np.int32)]), Targets(*np.zeros((3, 0), np.int32)))
MOST_FOR_ONE_STREAM = 0.7

Lanes = Sequence[Sequence[Row]]
"""The rows of each of this host's lanes."""
Walk = Iterable[tuple[Row, bool]]


class Move(NamedTuple):
    """What all lanes do next."""

    is_entering: bool
    """Whether the rows go forward onto the stack, ahead of the rows beneath them."""
    rows: list[Row]
    """One for each lane."""
    length: int
    prefix_size: int
    """What the rows, and their shared prefixes, are padded to."""


class Backward(NamedTuple):
    """What a stream carries from row to row."""

    stack: Kept
    stack_gradients: Kept
    totals: Gradients


class FirstRows:
    """What the latest scoring left on the bottom of the stack.

    The next gradient usually has the same weights and the same system prompt: after a batch loss
    has scored the batch, and after the last step has measured its KL.
    """

    def __init__(self) -> None:
        self._latest: tuple[list[weakref.ref[Any]], Any, Kept] | None = None

    def remember(self, weights: Weights, move: Move, kept: Kept) -> None:
        if not any(row.depth for row in move.rows):
            self._latest = list(map(weakref.ref, jax.tree.leaves(weights))), self._key(move), kept

    def recall(self, weights: Weights, move: Move) -> Kept | None:
        if self._latest is None:
            return None
        references, key, kept = self._latest
        pairs = zip(references, jax.tree.leaves(weights), strict=False)
        return kept if key == self._key(move) and all(a() is b for a, b in pairs) else None

    @staticmethod
    def _key(move: Move) -> Any:
        return move.length, [(row.depth, row.tree.values.tobytes()) for row in move.rows]


class Passes:
    def __init__(self, config: ModelConfig, placement: Placement, row_length: int) -> None:
        self.config, self.placement, self.row_length = config, placement, row_length
        self.lengths = [row_length * quarters // 4 for quarters in (2, 3, 4)]
        """Those that rows are padded to."""
        # cuDNN skips a prefix's padding, so there one size can serve more depths.
        self.smallest_prefix = 2 * row_length if config.cudnn_head_size else row_length
        """Shared prefixes are padded to this times a power of two."""
        self._streams, self._copy = Streams(), placement.jit(_copy)
        self._compiled: set[Any] = set()
        self._first_rows = FirstRows()
        self._push = self._on_lanes(prefix_stack.push, arguments=3, donate=(0,))
        self._read_top = self._on_lanes(prefix_stack.read_top, arguments=2)
        self._pass_up = self._on_lanes(prefix_stack.pass_up, arguments=3, donate=(0,))

    def forward(
        self,
        weights: Weights,
        sequences: Sequence[TrainingSequence],
        temperature: float,
        with_entropy: bool,
    ) -> np.ndarray:
        """The log-probs and entropies of all of a batch's targets: [2, tokens]."""
        lanes, _ = self._lay_out(sequences)
        score = self.score_step(with_entropy)
        scored: list[tuple[list[Row], jax.Array]] = []

        def make(stack: Kept, move: Move) -> Kept:
            # A row with children was scored when it was entered.
            if not move.is_entering and all(row.children or row is BLANK for row in move.rows):
                return stack
            row, place, prefix = self._inputs(move, stack)
            results, kept = score(weights, np.float32(temperature), row, prefix)
            scored.append((move.rows, jax.block_until_ready(results)))
            if move.is_entering and not with_entropy:
                self._first_rows.remember(weights, move, kept)
            return self._push(stack, place, kept) if move.is_entering else stack

        stack = self._empty_stack(lanes, self._kv_dtype)
        for series in self._phases(lanes):
            stacks = [stack, *(self._copy(stack) for _ in series[1:])]
            stack = self._streams.fold(make, series, stacks)[0]
        scores = np.zeros((2, sum(len(seq.targets.number) for seq in sequences)), np.float32)
        for rows, results in scored:
            for row, of_row in zip(
                rows, np.asarray(results).reshape(len(rows), 2, -1), strict=True
            ):
                scores[:, row.targets.number] = of_row[:, : len(row.targets.number)]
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
        score, add_gradient = self.score_step(False), self.gradient_step(row_loss, with_entropy)
        trainable, frozen = split_trainable(weights)

        def arguments(state: Backward, move: Move) -> tuple[Place, tuple[Any, ...]]:
            row, place, prefix = self._inputs(move, state.stack)
            targets = self.placement.stack([pad_targets(r, move.length, tokens) for r in move.rows])
            from_beneath = self._read_top(state.stack_gradients, place)
            inputs = np.float32(temperature), row, targets, prefix, from_beneath, state.totals
            return place, (trainable, frozen, *inputs)

        def make(state: Backward, move: Move) -> Backward:
            if move.is_entering:
                row, place, prefix = self._inputs(move, state.stack)
                if (kept := self._first_rows.recall(weights, move)) is None:
                    row = row._replace(sources=np.full_like(row.sources, -1))  # no logits yet
                    _, kept = score(weights, np.float32(temperature), row, prefix)
                return state._replace(stack=self._push(state.stack, place, kept))
            place, inputs = arguments(state, move)
            # Waiting keeps one row's activations alive at a time.
            jax.block_until_ready(state.totals)
            totals, by_prefix = add_gradient(*inputs)
            return Backward(
                state.stack, self._pass_up(state.stack_gradients, place, by_prefix), totals
            )

        def start(stack: Kept) -> Backward:
            totals = self.placement.map_lanes(empty_totals, axes=(None, 0))(trainable, self._zero)
            return Backward(stack, self._empty_stack(lanes, "float32"), totals)

        def lower(length: int, prefix_size: int) -> list[Any]:
            move = Move(False, [BLANK] * self.placement.lanes, length, prefix_size)
            row, place, prefix = self._inputs(move, state.stack)
            return [
                add_gradient.lower(*arguments(state, move)[1]),
                score.lower(weights, np.float32(temperature), row, prefix),
                self._push.lower(state.stack, place, self._read_top(state.stack_gradients, place)),
                self._pass_up.lower(state.stack_gradients, place, prefix),
            ]

        state = start(self._empty_stack(lanes, self._kv_dtype))
        self._compile(add_gradient, lanes, lower)
        for series in self._phases(lanes):
            forks = [start(self._copy(state.stack)) for _ in series[1:]]
            state, *forks = self._streams.fold(make, series, [state, *forks])
            while forks:
                added = self.placement.jit(_add, donate=(0,))(state[1:], forks.pop()[1:])
                state = Backward(state.stack, *added)
        gradient, sums = self.placement.total(state.totals)
        sums = jax.device_get(sums)
        means = {name: float(sums[name]) / max(float(sums["targets"]), 1) for name in MEANS}
        return gradient, means | {"loss": float(sums["loss"]), "tokens_computed": computed}

    def score_step(self, with_entropy: bool) -> Any:
        axes = None, None, 0, 0
        return self.placement.map_lanes(score_row, self.config, with_entropy, axes=axes)

    def gradient_step(self, row_loss: RowLoss, with_entropy: bool) -> Any:
        axes = None, None, None, 0, 0, 0, 0, 0
        return self.placement.map_lanes(
            add_row_gradient, self.config, row_loss, with_entropy, axes=axes, donate=(7,)
        )

    def _compile(self, program: Any, lanes: Lanes, lower: Callable[[int, int], list[Any]]) -> None:
        """Every length at once, side by side, so that no later step stalls on a short row."""
        depths = [row.depth for rows in lanes for row in all_rows(rows)]
        if not depths or (program, size := self._prefix_size(max(depths))) in self._compiled:
            return
        self._compiled.add((program, size))
        compile_all(each for length in self.lengths for each in lower(length, size))

    def _inputs(self, move: Move, stack: Kept) -> tuple[PaddedRow, Place, Kept]:
        placement, sizes = self.placement, (move.length, move.prefix_size)
        tiling = CPU_TILING if placement.on_cpu else GPU_TILING if placement.on_gpu else TPU_TILING
        row = placement.stack([pad_row(self.config, row, *sizes, tiling) for row in move.rows])
        place = placement.stack([prefix_stack.place_of(row, move.length) for row in move.rows])
        read = self._on_lanes(prefix_stack.read_prefix, move.prefix_size, arguments=2)
        return row, place, read(stack, place)

    def _empty_stack(self, lanes: Lanes, kv_dtype: str) -> Kept:
        rows = [BLANK, *(row for rows in lanes for row in all_rows(rows))]
        capacity = self._prefix_size(max(row.depth for row in rows))
        levels = (
            _doubled_to(4, max(row.level for row in rows) + 1) if self.config.is_recurrent else 0
        )
        sizes = self.config, capacity, levels, kv_dtype
        return self._on_lanes(prefix_stack.empty_stack, *sizes, arguments=1)(self._zero)

    def _on_lanes(self, function: Any, *static: Any, arguments: int, **options: Any) -> Any:
        """For a function each of whose `arguments` has an entry for each lane."""
        return self.placement.map_lanes(function, *static, axes=(0,) * arguments, **options)

    def _prefix_size(self, depth: int) -> int:
        return _doubled_to(self.smallest_prefix, depth)

    @property
    def _kv_dtype(self) -> str:
        # A CPU's loops are slow on bfloat16, and its stored bits can have no gradient.
        return "float32" if self.placement.on_cpu else self.config.dtype

    @property
    def _zero(self) -> Any:
        return self.placement.stack([np.float32(0)] * self.placement.lanes)

    def _lay_out(self, sequences: Sequence[TrainingSequence]) -> tuple[Lanes, int]:
        """This host's rows, and the number of tokens in those of all hosts."""
        count = self.placement.lanes
        shares = share_out(sequences, count * jax.process_count()) if sequences else []
        packed = [pack(share, self.row_length) for share in shares]
        lanes = packed[count * jax.process_index() :][:count]
        return lanes, sum(len(row) for rows in packed for row in all_rows(rows))

    def _phases(self, lanes: Lanes) -> Iterator[list[list[Move]]]:
        """For each phase, the moves of each stream. Streams start from copies of one stack."""
        if stream_count(self.placement) == 1:
            yield [list(self._in_step([walk(rows) for rows in lanes]))]
        else:
            for walks in _in_two(lanes[0] if lanes else ()):
                yield [list(self._in_step([one_walk])) for one_walk in walks]

    def _in_step(self, walks: Sequence[Walk]) -> Iterator[Move]:
        """All lanes run the same program, so a lane whose next move differs gets a blank row."""
        queues = [deque(one_walk) for one_walk in walks]
        while any(queues):
            entering = any(queue and queue[0][1] for queue in queues)
            rows = [q.popleft()[0] if q and q[0][1] == entering else BLANK for q in queues]
            needed = max(max(len(row), len(row.targets.source) / TARGETS_PER_TOKEN) for row in rows)
            length = min(length for length in self.lengths if length >= needed)
            yield Move(entering, rows, length, self._prefix_size(max(row.depth for row in rows)))


def _doubled_to(size: int, needed: int) -> int:
    while size < needed:
        size *= 2
    return size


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

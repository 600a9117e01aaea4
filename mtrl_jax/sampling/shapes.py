"""The few fixed shapes that a pass is padded to. Each combination is compiled once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shapes:
    token_counts: Sequence[int]
    """The numbers of tokens in a pass."""
    logit_counts: Sequence[int]
    """The numbers of next-token distributions. The last is at least the last of `token_counts`."""
    draw_counts: Sequence[int]
    """The numbers of tokens drawn from those distributions."""
    page_size: int
    tile_queries: int
    """At most this many neighbouring queries read a page together."""
    block_pages: int
    """The pages in one attention product."""
    pass_cost: int
    """What a pass that drafts save is worth, in tokens computed.

    It is about a third of the time of reading the weights, since only the slowest rollout's drafts
    save passes.
    """
    chunk_tokens: int
    """A recurrent layer takes this many tokens of a prompt at once."""
    parallel_states: int
    """And it advances this many states by one token at once."""
    steps: int = 1
    """Tokens that one launch samples in a row, where there are no drafts and no prompts."""
    page_readers: int = 0
    """A page that at most this many queries read is read where it lies, and not gathered."""
    fewest_blocks: int = 0
    """A tile takes this many blocks times a power of four. With 0, it takes those that it needs."""
    has_fixed_rounds: bool = False
    """Whether a recurrent layer takes all the rounds that a pass could need."""
    first_pages: int | None = None
    """The cache starts this small and doubles when it must. Each size is compiled anew."""


CPU_SHAPES = Shapes(
    token_counts=(8, 16, 32, 64, 128, 256),
    logit_counts=(8, 16, 32, 64, 96, 128, 256),
    draw_counts=(256, 2048),
    page_size=16,
    tile_queries=64,
    block_pages=16,
    pass_cost=10,
    chunk_tokens=32,
    parallel_states=4,
    first_pages=512,
)
# An accelerator waits for the host at each turn of a loop whose length varies.
ACCELERATOR_SHAPES = Shapes(
    token_counts=(16, 64, 256, 512, 1024, 2048),
    logit_counts=(16, 64, 256, 2048),
    draw_counts=(4096,),
    page_size=128,
    tile_queries=256,
    block_pages=8,
    pass_cost=96,
    chunk_tokens=64,
    parallel_states=32,
    steps=8,
    page_readers=8,
    fewest_blocks=4,
    has_fixed_rounds=True,
)
HOPPER_SHAPES = replace(
    ACCELERATOR_SHAPES,
    page_size=64,
    tile_queries=16,
    block_pages=1,
    page_readers=0,
    fewest_blocks=0,
)


def padded_size(count: int, sizes: Sequence[int]) -> int:
    return next(size for size in sizes if size >= count)

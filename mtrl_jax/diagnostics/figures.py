"""How curves are drawn, in a report and in a sweep."""

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

COLOURS = (
    *("#2563eb", "#d97706", "#059669", "#dc2626", "#7c3aed"),
    *("#0891b2", "#be185d", "#4b5563", "#65a30d", "#92400e"),
)
MARGIN = 0.05
"""Beyond each end of an axis, so that no line lies under it."""


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def finish_curves(axes: Axes, is_share: bool = False, from_zero: bool = False) -> None:
    """Call this once the curves, which are by step, are drawn."""
    if is_share:
        axes.set_ylim(-MARGIN, 1 + MARGIN)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif from_zero:
        top = axes.dataLim.ymax or 1
        axes.set_ylim(-MARGIN * top, (1 + MARGIN) * top)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.set_xlabel("step", fontsize=8, labelpad=2)
    tidy(axes)


def tidy(axes: Axes) -> None:
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)

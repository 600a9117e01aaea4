"""A sweep's result as a table, sentences and a figure."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mtrl_jax.diagnostics.comparison import FEWEST_SEEDS, MEASURES
from mtrl_jax.diagnostics.figures import MARGIN, colour, finish_curves, tidy

Result = Mapping[str, Any]
KEY = (
    "Figures are of validation tasks. The mean is over the validations after step 0, so it is "
    "higher for a run that learns sooner. Brackets hold 95% intervals, from a bootstrap over the "
    "seeds; that of a success rate is never narrower than its episodes' binomial one. A lead is "
    "over the first row, seed by seed. It is called real, and marked *, by a sign-flip test at a "
    "false discovery rate of 5% over the whole table. That allows for the number of comparisons, "
    "which the brackets do not, so one may exclude 0 and still have no mark."
)


def name_of(row: Result) -> str:
    return ", ".join(f"{key}={value}" for key, value in row["settings"].items()) or "as it is"


def values_of(row: Result) -> str:
    return ", ".join(map(str, row["settings"].values()))


def table(result: Result) -> list[dict[str, str]]:
    is_success = result["measure"] == "success"
    scale, digits, unit = (100, 1, ", %") if is_success else (1, 2, "")

    def number(value: float | None, bounds: Any = (), sign: str = "") -> str:
        between = " to ".join(f"{scale * bound:{sign}.{digits}f}" for bound in bounds or ())
        text = "-" if value is None else f"{scale * value:{sign}.{digits}f}"
        return f"{text} ({between})" if between else text

    def lead(row: Result, name: str) -> str:
        if not (own := row.get("lead", {}).get(name)):
            return "-"
        return number(own["difference"], own["interval"], "+") + " *" * own["is_real"]

    end = ("success_rate", "success_interval") if is_success else ("reward_mean", "reward_interval")
    lines = []
    for row in result["rows"]:
        alarms = Counter(code for own in row["by_seed"] for code in own["alarms"])
        planned = f" of {row['seeds'] + len(row['failures'])}" if row["failures"] else ""
        lines.append(
            {key: str(value) for key, value in row["settings"].items()}
            | {
                "Seeds": f"{row['seeds']}{planned}",
                f"Start{unit}": number(row["start"]),
                f"{result['measure'].title()} at the end{unit}": number(*map(row.get, end)),
                "Lead at the end": lead(row, "end"),
                f"Mean{unit}": number(row["mean"]),
                "Lead in the mean": lead(row, "mean"),
                "Each seed": ", ".join(
                    f"{scale * own['end']:.{0 if is_success else 2}f}" for own in row["by_seed"]
                ),
                "Alarms": ", ".join(f"{code} in {n}" for code, n in sorted(alarms.items())) or "-",
            }
        )
    return lines


def conclusions(result: Result) -> Iterator[str]:
    first, *others = result["rows"]
    if len(constants := {row.get("constant_success_rate") for row in result["rows"]} - {None}) == 1:
        yield f"A constant answer gets {constants.pop():.1%}."
    compared = [row for row in others if row.get("lead")]
    if compared and first["seeds"] < FEWEST_SEEDS:
        yield (
            f"With fewer than {FEWEST_SEEDS} seeds, no difference can be told from chance, and "
            "another seed may well fall outside the brackets."
        )
        compared = []
    for name, where in zip(MEASURES, ("at the end", "in the mean"), strict=True):
        real = [row for row in compared if row["lead"][name]["is_real"]]
        for word, sign in (("Better", 1), ("Worse", -1)):
            if rows := [row for row in real if sign * row["lead"][name]["difference"] > 0]:
                yield f"{word} than {name_of(first)} {where}: {'; '.join(map(name_of, rows))}."
    if alike := [row for row in compared if not any(o["is_real"] for o in row["lead"].values())]:
        yield f"Not told apart from {name_of(first)}: {'; '.join(map(name_of, alike))}."
    for row in result["rows"]:
        for failure in row["failures"]:
            yield f"Left out, {name_of(row)} with seed {failure['seed']}: {failure['error']}"


def markdown(result: Result) -> str:
    def plain(text: str) -> str:
        return "".join(f"\\{c}" if c in "\\`*[]<>|" else c for c in " ".join(text.split()))

    rows = table(result)
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings), *([r.get(h, "") for h in headings] for r in rows)]
    parts = [
        "\n".join(f"| {' | '.join(map(plain, cells))} |" for cells in lines),
        "\n".join(f"- {plain(sentence)}" for sentence in conclusions(result)),
        "![Each setting's mean curve, and each seed's end](figure.png)",
        plain(KEY),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def figure(result: Result) -> Figure:
    rows, measure = result["rows"], result["measure"]
    drawn = Figure((11, max(3.2, 1 + 0.3 * len(rows))), layout="constrained")
    curves, seeds = drawn.subplots(1, 2)
    for index, row in enumerate(rows):
        if ends := [own["end"] for own in row["by_seed"]]:
            curves.plot(row["steps"], row["curve"], color=colour(index), marker=".")
            # Each seed has its own height, so that equal ones all show.
            heights = [index + 0.5 * ((n + 0.5) / len(ends) - 0.5) for n in range(len(ends))]
            seeds.hlines(index, *row[f"{measure}_interval"], color=colour(index), alpha=0.3, lw=6)
            seeds.plot(ends, heights, "o", color=colour(index), markersize=3.5)
    finish_curves(curves, is_share=measure == "success")
    curves.set_title(f"Validation {measure}, mean of the seeds", fontsize=10)
    seeds.set_title("Each seed's end, and the 95% interval", fontsize=10)
    labels = [values_of(row)[-48:] for row in rows]
    seeds.set_yticks(range(len(rows)), labels, parse_math=False)
    seeds.set_ylim(len(rows) - 0.5, -0.5)
    for index, label in enumerate(seeds.get_yticklabels()):
        label.set_color(colour(index))
    if measure == "success":
        seeds.set_xlim(-MARGIN, 1 + MARGIN)
        seeds.xaxis.set_major_formatter(PercentFormatter(1))
    tidy(seeds)
    return drawn

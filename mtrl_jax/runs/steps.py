"""What a run's checkpoints and metrics say together: which steps there are, and which to use."""

from mtrl_jax.errors import UserError
from mtrl_jax.records import Metrics
from mtrl_jax.runs.best import best_step
from mtrl_jax.runs.checkpoints import Checkpoints
from mtrl_jax.runs.folder import RunFolder


def known_metrics(run: RunFolder) -> list[Metrics]:
    """The metrics file's rows, and where it has lost one, the copy in that step's checkpoint."""
    checkpoints = Checkpoints(run.path)
    copies = filter(None, (checkpoints.progress(s).get("metrics") for s in checkpoints.steps()))
    by_step = {row["step"]: row for row in (*copies, *run.metrics())}
    return [by_step[step] for step in sorted(by_step)]


def choose_steps(run: RunFolder, wanted: int | str | None) -> list[int]:
    """The step that is `wanted`, then those that may stand in for it.

    None is the best, or the last where nothing after step 0 was validated.
    """
    if not (steps := Checkpoints(run.path).steps()[::-1]):
        raise UserError(f"{run.path} has no checkpoint yet.")
    rows = known_metrics(run)
    best = best_step(rows, steps)
    if wanted == "last" or (wanted is None and best_step(rows, set(steps) - {0}) is None):
        return steps
    if wanted in ("best", None) and best is not None:
        return [best, *(step for step in steps if step != best)]
    if str(wanted) in map(str, steps):
        return [int(str(wanted))]
    raise UserError(f"{run.path} has no checkpoint '{wanted}'. It has steps {steps[::-1]}.")

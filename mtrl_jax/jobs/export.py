"""The export job: a run's policy, for other programs."""

from pathlib import Path

from mtrl_jax.io.display import Display
from mtrl_jax.io.files import unused_folder
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.training.sources import PolicySource


def export(
    run: str | Path, out: str | Path, *, merge: bool = False, checkpoint: int | str | None = None
) -> Path:
    """Write a PEFT adapter; or a whole model, with `merge` or for a run without LoRA."""
    out = unused_folder(out)
    # How weights are rounded follows the precision of training, and not that of this machine.
    dtype = RunFolder(run).notes().get("compute_dtype")
    source = PolicySource.open(None, run, checkpoint, {"compute_dtype": dtype} if dtype else {})
    policy = source.load(only_to_save=True)
    Display().say(f"Exporting {source.title}.")
    rows = [row for row in RunFolder(run).metrics() if 0 < row["step"] <= source.step]
    if (rows or not source.step) and not any(row["training/grad_norm"] for row in rows):
        Display().say("RL had changed nothing by then. `mtrl report` says why.", "yellow")
    return policy.save(out, merge=merge)

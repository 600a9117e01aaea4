"""Orbax checkpoints of the trainable weights and the optimizer, one folder per step."""

import logging
import os
import re
import shutil
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
from flax.traverse_util import flatten_dict

from mtrl_jax.errors import RunError, UserError, describe
from mtrl_jax.io.files import read_json_object
from mtrl_jax.model.placement import as_global


class Damaged(UserError):
    """A checkpoint cannot be read. An earlier one may be sound."""


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run.absolute() / "checkpoints"

    def steps(self) -> list[int]:
        """Orbax gives a folder its name only when it is complete."""
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def save(self, step: int, weights: Any, optimizer: Any, progress: Any = None) -> None:
        """Returns when the files are written, so that a failure is this step's."""
        state = as_global({"weights": weights, "optimizer": optimizer})
        try:
            # Trained numbers hardly compress, and trying takes four fifths of the time.
            handler = ocp.PyTreeCheckpointHandler(use_compression=False)
            with _without_tracebacks(), ocp.Checkpointer(handler) as checkpointer:
                path = self.folder / str(step)
                checkpointer.save(path, state, force=True, custom_metadata=progress)
        except Exception as error:
            raise RunError(f"Cannot save step {step} in {self.folder}: {_brief(error)}") from error

    def progress(self, step: int) -> dict[str, Any]:
        """What was saved beside the arrays. Nothing, for step 0 and in format 1."""
        try:
            stored = read_json_object(self.folder / str(step) / "_CHECKPOINT_METADATA")
        except UserError:
            return {}
        return stored.get("custom_metadata") or {}

    def restore(self, step: int, **like: Any) -> dict[str, Any]:
        """`weights`, `optimizer` or both, with the shapes and placement of those given."""
        path = self.folder / str(step)
        placement = ocp.checkpoint_utils.construct_restore_args(like)
        request = ocp.args.PyTreeRestore(like, restore_args=placement, partial_restore=True)
        try:
            with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
                # A partial restore would hand back `like` for the names that the checkpoint lacks.
                stored = checkpointer.metadata(path).item_metadata.tree["weights"]
                if _shapes(stored) == _shapes(like["weights"]):
                    return checkpointer.restore(path, request)
        except Exception as error:
            raise Damaged(f"The checkpoint {path} is damaged. {_brief(error)}") from error
        raise UserError(f"The checkpoint {path} belongs to another model or LoRA rank.")

    def restore_first(
        self, steps: Sequence[int], say: Callable[[str], None], **like: Any
    ) -> tuple[int, dict[str, Any]]:
        """The first of `steps` that is sound."""
        for step, following in pairwise(steps):
            try:
                return step, self.restore(step, **like)
            except Damaged as damage:
                say(f"{damage} Trying step {following}.")
        return steps[-1], self.restore(steps[-1], **like)

    def keep(self, steps: Collection[int]) -> None:
        """Delete the others, and what an interrupted save left."""
        for path in sorted(self.folder.glob("*")):
            if path.name.isdecimal() and int(path.name) not in steps:
                # Renamed first: half a deletion must not pass for a checkpoint.
                shutil.rmtree(path.rename(path.with_suffix(".deleting")))
            elif path.suffix == ".deleting" or "orbax-checkpoint-tmp" in path.name:
                shutil.rmtree(path)


def _shapes(tree: Any) -> dict[tuple[str, ...], tuple[int, ...]]:
    return {path: tuple(leaf.shape) for path, leaf in flatten_dict(tree).items()}


def _brief(error: Exception) -> str:
    # TensorStore attaches the system's error number after several long paths.
    if code := re.search(r"os_error_code='(\d+)'", text := describe(error)):
        return f"{os.strerror(int(code[1]))}."
    return text.splitlines()[0][:160]


@contextmanager
def _without_tracebacks() -> Iterator[None]:
    """When a write fails, Orbax logs it, and each other write then finds its event loop closed."""
    report_unraisable = sys.unraisablehook
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]

    def report_others(unraisable: Any) -> None:
        frames = traceback.extract_tb(unraisable.exc_traceback)
        if not (frames and frames[0].name == "call_soon_threadsafe"):
            report_unraisable(unraisable)

    def is_not_of_orbax(record: logging.LogRecord) -> bool:
        frames = traceback.extract_tb(record.exc_info[2]) if record.exc_info else []
        return not any("orbax" in frame.filename for frame in frames)

    sys.unraisablehook = report_others
    for logger in loggers:
        logger.addFilter(is_not_of_orbax)
    yield
    # Not after a failure, whose other writes end later.
    sys.unraisablehook = report_unraisable
    for logger in loggers:
        logger.removeFilter(is_not_of_orbax)

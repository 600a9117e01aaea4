"""Orbax checkpoints of the trainable weights and the optimizer, one folder per step."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from mtrl_jax.errors import RunError, UserError, describe
from mtrl_jax.model.placement import as_global


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run.absolute() / "checkpoints"

    def steps(self) -> list[int]:
        """Orbax gives a folder its name only when it is complete."""
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def save(self, step: int, weights: Any, optimizer: Any) -> None:
        """Returns when the files are written, so that a failure is this step's."""
        state = as_global({"weights": weights, "optimizer": optimizer})
        try:
            with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
                checkpointer.save(self.folder / str(step), state, force=True)
        except Exception as error:
            raise RunError(
                f"Cannot save step {step} in {self.folder}: {describe(error)}"
            ) from error

    def restore(self, step: int, **like: Any) -> dict[str, Any]:
        """`weights`, `optimizer` or both, with the shapes and placement of those given."""
        path = self.folder / str(step)
        placement = ocp.checkpoint_utils.construct_restore_args(like)
        request = ocp.args.PyTreeRestore(like, restore_args=placement, partial_restore=True)
        try:
            with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
                state = checkpointer.restore(path, request)
            if jax.tree.map(jax.numpy.shape, state) != jax.tree.map(jax.numpy.shape, like):
                raise ValueError("it belongs to another model or LoRA rank.")
        except Exception as error:
            raise UserError(f"Cannot read the checkpoint {path}: {describe(error)}") from error
        return state

    def keep(self, steps: Collection[int]) -> None:
        """Delete the others, and what an interrupted save left."""
        for path in sorted(self.folder.glob("*")):
            if path.name.isdecimal() and int(path.name) not in steps:
                # Renamed first: half a deletion must not pass for a checkpoint.
                shutil.rmtree(path.rename(path.with_suffix(".deleting")))
            elif path.suffix == ".deleting" or "orbax-checkpoint-tmp" in path.name:
                shutil.rmtree(path)

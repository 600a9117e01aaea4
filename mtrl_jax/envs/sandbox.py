"""A world for tools that change things: seeded, private to one episode, and always torn down."""

import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from mtrl_jax.envs.environment import World
from mtrl_jax.records import Task


class Sandbox(World):
    """Build the starting state in `set_up`, from `self.task` and `self.rng`.

    Whatever is entered on `self.resources` is released when the episode ends, even if `set_up`
    itself fails halfway.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.resources = ExitStack()
        try:
            self.set_up()
        except BaseException:
            self.close()
            raise

    def set_up(self) -> None:
        pass

    @cached_property
    def folder(self) -> Path:
        """An empty folder that is deleted with the sandbox."""
        return Path(self.resources.enter_context(tempfile.TemporaryDirectory(prefix="mtrl-")))

    def close(self) -> None:
        self.resources.close()

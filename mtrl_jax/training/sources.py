"""Where a policy comes from."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mtrl_jax.errors import UserError
from mtrl_jax.model.identity import changed_parts, describe_base
from mtrl_jax.model.loading import Model
from mtrl_jax.recipe import SCRATCH, Recipe
from mtrl_jax.runs.best import best_step
from mtrl_jax.runs.checkpoints import Checkpoints
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.runs.steps import choose_steps, known_metrics
from mtrl_jax.training.policy import Policy


def load_policy(source: str | Path, *, checkpoint: int | str | None = None, **keys: Any) -> Policy:
    """A model's folder or Hub name, or a run's folder, with recipe `keys` on top of its own.

    A model gets a new adapter, which changes nothing yet. `checkpoint` is as for `evaluate`.
    """
    return PolicySource.at(source, checkpoint, keys, trains=True).load()


@dataclass
class PolicySource:
    """A base model or a step of a run, checked, but with no weights read yet."""

    name: str
    recipe: Recipe
    model: Model
    run: RunFolder | None = None
    steps: Sequence[int] = (0,)
    """The step to use, then those to fall back on if it is damaged."""
    trains: bool = True

    @classmethod
    def open(
        cls,
        model: str | None,
        run: str | Path | None,
        checkpoint: int | str | None,
        keys: dict[str, Any],
        trains: bool = False,
    ) -> "PolicySource":
        if bool(model) == bool(run):
            raise UserError("Give either a model or a run.")
        if not run:
            if checkpoint not in (None, "last"):
                raise UserError("--checkpoint needs --run.")
            recipe = Recipe().updated(**keys | {"model_name_or_path": model})
            recipe = recipe if trains else recipe.updated(lora_rank=0)
            opened = Model.open(recipe)
            return cls(str(model), settle_answer_format(recipe, opened), opened, trains=trains)
        folder = RunFolder(run)
        saved, steps = folder.recipe(), choose_steps(folder, checkpoint)
        recipe = saved.updated(**keys)
        for key in ("lora_rank", "lora_alpha"):
            if getattr(recipe, key) != getattr(saved, key):
                raise UserError(f"{folder.path} was trained with {key}={getattr(saved, key)}.")
        if recipe.answer_format == "auto":
            recipe = recipe.updated(answer_format=saved.answer_format)
        opened = _open_base(recipe, folder)
        _require_same_base(folder, describe_base(opened))
        return cls(folder.path.name, recipe, opened, folder, steps)

    @classmethod
    def at(
        cls, source: str | Path, checkpoint: int | str | None, keys: dict[str, Any], trains: bool
    ) -> "PolicySource":
        is_run = Path(source, "recipe.yaml").expanduser().exists()
        model, run = (None, source) if is_run else (str(source), None)
        return cls.open(model, run, checkpoint, keys, trains)

    @property
    def step(self) -> int:
        return self.steps[0]

    @property
    def title(self) -> str:
        if not self.run:
            return self.name
        is_best = self.step == best_step(
            known_metrics(self.run), Checkpoints(self.run.path).steps()
        )
        return f"{self.name}, step {self.step}" + " (its best on validation)" * is_best

    def load(self, only_to_save: bool = False) -> Policy:
        """Saving a policy with an adapter needs none of the base model in memory."""
        adapter = self.model.new_adapter(self.recipe.seed) if only_to_save else {}
        weights = adapter or self.model.load_weights(self.recipe.seed, self.trains)
        policy = Policy.of(self.model, self.recipe, weights, self.run)
        if not self.run:
            return policy
        step, state = Checkpoints(self.run.path).restore_first(
            self.steps, logging.getLogger(__name__).warning, weights=policy.trainable
        )
        self.steps = [step]
        return replace(policy.with_weights(state["weights"]), version=step)


def open_model(recipe: Recipe, run: RunFolder) -> Model:
    """The base model of a run that starts or resumes. The run records which one it is."""
    model = _open_base(recipe, run)
    base = describe_base(model)
    _require_same_base(run, base)
    if recipe.warm_start_from and not Checkpoints(run.path).steps():
        _require_same_base(RunFolder(recipe.warm_start_from), base)
    run.note(base_model=base, compute_dtype=model.config.dtype)
    return model


def _open_base(recipe: Recipe, run: RunFolder) -> Model:
    folder = run.base if recipe.model_name_or_path == SCRATCH else None
    return Model.open(recipe, folder, run.began_in_format_1)


def _require_same_base(run: RunFolder, base: Mapping[str, Any]) -> None:
    recorded = run.notes().get("base_model")
    if recorded and (changed := changed_parts(recorded, base)):
        raise UserError(
            f"{run.path} was trained on another base model than the one in {base['folder']}, which "
            f"differs in its {' and '.join(changed)}. Restore the original files."
        )


def settle_answer_format(recipe: Recipe, model: Model | None) -> Recipe:
    """The recipe with `auto` decided. `model` is None for one that is yet to be made."""
    if recipe.answer_format != "auto":
        return recipe
    if recipe.warm_start_from:
        taught = RunFolder(recipe.warm_start_from).recipe().answer_format
        return recipe.updated(answer_format=taught)
    by_tool = model and model.chat.knows_tools and not recipe.agent
    return recipe.updated(answer_format="tool" if by_tool else "tags")


def at_step(policy: Policy, run: RunFolder, step: int) -> Policy:
    """The policy with the weights of that checkpoint."""
    stored = Checkpoints(run.path).restore(step, weights=policy.trainable)["weights"]
    return replace(policy.with_weights(stored), version=step)

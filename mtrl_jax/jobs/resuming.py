"""The recipe with which a run goes on."""

import re
from typing import Any

from mtrl_jax.errors import UserError
from mtrl_jax.io.user_code import PYTHON_OBJECT
from mtrl_jax.recipe import Recipe, with_current_defaults
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.settings import RESUMABLE


def resumed_recipe(
    run: RunFolder, source: Recipe, is_built_in: bool, overrides: dict[str, Any]
) -> Recipe:
    """The run's own recipe, with what this command changes: overrides, and edits to the file.

    What an upgrade changed, in a default or in a built-in recipe, is no edit.
    """
    saved, noted = run.recipe(), run.notes().get("source_recipe")
    first_source = with_current_defaults(noted) if noted and not is_built_in else source.plain()
    edits = {
        key: getattr(source, key)
        for key, value in source.plain().items()
        if value != first_source[key] or getattr(source, key) != value  # code, or a secret
    }
    recipe = saved.updated(**edits | overrides)
    if not re.fullmatch("[0-9a-f]{40}", recipe.model_revision or ""):
        recipe = recipe.updated(model_revision=saved.model_revision)  # the branch may have moved
    if recipe.answer_format == "auto":
        recipe = recipe.updated(answer_format=saved.answer_format)
    before, may_change = saved.plain(), Recipe.keys_with(RESUMABLE)
    if "base_model" in run.notes():  # a folder may move, since its files are compared
        may_change.append("model_name_or_path")
    for key, value in recipe.plain().items():
        if getattr(recipe, key) == PYTHON_OBJECT:
            raise UserError(f"This run's {key} was passed from Python. Pass it again to resume.")
        if before[key] not in (value, PYTHON_OBJECT) and key not in may_change:
            raise UserError(
                f"{run.path} was trained with {key}={before[key]}, so it cannot resume with "
                f"{key}={value}. Start a new run with another --out."
            )
    return recipe

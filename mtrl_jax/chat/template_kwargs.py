"""Which `chat_template_kwargs` a chat template takes."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache

from jinja2 import Environment, TemplateError, meta, nodes

from mtrl_jax.errors import UserError, suggest

_OURS = {"messages", "tools", "add_generation_prompt", "strftime_now", "raise_exception"}
_GENERATION_TAG = re.compile(
    r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}"
)  # known to transformers only


def refuse_unread(keys: Collection[str], template: str, special_names: Collection[str]) -> None:
    """`special_names` are those that the tokenizer gives to the template, such as `eos_token`."""
    given = {*_OURS, *special_names}
    for key in keys:
        if key in given:
            raise UserError(f"chat_template_kwargs: '{key}' is filled in for you. Leave it out.")
        if key not in (read := _inputs(template) - given):
            hint = suggest(key, read) if read else "It takes no keys."
            raise UserError(
                f"chat_template_kwargs: the model's chat template never reads '{key[:80]}'. {hint}"
            )


@lru_cache(8)
def _inputs(template: str) -> frozenset[str]:
    environment = Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        tree = environment.parse(_GENERATION_TAG.sub("", template))
        undeclared = meta.find_undeclared_variables(tree)
    except TemplateError as error:
        raise UserError(f"The model's chat template is not valid Jinja: {error}") from error
    # Jinja also counts a variable that the template first sets inside an `if`.
    first_uses = {name.name: name.ctx for name in reversed(list(_names(tree)))}
    return frozenset(name for name in undeclared if first_uses.get(name) == "load")


def _names(node: nodes.Node) -> Iterator[nodes.Name]:
    """In the order in which they run, so that `set a = a or 1` reads before it sets."""
    if isinstance(node, nodes.Name):
        yield node
    is_assignment = isinstance(node, nodes.Assign)
    for child in list(node.iter_child_nodes())[:: -1 if is_assignment else 1]:
        yield from _names(child)

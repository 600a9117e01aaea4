"""The `submit` tool, through which a labelled task can ask for its answer."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mtrl_jax.envs.answers import SUBMIT, format_answer
from mtrl_jax.envs.tools import Tool
from mtrl_jax.envs.values import spelling, to_json
from mtrl_jax.records import Task

REQUEST = f"Finish by calling {SUBMIT} with your answer."
REMINDER = f"Call {SUBMIT} with your answer."
DESCRIPTION = "Give your final answer. This ends the task."
MAX_CHOICES = 20
_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}

FieldSchemas = Mapping[str, Mapping[str, Any]]


def field_schemas(training_tasks: Iterable[Task]) -> FieldSchemas:
    """A JSON schema for each label field. The policy reads them, so no held-out task may count."""
    values = defaultdict(list)
    for task in training_tasks:
        for name, label in task.labels.items():
            values[name].append(to_json(label))
    return {name: _schema(labels) for name, labels in values.items()}


def submit_tool(fields: Iterable[str], schemas: FieldSchemas) -> Tool:
    """Its output is the answer in tags, so whatever reads `final_text` reads both formats.

    The schema is not enforced: a held-out task may need a value that training never showed.
    """
    properties = {str(name): dict(schemas.get(name, {})) for name in fields}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return Tool(SUBMIT, DESCRIPTION, parameters, _submit, ends_episode=True)


async def _submit(arguments: dict[str, Any]) -> str:
    return format_answer(arguments)


def _schema(labels: Sequence[Any]) -> dict[str, Any]:
    types = {_JSON_TYPES.get(type(label), "null") for label in labels}
    types -= {"integer"} if "number" in types else set()
    schema: dict[str, Any] = {"type": min(types) if len(types) == 1 else sorted(types)}
    # Sorted, so that the order tells nothing of how common each value is.
    choices = list({spelling(label): label for label in sorted(labels, key=str)}.values())
    # Values that hardly repeat are a sample of an open set, not a list of choices.
    is_closed = len(choices) <= min(MAX_CHOICES, len(labels) / 2)
    if is_closed and not types & {"array", "object"}:
        schema["enum"] = choices
    return schema

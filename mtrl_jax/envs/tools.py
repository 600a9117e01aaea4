"""Tools: typed Python functions, with the schema that the model reads."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, get_type_hints

import docstring_parser
from pydantic import ConfigDict, Field, ValidationError, create_model

from mtrl_jax.envs.values import as_schema_type, canonical, to_json
from mtrl_jax.errors import UserError, describe
from mtrl_jax.records import ToolSchema

# By name, so that httpx's, requests' and urllib's count without being imported.
_OUTAGES = {"ConnectionError", "TimeoutError", "Timeout", "TransportError", "MemoryError"}


@dataclass(frozen=True)
class Tool:
    """A tool with a schema of its own. `run` takes the arguments as a dict, and may be async."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    run: Callable[[dict[str, Any]], Any]
    ends_episode: bool = False

    @property
    def schema(self) -> ToolSchema:
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": function | {"parameters": self.parameters}}

    def arguments_from(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments filled from the same-named columns that are not blank."""
        return {
            name: as_schema_type(row[name], schema)
            for name, schema in self.parameters.get("properties", {}).items()
            if canonical(row.get(name)) is not None
        }


def as_tool(function: Tool | Callable[..., Any]) -> Tool:
    """A function's name, docstring and type hints become its schema, and check its arguments."""
    if isinstance(function, Tool):
        return function
    if not callable(function) or not getattr(function, "__name__", "").isidentifier():
        raise UserError(f"A tool should be a function with a name, not {function!r}.")
    # A method is described once, not again for each episode's world.
    owner = getattr(function, "__func__", function)
    if (described := getattr(owner, "_mtrl_description", None)) is None or described[0] != owner:
        described = owner, *_describe(function)
        if inspect.isfunction(owner):
            owner._mtrl_description = described  # type: ignore[attr-defined]
    _, description, parameters, validate = described

    def run(arguments: dict[str, Any]) -> Any:
        return function(**validate(arguments))

    async def run_async(arguments: dict[str, Any]) -> Any:
        return await run(arguments)

    is_async = inspect.iscoroutinefunction(function)
    return Tool(function.__name__, description, parameters, run_async if is_async else run)


def ends_episode(tool: Tool | Callable[..., Any]) -> Tool:
    """The same tool, after which the episode is over unless it raised an error.

    What it returns becomes the episode's `final_text`.
    """
    return replace(as_tool(tool), ends_episode=True)


def is_outage(error: BaseException) -> bool:
    """Whether a tool's exception is the infrastructure's fault, rather than the model's."""
    return any(kind.__name__ in _OUTAGES for kind in type(error).__mro__)


def output_text(output: Any) -> str:
    return output if isinstance(output, str) else json.dumps(to_json(output), ensure_ascii=False)


def _describe(function: Callable[..., Any]) -> tuple[str, dict[str, Any], Callable[..., Any]]:
    doc = docstring_parser.parse(inspect.getdoc(function) or "")
    notes = {param.arg_name: param.description for param in doc.params}
    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    try:
        hints = get_type_hints(function, include_extras=True)
        # Aliases let a parameter be called `schema` or `json`, which pydantic keeps for itself.
        fields: dict[str, Any] = {
            f"field_{p.name}": (
                hints.get(p.name, Any),
                Field(... if p.default is p.empty else p.default, alias=p.name),
            )
            for p in parameters
        }
        config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        model = create_model(function.__name__, __config__=config, **fields)
        schema = model.model_json_schema()
    except Exception as error:
        raise UserError(
            f"Cannot describe the tool {function.__name__} in JSON: {describe(error)}"
        ) from error
    for name, entry in schema["properties"].items():
        entry.pop("title", None)
        entry.update({"description": notes[name]} if notes.get(name) else {})

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            values = model.model_validate(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ValueError("; ".join(problems)) from error
        return {name.removeprefix("field_"): value for name, value in values}

    kept = {
        key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema
    }
    return (doc.description or "").strip(), kept, validate

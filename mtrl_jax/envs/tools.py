"""Tools: typed Python functions, with the schema that the model reads."""

import functools
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import docstring_parser
from pydantic import ConfigDict, Field, ValidationError, create_model

from mtrl_jax.envs.values import as_schema_type, canonical, to_json
from mtrl_jax.errors import UserError, describe
from mtrl_jax.records import ToolSchema

MAX_RESULT_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Tool:
    """A tool with a schema of its own. `run` takes the arguments as a dict, and may be async."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    run: Callable[[dict[str, Any]], Any]
    ends_episode: bool = False
    is_destructive: bool = False
    """`check` never runs such a tool."""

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
    source = _source(function)
    name = getattr(function, "__name__", None) or getattr(source, "__name__", type(source).__name__)
    if not callable(function) or not name.isidentifier():
        raise UserError(f"A tool should be a function with a name, not {function!r}.")
    # A method is described once, not again for each episode's world.
    owner = getattr(function, "__func__", function)
    if (described := getattr(owner, "_mtrl_description", None)) is None or described[0] != owner:
        described = owner, *_describe(function, name)
        if inspect.isfunction(owner):
            owner._mtrl_description = described  # type: ignore[attr-defined]
    _, description, parameters, bind = described

    def run(arguments: dict[str, Any]) -> Any:
        positional, named = bind(arguments)
        return function(*positional, **named)

    async def run_async(arguments: dict[str, Any]) -> Any:
        return await run(arguments)

    is_async = inspect.iscoroutinefunction(function)
    return Tool(name, description, parameters, run_async if is_async else run)


def ends_episode(tool: Tool | Callable[..., Any]) -> Tool:
    """The same tool, after which the episode is over unless it raised an error.

    What it returns becomes the episode's `final_text`.
    """
    return replace(as_tool(tool), ends_episode=True)


def output_text(output: Any) -> str:
    """What the policy reads. Raises ValueError for a result over the limit."""
    text = output if isinstance(output, str) else json.dumps(to_json(output), ensure_ascii=False)
    if len(text) > MAX_RESULT_CHARACTERS:
        raise ValueError(
            f"The result has {len(text):,} characters, and the limit is "
            f"{MAX_RESULT_CHARACTERS:,}. Ask for less."
        )
    return text


def _source(function: Any) -> Any:
    """What has the name and the docstring."""
    return _source(function.func) if isinstance(function, functools.partial) else function


def _signature(function: Any) -> tuple[inspect.Signature, set[str]]:
    """The parameters that are left to the policy, and the names that a partial has bound.

    `inspect.signature` follows `update_wrapper` past a partial, and so forgets what that binds.
    """
    inner = inspect.unwrap(function, stop=lambda layer: isinstance(layer, functools.partial))
    if not isinstance(inner, functools.partial):
        return inspect.signature(function), set()
    signature, bound = _signature(inner.func)
    bound |= {*signature.bind_partial(*inner.args).arguments, *inner.keywords}
    free = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.name not in bound or parameter.kind == parameter.VAR_POSITIONAL
    ]
    return signature.replace(parameters=free), bound


def _hint(parameter: inspect.Parameter, source: Any) -> Any:
    """One by one, since a name that is imported only for type checkers must not spoil the rest."""
    if parameter.annotation is parameter.empty:
        return Any
    module = sys.modules.get(getattr(source, "__module__", ""))
    names = getattr(inspect.unwrap(source), "__globals__", vars(module) if module else {})
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        return get_type_hints(holder, names, include_extras=True)["hint"]
    except NameError:
        return Any


def _describe(
    function: Callable[..., Any], name: str
) -> tuple[str, dict[str, Any], Callable[..., Any]]:
    source = _source(function)
    on_call = type(source).__call__.__doc__ if inspect.isfunction(type(source).__call__) else None
    assigned = vars(function).get("__doc__") if isinstance(function, functools.partial) else None
    text = assigned or on_call or inspect.getdoc(source) or ""
    doc = docstring_parser.parse(inspect.cleandoc(text))
    notes = {param.arg_name: param.description for param in doc.params}
    try:
        # What a partial has bound, such as a connection or a key, is not the policy's to see.
        signature, bound = _signature(function)
        declared = signature.parameters.values()
        parameters = [
            parameter
            for parameter in declared
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        # Aliases let a parameter be called `schema` or `json`, which pydantic keeps for itself.
        fields: dict[str, Any] = {
            f"field_{p.name}": (
                Annotated[_hint(p, source), Field(alias=p.name)],
                ... if p.default is p.empty else p.default,
            )
            for p in parameters
        }
        is_open = any(parameter.kind == parameter.VAR_KEYWORD for parameter in declared)
        config = ConfigDict(extra="allow" if is_open else "forbid", coerce_numbers_to_str=True)
        model = create_model(name, __config__=config, **fields)
        schema = model.model_json_schema()
    except Exception as error:
        raise UserError(f"Cannot describe the tool {name} in JSON: {describe(error)}") from error
    for key, entry in schema["properties"].items():
        entry.pop("title", None)
        entry.update({"description": notes[key]} if notes.get(key) else {})

    def bind(arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        try:
            nulls = {p.name for p in parameters if p.default is None}  # as in `limit: int = None`
            given = {k: v for k, v in arguments.items() if not (v is None and k in nulls)}
            values = model.model_validate(given)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ValueError("; ".join(problems)) from error
        named = {field.removeprefix("field_"): value for field, value in values}
        named = {key: value for key, value in named.items() if key not in bound}
        return [named.pop(p.name) for p in parameters if p.kind == p.POSITIONAL_ONLY], named

    kept = {
        key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema
    }
    return (doc.description or "").strip(), kept, bind

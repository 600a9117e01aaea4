"""Tool schemas for the templates that print only some keywords of JSON Schema.

Such a template gets the keywords that it prints. The rest go into a description, as JSON.
"""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from mtrl_jax.errors import UserError
from mtrl_jax.records import ToolSchema

MAX_REFERENCES = 1000
"""For each tool. Definitions that refer to each other can expand exponentially."""

Schema = dict[str, Any]
Place = Literal["argument", "field", "item"]
"""What a schema describes: a tool's argument, a field within one, or the items of a list."""
PrintedKeywords = Callable[[Schema, Place], Collection[str]]

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_DEFINITIONS = ("$defs", "definitions")
_NOT_FOR_THE_MODEL = ("title", "$schema", *_DEFINITIONS)
_OF_EVERY_OBJECT = ("type", "properties", "required")


def has_definitions(tool: ToolSchema) -> bool:
    parameters = tool["function"].get("parameters")
    return isinstance(parameters, Mapping) and any(key in parameters for key in _DEFINITIONS)


def field_names(schema: Any) -> set[str]:
    """Of a tool's arguments, and of the fields within them."""
    if isinstance(schema, list | tuple):
        return set().union(*map(field_names, schema))
    if not isinstance(schema, Mapping):
        return set()
    if not isinstance(fields := schema.get("properties"), Mapping):
        return field_names(list(schema.values()))
    others = [value for key, value in schema.items() if key != "properties"]
    return set(fields) | field_names([*fields.values(), *others])


def without_references(tool: ToolSchema) -> ToolSchema:
    function = tool["function"]
    if not isinstance(parameters := function.get("parameters"), Mapping):
        return tool
    expanded = _Expander(function["name"], parameters).expand(parameters)
    return tool | {"function": function | {"parameters": expanded}}


def printable_tool(tool: ToolSchema, printed: PrintedKeywords) -> ToolSchema:
    function = without_references(tool)["function"]
    function = function | {"description": function.get("description") or ""}
    if isinstance(parameters := function.get("parameters"), dict):
        kept = {key: value for key, value in parameters.items() if key in _OF_EVERY_OBJECT}
        if isinstance(kept.get("properties"), dict):
            kept["properties"] = {
                name: _with_note(*_split(schema, "argument", printed))
                for name, schema in kept["properties"].items()
            }
        rest = {key: value for key, value in parameters.items() if key not in kept}
        function = _with_note(function, rest) | {"parameters": kept}
    return tool | {"function": function}


def _split(schema: Any, place: Place, printed: PrintedKeywords) -> tuple[Any, Schema]:
    """The part of `schema` that the template prints, and the rest."""
    if not isinstance(schema, dict):
        return schema, {}
    keywords = printed(schema, place)
    kept = {key: value for key, value in schema.items() if key in keywords}
    rest = {key: value for key, value in schema.items() if key not in keywords}
    if "items" in kept:
        kept["items"], rest_of_items = _split(kept["items"], "item", printed)
        if rest_of_items:
            rest["items"] = rest_of_items
    if isinstance(fields := kept.get("properties"), dict):
        kept["properties"] = {}
        for name, field in fields.items():
            kept["properties"][name], rest_of_field = _split(field, "field", printed)
            if rest_of_field:
                rest.setdefault("properties", {})[name] = rest_of_field
    return kept, rest


def _with_note(described: Any, rest: Schema) -> Any:
    if not rest:
        return described
    note = json.dumps(rest, ensure_ascii=False, default=str)
    return described | {"description": f"{described.get('description') or ''} {note}".lstrip()}


class _Expander:
    """Writes references out, and an optional value as its type with `nullable`."""

    def __init__(self, tool_name: str, root: Mapping[str, Any]) -> None:
        self._tool_name, self._root, self._references = tool_name, root, 0

    def expand(self, schema: Any, within: tuple[str, ...] = ("#",)) -> Any:
        """`within` has the references that are being written out. A circular one stays as it is."""
        if isinstance(schema, list | tuple):
            return [self.expand(part, within) for part in schema]
        if not isinstance(schema, Mapping):
            return schema
        expanded = {}
        for key, value in schema.items():
            if key in _NOT_FOR_THE_MODEL or (key == "additionalProperties" and value is False):
                continue
            if key == "properties" and isinstance(value, Mapping):
                expanded[key] = {name: self.expand(field, within) for name, field in value.items()}
            else:
                expanded[key] = self.expand(value, within) if key in _HOLD_SCHEMAS else value
        reference = str(expanded.get("$ref", "#"))
        if reference not in within and isinstance(target := self._target(reference), Mapping):
            del expanded["$ref"]
            expanded = _merged(self.expand(target, (*within, reference)), expanded)
        return _without_trivial_unions(expanded)

    def _target(self, reference: str) -> Any:
        self._references += 1
        if self._references > MAX_REFERENCES:
            raise UserError(
                f"The schema of the tool {self._tool_name} expands to more than {MAX_REFERENCES} "
                "references, and this model's chat template needs them written out."
            )
        target: Any = self._root if reference.startswith("#/") else None
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        return target


def _without_trivial_unions(schema: Schema) -> Schema:
    if isinstance(types := schema.get("type"), list) and len(set(map(str, types)) - {"null"}) == 1:
        schema["type"] = next(name for name in types if name != "null")
        if "null" in types:
            schema["nullable"] = True
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    for key in ("anyOf", "oneOf", "allOf"):
        if not isinstance(parts := schema.get(key), list):
            continue
        not_null = [part for part in parts if part != {"type": "null"}]
        if len(not_null) == 1 and isinstance(not_null[0], dict):
            del schema[key]
            schema = _merged(not_null[0], schema)
            if len(parts) > 1:
                schema["nullable"] = True
    return schema


def _merged(inner: Schema, outer: Schema) -> Schema:
    """An argument and its type may each have a description."""
    merged = inner | outer
    if "description" in inner and inner["description"] != merged["description"]:
        merged["description"] = f"{outer['description']} {inner['description']}"
    return merged

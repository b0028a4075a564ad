"""Converts between the dialects of JSON Schema that providers take."""

import json
import re
from collections.abc import Callable
from typing import Any

from dejarun._providers.parts import Json, camel, listed, mapping, string

_BY_NAME = ("properties", "$defs", "definitions", "patternProperties")
_NESTED = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "not", "additionalProperties")
_ENFORCED = (
    "type", "properties", "required", "items", "anyOf", "enum", "const", "description", "title", "$ref", "$defs",
    "definitions", "additionalProperties",
)  # fmt: skip
_NUMBERED_TYPES = dict(
    enumerate(("string", "number", "integer", "boolean", "array", "object", "null"), 1)
)  # protobuf's
_PYTHONS_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array"}


def _each(schema: Any, change: Callable[[Json], Json]) -> Any:
    """The schema with `change` applied to it, and to each that it holds."""
    if isinstance(schema, list):
        return [_each(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    changed = change(dict(schema))
    for key, value in changed.items():
        if key in _BY_NAME:
            changed[key] = {name: _each(inner, change) for name, inner in mapping(value).items()}
        elif key in _NESTED:
            changed[key] = _each(value, change)
    return changed


def standard(schema: Any) -> Json:
    """As JSON Schema. Gemini's own dialect has types in capitals, `nullable`, and each key under two spellings."""

    def change(given: Json) -> Json:
        node = {{"defs": "$defs", "ref": "$ref"}.get(key, camel(key)): value for key, value in given.items()}
        node.pop("propertyOrdering", None)
        if isinstance(node.get("$ref"), str):
            node["$ref"] = node["$ref"].replace("#/defs/", "#/$defs/")
        for key, value in node.items():
            if key.startswith(("min", "max")) and string(value).isdecimal():  # protobuf writes large integers as text
                node[key] = int(value)
        if type(node.get("type")) is int:
            node["type"] = _NUMBERED_TYPES.get(node["type"], "type_unspecified")
        is_nullable, kind = node.pop("nullable", False), string(node.get("type")).lower()
        if kind:
            node["type"] = [kind, "null"] if is_nullable and kind != "null" else kind
        if kind == "type_unspecified":
            del node["type"]
        if is_nullable and isinstance(node.get("enum"), list) and None not in node["enum"]:
            node["enum"] = [*node["enum"], None]
        if is_nullable and not kind and "anyOf" in node:
            node["anyOf"] = [*listed(node["anyOf"]), {"type": "null"}]
        return node

    return mapping(_each(schema, change))


def of_definitions(definitions: Json) -> Json:
    """The schema for the `parameter_definitions` of Cohere's first API."""
    fields = {}
    for name, spec in definitions.items():
        kind = re.split(r"\W", string(mapping(spec).get("type")).lower())[0]
        fields[name] = {"type": _PYTHONS_TYPES.get(kind, "object"), "description": string(spec.get("description"))}
    required = [name for name, spec in definitions.items() if spec.get("required")]
    return {"type": "object", "properties": fields, "required": required}


def is_strict(schema: Json) -> bool:
    """Whether OpenAI can enforce it: each object is closed, and requires all its fields."""
    faults = [schema.get("type") != "object"]

    def note(node: Json) -> Json:
        is_open = node.get("additionalProperties") is not False
        is_optional = set(mapping(node.get("properties"))) != set(map(str, listed(node.get("required"))))
        faults.append(_is_object(node) and (is_open or is_optional))
        faults.append(not node.keys().isdisjoint(("oneOf", "allOf", "not", "prefixItems")))
        return node

    _each(schema, note)
    return not any(faults)


def closed(schema: Json) -> tuple[Json, list[str]]:
    """As Anthropic and Bedrock can enforce it, and the keywords that are now only told in a description."""
    told: set[str] = set()

    def change(node: Json) -> Json:
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        if _is_object(node):
            if node.get("additionalProperties") or "properties" not in node:
                told.add("additionalProperties")
            node = {"properties": {}} | node | {"additionalProperties": False}
        if rest := {key: node.pop(key) for key in list(node) if key not in (*_ENFORCED, "allOf")}:
            told.update(rest.keys() - {"default", "examples", "example", "$schema"})
            node["description"] = f"{string(node.get('description'))}\n\n{json.dumps(rest)}".lstrip()
        return node

    return _each(schema, change), sorted(told)


def _is_object(node: Json) -> bool:
    return "object" in listed(node.get("type")) or "properties" in node

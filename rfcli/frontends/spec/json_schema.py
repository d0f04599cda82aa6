"""The spec format as a JSON Schema, for completion in editors. It is made from the models that check a spec."""

from typing import Any

from rfcli.frontends.spec import schema
from rfcli.frontends.spec.entries import BLOCKS, TYPES, Entry, known_spellings, resolve_type
from rfcli.frontends.spec.entries.windows import Conv
from rfcli.frontends.spec.input_shape import ANY_BATCH, MOST_NUMBERS

Json = dict[str, Any]
_LAYERS = {"type": "array", "items": {"$ref": "#/$defs/layer"}}
_TYPED_AS_TEXT = {"type": "string", "pattern": r"^[(\d][\d\s,.x×/()]*$"}
"""Matches numbers that are typed as text, such as 3x3 or a number in quotes."""
_NUMBER = {"anyOf": [{"type": "integer", "minimum": 1}, _TYPED_AS_TEXT]}
_SHAPE = {
    "type": "array",
    "prefixItems": [{"anyOf": [_NUMBER, {"enum": [*ANY_BATCH, -1, None]}]}],
    "items": _NUMBER,
    "minItems": 1,
    "maxItems": MOST_NUMBERS,
    "description": "The channels, then the size on each axis, such as [3, 32, 32]",
}


def json_schema() -> Json:
    names: dict[type[Entry], list[str]] = {}
    for spelling in known_spellings():
        resolved = resolve_type(spelling)
        assert resolved is not None
        names.setdefault(TYPES[resolved[0]], []).append(spelling)
    by_type = [
        {"if": {"properties": {"type": {"enum": spellings}}, "required": [] if model is Conv else ["type"]}}
        | {"then": _keys(model, type={"enum": spellings})}
        for model, spellings in names.items()
    ]
    every_name = {"enum": [spelling for spellings in names.values() for spelling in spellings]}
    mapping: Json = {"properties": {"type": every_name}, "allOf": by_type}
    for word, model in BLOCKS.items():
        mapping = {"if": {"required": [word]}, "then": _keys(model), "else": mapping}
    shorthand = {"type": "array", "minItems": 1, "maxItems": 3, "description": "[kernel, stride, dilation]"}
    inputs = {"anyOf": [_keys(schema.InputKeys), _SHAPE, _TYPED_AS_TEXT]}
    header = _keys(schema.Header, input=inputs, check=_keys(schema.Checks))
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "rfcli layer spec",
        "anyOf": [header, _LAYERS],
        "$defs": {"layer": {"anyOf": [{"type": "object", **mapping}, shorthand, every_name]}},
    }


def _keys(model: type[schema.Keys], **given: Json) -> Json:
    made = model.model_json_schema()
    properties = {key: _plain(value) for key, value in made["properties"].items()} | given
    properties |= {key: _LAYERS for key in schema.LAYER_LISTS if key in properties}
    if "branches" in properties:
        properties["branches"] = {"type": "array", "items": _LAYERS}
    properties |= {spelling: properties[key] for spelling, key in model.spellings.items()}
    properties |= {key: {} for key in model.inert}
    meanings = {key: key for key in properties} | dict(model.spellings)
    spelled = ([word for word in meanings if meanings[word] == key] for key in made.get("required", ()))
    required = [{"anyOf": [{"required": [word]} for word in words]} for words in spelled]
    closed = {"type": "object", "properties": properties, "additionalProperties": False}
    return closed | ({"allOf": required} if required else {})


def _plain(value: Json) -> Json:
    """Loosens a key's schema to what the parser takes: never null, and a number also as text."""
    options = [option for option in value.get("anyOf", [value]) if option.get("type") != "null"]
    options = [{key: part for key, part in option.items() if key not in ("title", "default")} for option in options]
    numeric = any(option.get("type") in ("integer", "number") for option in options)
    default = {"default": value["default"]} if value.get("default") is not None else {}
    return {"anyOf": options + [_TYPED_AS_TEXT] * numeric} | default

"""Validates a document against the schema, and turns each validation error into a message for the user."""

from itertools import accumulate
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rfcli.errors import Place, RfcliError, listing, suggest
from rfcli.expectations import Expectations, Ignore
from rfcli.frontends.spec import schema
from rfcli.frontends.spec.document import YamlNode
from rfcli.frontends.spec.entries import BLOCKS, TYPES, Entry, resolve_type
from rfcli.frontends.spec.entries.windows import Conv
from rfcli.frontends.spec.input_shape import require_plain_size, with_input_shape, with_size_note
from rfcli.frontends.spec.items import Item, Spec
from rfcli.frontends.spec.limits import MAX_LAYERS, MAX_NESTING

K = TypeVar("K", bound=schema.Keys)
_SHORTHAND = ("kernel", "stride", "dilation")
_SIDES = "a number, a [before, after] pair, or a list with one of those per axis"


def parse_spec(root: YamlNode, file: str) -> Spec:
    parser = Parser(file)
    if isinstance(root.value, dict) and {"schema", "summary"} <= root.value.keys():
        raise parser.error("this is a saved report, not a spec; `rfcli compare` reads reports", root)
    if isinstance(root.value, list):
        root = YamlNode({"layers": root}, root.line)
    if not isinstance(root.value, dict):
        raise parser.error(f"expected a list of layers or a mapping with `layers`, got {root!r}", root)
    given = parser.respelled(schema.Header, root.value)
    places = {key: Place(file, node.line) for key, node in given.items()}
    shape = given.pop("input") if "input" in given and isinstance(given["input"].value, list | str) else None
    if "input" in given and isinstance(nested := given["input"].value, dict):
        parser.checked(schema.InputKeys, nested, given["input"], "`input`")
        given["input"] = YamlNode(parser.respelled(schema.InputKeys, nested), given["input"].line)
    header, given = parser.checked(schema.Header, given, root, "a spec")
    expected = Expectations()
    if "check" in given and isinstance(nested := given["check"].value, dict):
        expected = parser.expectations(*parser.checked(schema.Checks, nested, given["check"], "`check`"))
    spec = Spec(header, places, parser.items(header.layers), expected)
    if "input" in given and isinstance(nested := given["input"].value, dict) and "size" in nested:
        require_plain_size(spec, nested["size"])
    return with_input_shape(spec, shape) if shape else with_size_note(spec)


class Parser:
    def __init__(self, file: str) -> None:
        self.file = file
        self.parsed: dict[int, Item] = {}

    def items(self, nodes: list[YamlNode]) -> tuple[Item, ...]:
        for node in nodes:
            if id(node) not in self.parsed:
                self.parsed[id(node)] = self._item(node)
        items = tuple(self.parsed[id(node)] for node in nodes)
        for item, expanded in zip(items, accumulate(item.expanded for item in items)):
            if expanded > MAX_LAYERS:
                raise item.error(f"the spec expands to more than {MAX_LAYERS:,} layers")
            if item.depth > MAX_NESTING:
                raise item.error(f"nested more than {MAX_NESTING} levels deep")
        return items

    def _item(self, node: YamlNode) -> Item:
        given = self._keys(node)
        block = next((word for word in BLOCKS if word in given), None)
        typed = YamlNode(block, node.line) if block else given.pop("type", YamlNode("conv", node.line))
        kind, axes = (block, None) if block else self._type(typed)
        keys, given = self.checked((TYPES | BLOCKS)[kind], given, node, f"`{kind}`")
        bodies = getattr(keys, "branches", [getattr(keys, key) for key in schema.LAYER_LISTS if hasattr(keys, key)])
        inside = tuple(map(self.items, bodies))
        expanded = getattr(keys, "repeat", 1) * sum(item.expanded for body in inside for item in body) + 1
        depth = 1 + max((item.depth for body in inside for item in body), default=0)
        place, spelling = Place(self.file, node.line), str(typed.value).lower()
        return Item(kind, keys, place, given, spelling, axes, inside, expanded, depth)

    def _keys(self, node: YamlNode) -> dict[str, YamlNode]:
        if isinstance(node.value, dict):
            return dict(node.value)
        if isinstance(node.value, str) and not node.value[:1].isdigit():
            return {"type": node}
        nested = isinstance(node.value, list) and any(isinstance(part.value, dict) for part in node.value)
        if isinstance(node.value, list) and not nested and 0 < len(node.value) <= len(_SHORTHAND):
            return dict(zip(_SHORTHAND, node.value))
        got = f"a list of {len(node.value)}" if isinstance(node.value, list) else repr(node)
        raise self.error(f"a layer is a mapping or [kernel, stride, dilation], got {got}", node)

    def _type(self, node: YamlNode) -> tuple[str, int | None]:
        spelling = node.value if isinstance(node.value, str) else ""
        if resolved := resolve_type(spelling):
            return resolved
        hint = suggest(spelling, TYPES, most=1)
        if spelling.startswith("(") or ":" in spelling:
            hint = " Write a layer as [3, 1, 2] or {kernel: 3}, with a space after each colon."
        raise self.error(f"unknown layer type {node!r}.{hint}", node)

    def checked(
        self, model: type[K], given: dict[str, YamlNode], at: YamlNode, what: str
    ) -> tuple[K, dict[str, YamlNode]]:
        """Validates the keys against `model`. Returns the model's instance, and the nodes by canonical key."""
        given = self.respelled(model, given)
        try:
            keys = model.model_validate({key: _plain(key, node) for key, node in given.items()})
        except ValidationError as invalid:
            # A mistyped key also makes the right one missing, so report the typo first.
            faults = sorted(invalid.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            key = str(faults[0]["loc"][0])
            of_key = [fault for fault in faults if fault["loc"][0] == key]
            raise self.error(_explain(model, given, key, of_key, what), given.get(key, at)) from None
        return keys, given

    def expectations(self, keys: schema.Checks, given: dict[str, YamlNode]) -> Expectations:
        rules = given["ignore"].value if keys.ignore else {}
        assert isinstance(rules, dict)
        ignore = tuple(
            Ignore(rule, name, Place(self.file, rules[rule].line))
            for rule, names in keys.ignore.items()
            for name in names
        )
        plain = {key: getattr(keys, key) for key in schema.Checks.model_fields if key not in ("ignore", "segments")}
        return Expectations(**plain, ignore=ignore, segments=tuple(keys.segments) if keys.segments else None)

    def respelled(self, model: type[schema.Keys], given: dict[str, YamlNode]) -> dict[str, YamlNode]:
        """Replaces alternative spellings with the canonical keys, and drops the keys that have no effect."""
        keys: dict[str, YamlNode] = {}
        for spelling, node in given.items():
            key = model.spellings.get(spelling, spelling)
            if key in keys:
                raise self.error(f"repeated key: `{key}` is given twice, under different spellings", node)
            if key not in model.inert:
                keys[key] = node
        return keys

    def error(self, message: str, node: YamlNode) -> RfcliError:
        return RfcliError(message, Place(self.file, node.line))


class _Empty:
    """Marks a key without a value. That is a mistake, so no type accepts it, not even an optional one."""


def _plain(key: str, node: YamlNode, depth: int = 0) -> Any:
    if key in (*schema.LAYER_LISTS, "targets") and isinstance(node.value, list):
        return node.value
    if key == "branches" and isinstance(node.value, list):
        return [branch.value for branch in node.value]
    if node.value is None or depth > 2:
        return _Empty()
    if isinstance(node.value, list):
        return [_plain("", part, depth + 1) for part in node.value]
    if isinstance(node.value, dict):
        return {word: _plain("", part, depth + 1) for word, part in node.value.items()}
    return node.value


def _explain(
    model: type[schema.Keys], given: dict[str, YamlNode], key: str, faults: list[ErrorDetails], what: str
) -> str:
    if faults[0]["type"] == "missing":
        return f"{what} needs `{key}`"
    if faults[0]["type"] == "extra_forbidden":
        return f"unknown key {key!r} in {what}.{_key_hint(model, key, given[key])}"
    if given[key].value is None:
        return f"`{key}` has no value"
    if key == "padding":
        return f"`padding` must be valid, same, causal, {_SIDES}, none below 0; got {given[key].in_full()}"
    if key == "amount":
        return f"`amount` must be {_SIDES}; got {given[key].in_full()}"
    # Of a union's errors, report the one for the shape (list or scalar) that the user meant.
    meant_list = any(len(fault["loc"]) > 2 or fault["type"].startswith("too_") for fault in faults)
    fault = faults[-1] if meant_list else faults[0]
    if fault["type"] == "value_error":
        return f"`{key}`: {fault['ctx']['error']}"
    return f"`{key}` {_requirement(key, fault)}, got {given[key].in_full()}"


def _requirement(key: str, fault: ErrorDetails) -> str:
    kind, limits = fault["type"], fault.get("ctx", {})
    if kind.startswith("int_"):
        return "must be a whole number"
    if kind == "too_short":
        return "must not be empty"
    if kind == "too_long":
        return f"takes at most {limits['max_length']} values"
    if kind == "list_type":
        return "must be a list of lists of layers" if key == "branches" else "must be a list"
    if kind == "dict_type":
        return "must map each rule to layer names" if key == "ignore" else "must be a mapping"
    if kind.startswith("bool_"):
        return "must be true or false"
    return fault["msg"].replace("Input should", "must").replace("Input is not", "must be")


def _key_hint(model: type[schema.Keys], key: str, node: YamlNode) -> str:
    if ":" in key:
        return f" YAML needs a space after the colon: `{key.replace(':', ': ', 1)}`."
    if node.value is None and key.rstrip(")").isdigit():
        return " Inside braces a comma ends the value: write a list as [3, 3], and 1,000 as 1000."
    known = [field.alias or name for name, field in model.model_fields.items()]
    if issubclass(model, Entry) and model not in BLOCKS.values():
        if resolve_type(key):
            return f" A layer's type is written `type: {key}`."
        known.append("type")
    long_spellings = [spelling for spelling in model.spellings if len(spelling) > 1]
    blocks = list(BLOCKS) if model is Conv else []
    return suggest(key, known + long_spellings + blocks, most=1) or f" It takes {listing(known)}."

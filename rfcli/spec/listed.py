"""The targets of a config file. They take a spec's `check` keys, so the spec's parser checks them."""

import re
from dataclasses import dataclass
from typing import Any

from rfcli.errors import Place
from rfcli.expectations import Expectations
from rfcli.spec import schema
from rfcli.spec.document import Node
from rfcli.spec.parse import Parser


@dataclass(frozen=True)
class Listed:
    keys: schema.ListedTarget
    raw: dict[str, Any]
    """With TOML's own types, which a constructor's arguments need."""
    expected: Expectations
    place: Place


def listed_targets(table: Any, text: str, file: str) -> list[Listed]:
    parser = Parser(file)
    root = _Lines(text).node(table)
    if not isinstance(root.value, dict):
        raise parser.error("[tool.rfcli] must be a table", root)
    config, _ = parser.checked(schema.Config, root.value, root, "[tool.rfcli]")
    found = []
    for node, raw in zip(config.targets, table["targets"]):
        given = node.value if isinstance(node.value, dict) else {"model": node}
        keys, _ = parser.checked(schema.ListedTarget, given, node, "a target")
        expected = parser.expectations(keys, given)
        found.append(Listed(keys, raw if isinstance(raw, dict) else {}, expected, Place(file, given["model"].line)))
    return found


class _Lines:
    """tomllib keeps no positions, but it keeps the order, so each key is looked for after the one before."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0
        self._move_to(r"tool\W+rfcli")

    def _move_to(self, pattern: str) -> int:
        found = re.compile(rf"^(?:[^#\n]*?)({pattern})", re.MULTILINE)
        line_start = self.text.rfind("\n", 0, self.at) + 1
        rest = " " * (self.at - line_start) + self.text[self.at :]
        if match := found.search(rest):
            self.at = line_start + match.end(1)
        return self.text.count("\n", 0, self.at) + 1

    def node(self, value: Any, line: int | None = None) -> Node:
        if isinstance(value, dict):
            start = self._move_to("")
            parts = {key: self.node(part, self._move_to(rf"\b{re.escape(key)}\b")) for key, part in value.items()}
            return Node(parts, line or min((part.line for part in parts.values()), default=start))
        if isinstance(value, list):
            return Node([self.node(part) for part in value], line or self._move_to(""))
        here = self._move_to(re.escape(value) if isinstance(value, str) else "")
        return Node(str(value), line or here)

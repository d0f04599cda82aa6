"""Writes fixes into a spec's text. Everything but the values themselves stays byte for byte."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import yaml

from rfcli.errors import RfcliError
from rfcli.network.editing import Change, edited
from rfcli.spec.document import Node
from rfcli.spec.reading import SpecFile, read_spec

Span = tuple[int, int]


@dataclass(frozen=True)
class Edit:
    """New values for keys of one layer's entry, and the changes that they must bring about."""

    keys: Mapping[str, str]
    changes: tuple[Change, ...]

    @property
    def layer(self) -> int:
        return self.changes[0].layer


Fixed = tuple[SpecFile, set[int]]
"""The new spec, and the layers that were fixed."""


def fixed(spec: SpecFile, edits: Iterable[Edit]) -> Fixed:
    """A value that several layers share, through a repeat or an alias, changes only if that is right for all."""
    text = spec.text
    by_text: dict[frozenset[tuple[Span, str]], list[Edit]] = defaultdict(list)
    for edit in edits:
        given = spec.origins[edit.layer].item.given
        if all(key in given for key in edit.keys):
            by_text[frozenset(_replacement(text, given[key], value) for key, value in edit.keys.items())].append(edit)

    def attempt(chosen: list[frozenset[tuple[Span, str]]]) -> Fixed | None:
        if not chosen:
            return None
        pieces, done = [], 0
        for (start, end), value in sorted({replacement for group in chosen for replacement in group}):
            if start < done or "#" in text[start:end]:
                return None
            pieces += [text[done:start], value]
            done = end
        after = "".join(pieces) + text[done:]
        made = [edit for group in chosen for edit in by_text[group]]
        meant, _ = edited(spec.network, (change for edit in made for change in edit.changes))
        try:
            result = read_spec(after.encode(spec.encoding), spec.file)
        except RfcliError:
            return None
        as_meant = [layer.edges for layer in result.network.layers] == [layer.edges for layer in meant.layers]
        return (result, {edit.layer for edit in made}) if as_meant else None

    whole = attempt(list(by_text)) or attempt([group for group in by_text if attempt([group])])
    return whole or (spec, set())


def _replacement(text: str, node: Node, value: str) -> tuple[Span, str]:
    start, end = node.span
    if text[:start].rstrip().removesuffix(":").rstrip().endswith('"'):
        # Behind a quoted key the file may be JSON. If it is YAML, that reads JSON too.
        value = json.dumps(yaml.safe_load(value))
    anchor = re.compile(r"&\S+\s+").match(text, start, end)
    start = anchor.end() if anchor else start
    # A block list may stand level with its key; a value in its place may not.
    return (start, end), "  " + value if text.startswith("- ", start) else value

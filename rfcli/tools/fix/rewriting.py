"""Writes fixes into a spec's text. Everything but the values themselves stays byte for byte."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable

import yaml

from rfcli.errors import RfcliError
from rfcli.frontends.spec.document import Node
from rfcli.frontends.spec.reading import SpecFile, read_spec
from rfcli.network import edited
from rfcli.rules import Fix

Span = tuple[int, int]


Fixed = tuple[SpecFile, set[int]]
"""The new spec, and the layers that were fixed."""


def fixed(spec: SpecFile, fixes: Iterable[Fix]) -> Fixed:
    """Applies the fixes. A value that layers share, through a repeat or an alias, changes only if right for all."""
    text = spec.text
    by_text: dict[frozenset[tuple[Span, str]], list[Fix]] = defaultdict(list)
    for fix in fixes:
        given = spec.origins[fix.changes[0].layer].item.given
        if all(key in given for key in fix.keys):
            by_text[frozenset(_replacement(text, given[key], value) for key, value in fix.keys.items())].append(fix)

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
        made = [fix for group in chosen for fix in by_text[group]]
        meant, _ = edited(spec.network, (change for fix in made for change in fix.changes))
        try:
            result = read_spec(after.encode(spec.encoding), spec.file)
        except RfcliError:
            return None
        as_meant = [layer.edges for layer in result.network.layers] == [layer.edges for layer in meant.layers]
        return (result, {fix.changes[0].layer for fix in made}) if as_meant else None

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

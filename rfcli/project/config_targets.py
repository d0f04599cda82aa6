"""Parses the targets of a config file. They take a spec's `check` keys, so the spec's parser validates them."""

import glob
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from rfcli.errors import Place, RfcliError
from rfcli.frontends.spec import schema
from rfcli.frontends.spec.document import YamlNode
from rfcli.frontends.spec.parse import Parser
from rfcli.model.options import Against, TraceOptions
from rfcli.project.jobs import Job
from rfcli.project.targets import file_of
from rfcli.units import Extent, Spacing, parse_extent, parse_spacing

_TRACING_KEYS = ("shape", "layout", "dtype", "args", "call_args", "pick", "state", "hop", "method", "stand_ins")
_Extent = Annotated[Extent, PlainValidator(parse_extent)]


class _TargetKeys(schema.TargetKeys):
    spacing: Annotated[Spacing, PlainValidator(parse_spacing)] | None = None
    target: _Extent | None = None  # type: ignore[assignment]
    max_rf: _Extent | None = None  # type: ignore[assignment]


def config_targets(table: Any, text: str, file: str) -> Iterator[Job]:
    parser = Parser(file)
    root = _Lines(text).node(table)
    if not isinstance(root.value, dict):
        raise parser.error("[tool.rfcli] must be a table", root)
    config, _ = parser.checked(schema.Config, root.value, root, "[tool.rfcli]")
    folder = os.path.dirname(file)
    for node, raw in zip(config.targets, table["targets"]):
        given = node.value if isinstance(node.value, dict) else {"model": node}
        keys, _ = parser.checked(_TargetKeys, given, node, "a target")
        expected, place = parser.expectations(keys, given), Place(file, given["model"].line)
        typed = {key.replace("-", "_"): value for key, value in raw.items()} if isinstance(raw, dict) else {}
        try:  # A model's arguments need TOML's own types.
            tracing = TraceOptions.of(**{key: typed.get(key) for key in _TRACING_KEYS})
            streaming = keys.against and _models(keys.against, folder)[0]
            against = Against.of(
                streaming, typed.get("against_args"), typed.get("against_call_args"), typed.get("prompt")
            )
        except RfcliError as error:
            raise RfcliError(error.message, place) from None
        stand_ins = {name: source and _models(str(source), folder)[0] for name, source in tracing.stand_ins.items()}
        for model in _models(keys.model, folder):
            in_project = replace(tracing, project=Path(folder).resolve(), stand_ins=stand_ins)
            yield Job(model, in_project, keys.rate, expected, keys.name, place, against, keys.spacing)


def _models(target: str, folder: str) -> list[str]:
    """Expands a target, relative to the config file. A pattern that matches nothing is a missing file."""
    if not file_of(target):
        return [target]
    if "*" not in target:
        return [os.path.normpath(os.path.join(folder, target))]
    matches = sorted(glob.glob(os.path.join(glob.escape(folder), target), recursive=True))
    return matches or [os.path.join(folder, target)]


class _Lines:
    """Finds the line of each TOML value. tomllib keeps only the order, so each key is searched after the last one."""

    def __init__(self, text: str) -> None:
        self.lines, self.at = [line.partition("#")[0] for line in text.splitlines()], 0
        self._find("tool.rfcli")

    def _find(self, word: str) -> int:
        self.at = next((at for at in range(self.at, len(self.lines)) if word in self.lines[at]), self.at)
        return self.at + 1

    def node(self, value: Any, line: int | None = None) -> YamlNode:
        if isinstance(value, dict):
            parts = {key: self.node(part, self._find(key)) for key, part in value.items()}
            return YamlNode(parts, line or min((part.line for part in parts.values()), default=self.at + 1))
        if isinstance(value, list):
            return YamlNode([self.node(part) for part in value], line or self.at + 1)
        return YamlNode(str(value), line or self._find(str(value)))

"""Formats a spec's data as YAML text, one layer per line."""

from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from rfcli.errors import RfcliError


def spec_text(spec: Mapping[str, Any] | list[Any], comments: Iterable[str] = ()) -> str:
    lines = [f"# {line}".rstrip() for comment in comments for line in comment.splitlines() or [""]]
    for key, value in (spec if isinstance(spec, Mapping) else {"layers": spec}).items():
        if key == "layers" and isinstance(value, list | tuple) and value:
            lines += ["layers:", *(line for entry in value for line in _entry(entry))]
        else:
            lines.append(f"{_inline(key)}: {_inline(value)}")
    return "\n".join(lines) + "\n"


def _entry(entry: Any) -> list[str]:
    if not (isinstance(entry, dict) and isinstance(entry.get("residual"), list) and entry["residual"]):
        return [f"  - {_inline(entry)}"]
    lines = []
    for key, value in entry.items():
        parts = [f"  - {_inline(part)}" for part in value] if key == "residual" else []
        lines += [f"{_inline(key)}:" + ("" if parts else f" {_inline(value)}"), *parts]
    return [f"  {' ' if index else '-'} {line}" for index, line in enumerate(lines)]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # In single quotes, a line break would go on in the next line, where a CI runner may take it for a command.
        return super().represent_scalar(tag, value, '"' if "\n" in value else style)


def _inline(value: Any) -> str:
    try:
        text: str = yaml.dump(
            [value], None, _Dumper, default_flow_style=True, allow_unicode=True, sort_keys=False, width=1 << 30
        )
    except (yaml.YAMLError, RecursionError):
        raise RfcliError(f"a spec holds only text, numbers, lists and mappings; got {value!r}") from None
    return text.strip()[1:-1]

"""Finds the integers in a model's attributes, config and code. They reveal its chunk and window sizes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType

from torch import nn
from torch.jit import ScriptModule

from rfcli.model.reachable import Reachable, contents
from rfcli.model.torchscript import script_literals

_LENGTH = re.compile(r"chunk|window|block_(size|len)|segment_(size|len)|context_(size|len)|(attention|attn)_span")
_COUNT = re.compile(r"(^|_)(n|num|max|layers?|dim|id)(_|$)")
_PADDING_TOKEN = re.compile(r"(.*_)?(pad|pad(ding)?_?(token)?_?(id|idx|index|token|value))", re.IGNORECASE)
_MOST_ITEMS = 512
"""A larger container holds data, such as a vocabulary."""


@dataclass(frozen=True)
class Numbers:
    lengths: dict[int, str]
    """The integers that are named like a chunk or window size, each with its name."""
    others: frozenset[int]
    """Every integer that was found, named or literal."""
    padding_tokens: frozenset[int]


def numbers_of(model: nn.Module) -> Numbers:
    reachable = Reachable(list(model.modules()))
    named = [(name, number) for name, value in _named_values(reachable) for number in _integers(value)]
    lengths = {number: name for name, number in named if _LENGTH.search(name.lower()) and not _COUNT.search(name)}
    literals = [number for code in reachable.code for number in _literals(code)]
    literals += script_literals(model, (value for _, value in _named_values(reachable)))
    tokens = (number for name, number in named if _PADDING_TOKEN.fullmatch(name))
    return Numbers(lengths, frozenset([*(number for _, number in named), *literals]), frozenset(tokens))


def _named_values(found: Reachable) -> Iterator[tuple[str, object]]:
    tables = [contents(*pair) for pair in found.containers if _is_a_small_mapping(*pair)]
    tables += [[part for pair in vars(kind).items() for part in pair] for kind in found.classes]
    for table in tables:
        yield from ((name, value) for name, value in zip(table[::2], table[1::2]) if isinstance(name, str))
    for namespace, names in found.variables.values():
        yield from ((name, namespace.get(name)) for name in sorted(names))
    yield from found.closed_over
    yield from (
        (name, getattr(owner, name, None)) for owner, name in found.attributes if isinstance(owner, ScriptModule)
    )


def _is_a_small_mapping(container: object, kind: type) -> bool:
    return issubclass(kind, dict) and 0 < kind.__len__(container) <= _MOST_ITEMS  # type: ignore[arg-type]


def _integers(value: object) -> Iterable[int]:
    parts = value if type(value) in (list, tuple) and len(value) <= _MOST_ITEMS else [value]  # type: ignore[arg-type]
    return [part for part in parts if type(part) is int]  # type: ignore[attr-defined]


def _literals(code: CodeType) -> Iterator[int]:
    for constant in code.co_consts:
        yield from _literals(constant) if isinstance(constant, CodeType) else _integers(constant)

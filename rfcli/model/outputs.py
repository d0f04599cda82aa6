"""Finds the tensors in whatever a model returns."""

import re
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from inspect import ismemberdescriptor
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from rfcli.errors import RfcliError, listing

_MAX_DEPTH = 12
_SKIPPED_TYPES = (
    *(type(None), Number, str, bytes, Enum, range, slice, type, np.ndarray, np.generic),
    *(torch.dtype, torch.device, nn.Module, torch.distributions.constraints.Constraint),
)
"""Types that are skipped. An input-dependent number or array is noticed where it leaves PyTorch."""
_HEAP_TYPE_FLAG = 1 << 9


def first_tensor(value: Any) -> torch.Tensor | None:
    """Returns the tensor itself, or the first tensor in a list, tuple or dict; otherwise None."""
    plain = isinstance(value, torch.Tensor | list | tuple | dict)
    return next(iter(named_tensors(value).values()), None) if plain else None


def named_tensors(result: Any) -> dict[str, torch.Tensor]:
    """Returns each tensor in a result by its path, such as `output[0].logits`."""
    return {name: leaf for name, leaf in _leaves(result, "output", ()) if isinstance(leaf, torch.Tensor)}


def picked(result: Any, path: str) -> Any:
    """Returns the part of a result that a path of keys, attributes and indices names, such as `hidden_states.-1`."""
    for key in filter(None, re.split(r"[].\[\'\"]", path)):
        parts = {} if isinstance(result, torch.Tensor) else dict(_parts(result) or ())
        parts = {name.strip(".[]'"): part for name, part in parts.items()}
        fields = dict(zip(getattr(result, "_fields", ()), parts.values()))
        if key in parts or key in fields:
            result = (parts | fields)[key]
        elif re.fullmatch(r"-?[0-9]+", key) and -len(parts) <= int(key) < len(parts):
            result = list(parts.values())[int(key)]
        else:
            has = f"has {listing(list(fields or parts)[:12])}" if parts else f"is a single {type(result).__name__}"
            raise RfcliError(f"--pick {path}: the result has no {key!r}; it {has}")
    return result


def with_steps_stacked(result: Any, lists: Collection[str]) -> "_Named":
    """Returns the result with each named list stacked into one tensor, along a new last dimension."""
    parts: dict[str, Any] = {}
    for name, leaf in _leaves(result, "output", ()):
        if (list_path := list_name(name)) in lists:
            parts.setdefault(list_path, []).append(leaf)
        else:
            parts[name] = leaf
    return _Named({name: torch.stack(part, -1) if name in lists else part for name, part in parts.items()})


def list_name(name: str) -> str:
    """Returns the name that an item shares with the others of its list.

    >>> list_name("output[1][17]")
    'output[1][:]'
    """
    return re.sub(r"\[\d+\](?!.*\[\d+\])", "[:]", name)


class _Named(dict[str, Any]):
    """A flattened result, whose keys are already the paths of its parts."""


def opaque_parts(result: Any) -> dict[str, Any]:
    """Returns the parts of a result that may hold a tensor but cannot be inspected, such as a generator."""
    leaves = _leaves(result, "output", ())
    return {name: leaf for name, leaf in leaves if not (isinstance(leaf, torch.Tensor) or _is_a_cache(leaf))}


def caches(result: Any) -> list[str]:
    """Returns the paths of transformers' key-value caches in a result. They are state, and are not judged."""
    return [name for name, leaf in _leaves(result, "output", ()) if _is_a_cache(leaf)]


def _is_a_cache(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def _leaves(value: Any, name: str, around: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Yields each leaf of a result with its path. `around` holds the ids of the enclosing containers."""
    if isinstance(value, _Named):
        yield from value.items()
        return
    if isinstance(value, _SKIPPED_TYPES) or id(value) in around:
        return
    is_leaf = isinstance(value, torch.Tensor) or _is_a_cache(value) or len(around) == _MAX_DEPTH
    parts = None if is_leaf else _parts(value)
    if parts is None:
        yield name, value
    for suffix, part in parts or ():
        yield from _leaves(part, name + suffix, (*around, id(value)))


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    """Returns a value's items or attributes, each with its suffix for a path; None if it cannot be inspected."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, list | tuple | deque | set | frozenset):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    kinds = type(value).__mro__[:-1]
    if not isinstance(value, SimpleNamespace) and not all(map(_is_plain_class, kinds)):
        return None
    slots = [name for kind in kinds for name, member in vars(kind).items() if ismemberdescriptor(member)]
    names = [*getattr(value, "__dict__", ()), *(name for name in slots if name != "__dict__")]
    return [(f".{name}", getattr(value, name, None)) for name in names]


def _is_plain_class(kind: type) -> bool:
    """Whether the class keeps all of an instance's state in attributes. An extension's class has its own `__new__`."""
    return bool(kind.__flags__ & _HEAP_TYPE_FLAG) and isinstance(vars(kind).get("__new__"), staticmethod | None)

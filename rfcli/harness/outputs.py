"""Finds the tensors in whatever a model returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

_DEEPEST = 8


@dataclass(frozen=True)
class Outlet:
    """Where a layer's result can be had without tracing: from a module, or else among the model's outputs."""

    codes: tuple[NDArray[np.int32], ...] | None
    """Per axis, each element's position."""
    module: str | None = None
    output: str = ""


def first_tensor(value: Any) -> torch.Tensor | None:
    plain = isinstance(value, torch.Tensor | list | tuple | dict)
    return next((tensor for _, tensor in named_tensors(value)), None) if plain else None


def named_tensors(value: Any, name: str = "output", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif depth < _DEEPEST:
        for suffix, part in _parts(value):
            yield from named_tensors(part, name + suffix, depth + 1)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    if is_dataclass(value):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in fields(value)]
    # A key-value cache is the model's state for its next call, not a result.
    if isinstance(value, nn.Module | type) or type(value).__name__.endswith("Cache"):
        return []
    return [(f".{key}", part) for key, part in getattr(value, "__dict__", {}).items()]

"""Sees the ATen operators that a model calls, and reads their arguments."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorHook(TorchDispatchMode):
    """While it is entered, `handler(func, args, kwargs)` runs in place of each operator."""

    def __init__(self, handler: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self.handler(func, args, kwargs or {})


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        arg.name: args[index] if index < len(args) else kwargs.get(arg.name, arg.default_value)
        for index, arg in enumerate(func._schema.arguments)
    }


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not func._schema.is_mutable:
        return []
    named = by_name(func, args, kwargs)
    return tensors_in(named[arg.name] for arg in func._schema.arguments if arg.alias_info and arg.alias_info.is_write)

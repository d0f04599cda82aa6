"""Sees the ATen operators that a model calls, and reads their schemas.

Every use of PyTorch's private interfaces is in this file, so a new release of PyTorch can break only this one.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only as map_only

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
without_method_hooks = torch._C.DisableTorchFunction


class Invocation:
    """One call of an operator that is about to run."""

    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs, self.name = func, args, kwargs, plain_name(func)
        self.overload = f"{self.name}.{func._overloadname}"
        schema = func._schema.arguments
        self.defaults = {arg.name: arg.default_value for arg in schema}
        self.named = self.defaults | dict(zip(self.defaults, args)) | kwargs
        self.inputs = tensors_in(self.named.values())
        self.written = tensors_in(self.named[arg.name] for arg in schema if arg.alias_info and arg.alias_info.is_write)
        self.is_view = bool(func.is_view) and func.namespace == "aten"
        self.has_pieces = bool(func.has_kernel_for_dispatch_key(_COMPOSITE))
        """PyTorch can run it as a series of simpler operators."""

    def run(self) -> Any:
        """Runs it. A model whose parameters take no memory may still have real buffers and masks."""
        args, kwargs = self.args, self.kwargs
        if len({tensor.is_meta for tensor in self.inputs}) > 1:
            args, kwargs = map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        if self.func is torch.ops.aten.batch_norm.default and args[0].is_meta:
            return torch.empty_like(args[0])  # PyTorch's own way to this shape takes a third of a DenseNet's trace.
        return self.func(*args, **kwargs)

    def run_in_pieces(self) -> Any:
        return self.func._op_dk(_COMPOSITE, *self.args, **self.kwargs)


class OperatorHook(TorchDispatchMode):
    """While it is entered, `handler` runs in place of each operator."""

    def __init__(self, handler: Callable[[Invocation], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_method_hooks():
            return self.handler(Invocation(func, args, kwargs or {}))


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


@cache
def plain_name(func: Any) -> str:
    """Gives the name that an operator shares with its in-place form."""
    name: str = func.overloadpacket.__name__
    return name.strip("_").removeprefix("i") if name.startswith("__") else name.rstrip("_")


@cache
def out_of_place(func: Any) -> Any:
    """Gives the form of the operator that takes the same arguments and writes to none; None if there is none."""
    if not func._schema.is_mutable:
        return func
    name = f"__{plain_name(func)}__" if func.overloadpacket.__name__.startswith("__") else plain_name(func)

    def signature(form: Any) -> list[tuple[str, str]]:
        return [(arg.name, str(arg.type)) for arg in form._schema.arguments if not arg.is_out]

    packet = getattr(torch.ops.aten, name, None)
    forms = (getattr(packet, overload) for overload in (packet.overloads() if packet else ()))
    return next((form for form in forms if not form._schema.is_mutable and signature(form) == signature(func)), None)


def call_by_name(func: Any, named: dict[str, Any]) -> Any:
    arguments = func._schema.arguments
    positional = (named[arg.name] for arg in arguments if not arg.kwarg_only)
    return func(*positional, **{arg.name: named[arg.name] for arg in arguments if arg.kwarg_only})


def shares(first: torch.Tensor, second: torch.Tensor) -> bool:
    strided = first.layout == second.layout == torch.strided
    return strided and first.untyped_storage() is second.untyped_storage()


@contextmanager
def after_each_module(hook: Callable[..., None]) -> Iterator[None]:
    """Calls `hook(module, args, kwargs, output)` after every module, also after one that raises."""

    def forward_hook(module: torch.nn.Module, args: Any, *rest: Any) -> None:
        hook(module, args, *(rest if rest[1:] else ({}, *rest)))  # After an exception, PyTorch leaves kwargs out.

    with register_module_forward_hook(forward_hook, with_kwargs=True, always_call=True) as handle:
        try:
            yield
        finally:  # The handle leaves this entry behind.
            torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def uncompiled() -> AbstractContextManager[Any]:
    """Runs compiled modules as they were written, without importing the compiler if nothing has."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()

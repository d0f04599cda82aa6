"""What the tracer asks of an ATen operator."""

from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


@cache
def plain_name(func: Any) -> str:
    """The name that an operator shares with its in-place form."""
    name: str = func.overloadpacket.__name__
    return name.strip("_").removeprefix("i") if name.startswith("__") else name.rstrip("_")


@cache
def out_of_place(func: Any) -> Any:
    """The form of the operator that takes the same arguments and writes to none; None if there is none."""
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


def is_view(func: Any) -> bool:
    return bool(func.is_view) and func.namespace == "aten"


def shares(first: torch.Tensor, second: torch.Tensor) -> bool:
    strided = first.layout == second.layout == torch.strided
    return strided and first.untyped_storage() is second.untyped_storage()


def run(func: Any, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> Any:
    """Runs the operator. A model whose parameters take no memory may still have real buffers and masks."""
    if any(tensor.is_meta for tensor in inputs) and not all(tensor.is_meta for tensor in inputs):
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    if func is torch.ops.aten.batch_norm.default and args[0].is_meta:
        return torch.empty_like(args[0])  # PyTorch's own way to this shape takes a third of a DenseNet's trace.
    return func(*args, **kwargs)

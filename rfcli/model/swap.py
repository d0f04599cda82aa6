"""Runs the part of a model after one of its modules: the whole model runs, and that module's result is swapped.

The swapped tensor is the first input of the loaded model, so every trace and every probe starts from it. The model's
own inputs follow. They are sized to fit it, and have no axes, so that nothing follows or perturbs them.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import count
from math import ceil
from typing import Any

import torch
from torch import nn

from rfcli.model.foreign import Foreign
from rfcli.model.inputs import Input
from rfcli.model.outputs import first_tensor
from rfcli.network import TIME


@dataclass(frozen=True)
class Swap:
    """The call of a module whose first tensor is replaced."""

    path: str
    turn: int
    names_in_front: tuple[str, ...] = ()
    """The names of the layers that do not come after it. The others are numbered as they are in the whole model."""
    narrowed: tuple[tuple[int, int], ...] = ()
    """The tensor's dimensions that have another size in a narrowed copy, each with that size."""
    dim_order: tuple[int, ...] = ()
    """The tensor's dimensions as they lie in memory, if it is not contiguous."""

    def laid_out(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor with its dimensions in the module's own order in memory, which a later `view` needs."""
        if not self.dim_order or _lies_in(tensor, self.dim_order):
            return tensor
        return torch.empty_permuted(tensor.shape, self.dim_order, dtype=tensor.dtype, device=tensor.device).copy_(
            tensor
        )

    def in_the_narrowed_copy(self, given: Input) -> Input:
        sizes = dict(self.narrowed)
        return replace(given, shape=tuple(sizes.get(dim, size) for dim, size in enumerate(given.shape)))

    @contextmanager
    def applied(self, model: nn.Module, tensor: torch.Tensor) -> Iterator[None]:
        turns, in_front = count(1), ExitStack()

        def swap(module: nn.Module, args: Any, output: Any) -> Any:
            old = first_tensor(output) if next(turns) == self.turn else None
            if old is None:
                return None
            in_front.close()  # What is judged runs as it usually does.
            new = self.laid_out(tensor)
            if old.requires_grad and torch.is_grad_enabled() and not new.requires_grad:
                _InTheGraph.apply(new, old)
            return _with_tensor(output, old, new)

        with in_front, nn.Module.register_forward_hook(model.get_submodule(self.path), swap, prepend=True):
            in_front.enter_context(without_fast_paths())
            with model.overriding(self.path, tensor) if isinstance(model, Foreign) else nullcontext():
                yield


class _InTheGraph(torch.autograd.Function):
    """Makes a tensor require a gradient as another does. It stays the same object, and may be written in place."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None


def dim_order_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the dimensions as they lie in memory, the outermost first; none if the tensor is contiguous."""
    strides = tensor.stride()
    return () if tensor.is_contiguous() else tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def _lies_in(tensor: torch.Tensor, dim_order: tuple[int, ...]) -> bool:
    strides = [tensor.stride(dim) for dim in dim_order if tensor.shape[dim] > 1]
    return strides == sorted(strides, reverse=True)


@contextmanager
def without_fast_paths() -> Iterator[None]:
    """Makes PyTorch's transformer layers call their modules, and hand on plain tensors."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _with_tensor(value: Any, old: torch.Tensor, new: torch.Tensor) -> Any:
    """Returns a copy of a module's result with one tensor replaced, wherever it occurs."""
    if isinstance(value, list | tuple):
        parts = [_with_tensor(part, old, new) for part in value]
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    if isinstance(value, dict):
        changed = copy(value)
        for key, part in value.items():
            changed[key] = _with_tensor(part, old, new)
        return changed
    return new if value is old else value


@dataclass(frozen=True)
class AxisSizes:
    """The size of the model's input and of the swapped tensor along one axis, and the jump that links the two."""

    axis: str
    at_input: int
    swapped: int
    jump: Fraction

    def input_size(self, swapped: int) -> int:
        return max(1, self.at_input + ceil((swapped - self.swapped) * self.jump))


@dataclass(frozen=True, kw_only=True)
class FrontInput(Input):
    """One of the model's own inputs, which runs the part in front of the swap."""

    inner: Input
    links: tuple[AxisSizes, ...]
    length: int
    """The number of steps in the model's first input."""

    @classmethod
    def of(cls, given: Input, links: tuple[AxisSizes, ...], length: int) -> "FrontInput":
        return cls(
            given.shape,
            "C" * len(given.shape),
            given.dtype,
            vocabulary=given.vocabulary,
            name=given.name,
            is_given_mask=given.is_constant or given.is_padding_mask,
            inner=given,
            links=links,
            length=length,
        )

    def resized(self, lengths: Mapping[str, int]) -> "FrontInput":
        sizes = {link.axis: link.input_size(lengths[link.axis]) for link in self.links if link.axis in lengths}
        inner = self.inner.resized(sizes | {key: size for key, size in lengths.items() if key == "batch"})
        return replace(self, shape=inner.shape, inner=inner, length=sizes.get(TIME, self.length))

    def sample(self, model: nn.Module, generator: torch.Generator, scale: float = 1) -> torch.Tensor:
        """Draws the input's values. A padding mask hides nothing, and lengths are full."""
        inner = replace(self.inner, vocabulary=self.vocabulary)
        if inner.is_length:
            inner = inner.holding(int(inner.rate * self.length))
        return inner.hiding_nothing().sample(model, generator, scale)

    def __str__(self) -> str:
        return str(self.inner)

"""Lower and upper bounds on the elements of variable integer tensors, such as the indices of a masked top-k."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from operator import attrgetter
from typing import Any

import torch

from rfcli.frontends.pytorch.trace.constants.parts import ConstantPart, ranked_last
from rfcli.frontends.pytorch.trace.constants.propagation import ConstantPropagation
from rfcli.model.operators import Invocation, call_by_name, map_only, out_of_place

_RANKING_OPERATORS = ("topk", "sort", "argsort", "argmax", "argmin", "max", "min")
_MONOTONIC = {
    *("to", "_to_copy", "clone", "contiguous", "reshape", "flatten", "cat", "stack", "repeat", "pad"),
    *("constant_pad_nd", "add", "clamp", "clamp_min", "clamp_max", "maximum", "minimum", "where", "masked_fill"),
}
"""Operators that are monotonic in every argument: no element of the result falls as an argument rises."""
_MONOTONIC_IN_FIRST = ("sub", "searchsorted", "bucketize", "repeat_interleave", "index_select")
_SCALE = ("mul", "div", "floor_divide")
_CARRY_BOUNDS = {*_MONOTONIC, *_MONOTONIC_IN_FIRST, *_SCALE}
_CONDITIONS = {"condition", "mask"}
_INDEX_TYPES = (torch.int32, torch.int64)
_MOST_RANGES = 8


@dataclass(frozen=True, eq=False)
class Bounds:
    """For each element, some ranges of which one holds its value. An index that may be -1 for "none" needs two.

    Both tensors are on the CPU. Their first dimension runs over the ranges, and the rest broadcast to the shape.
    """

    least: torch.Tensor
    most: torch.Tensor

    @property
    def hull(self) -> "Bounds":
        """The single range that contains all the ranges."""
        return Bounds(self.least.amin(0, keepdim=True), self.most.amax(0, keepdim=True))

    def of(self, tensor: torch.Tensor) -> "Bounds | None":
        """Returns the bounds in the layout of the tensor's storage, so that they serve any view of it.

        Returns None unless the tensor has an index dtype and fills its storage.
        """
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        if tensor.dtype not in _INDEX_TYPES or elements != tensor.numel():
            return None
        flat = Bounds(*(torch.empty(len(self.least), elements, dtype=torch.long) for _ in range(2)))
        flat.viewed_as(tensor).least.copy_(self.least)
        flat.viewed_as(tensor).most.copy_(self.most)
        return flat

    def viewed_as(self, tensor: torch.Tensor) -> "Bounds":
        """Returns the bounds of one view, from bounds in the layout of its storage."""
        layout = (len(self.least), *tensor.shape), (self.least.shape[1], *tensor.stride()), tensor.storage_offset()
        return Bounds(self.least.as_strided(*layout), self.most.as_strided(*layout))


def bounds_of(constants: ConstantPropagation, tensor: torch.Tensor) -> Bounds | None:
    flat = constants.fact(tensor, Bounds)
    return flat.viewed_as(tensor) if flat and tensor.dtype in _INDEX_TYPES else None


def bounds_of_result(constants: ConstantPropagation, invoked: Invocation) -> Bounds | None:
    """Returns the bounds of an operator's last result. Call this before the operator runs: it may write in place."""
    name, inputs = invoked.name, invoked.inputs
    if name in _RANKING_OPERATORS and invoked.named.get("dim") is not None:
        return _bounds_of_ranking(constants, invoked) if inputs[0].dim() and inputs[0].numel() else None
    if name not in _CARRY_BOUNDS or not constants.has_facts or invoked.named.get("alpha", 1) != 1:
        return None
    bounded = {id(tensor): known for tensor in inputs if (known := bounds_of(constants, tensor))}
    if bounded and name in _SCALE and not _is_positive_constant(constants, invoked.named["other"]):
        return None
    if not bounded or out_of_place(invoked.func) is None:
        return None
    if len(bounded) > 1 or any(len(bounds.least) >= _MOST_RANGES for bounds in bounded.values()):
        bounded = {key: bounds.hull for key, bounds in bounded.items()}
    ranges = range(max(len(bounds.least) for bounds in bounded.values()))
    answers = (False, True) if invoked.named.keys() & _CONDITIONS else (False,)

    def run(pick: Callable[[Bounds], torch.Tensor], turn: int, answer: bool) -> Any:
        def bound(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if name in _CONDITIONS:
                part = constants.constant_part(tensor) or ConstantPart.none_of(tensor)
                return torch.where(part.variable, answer, part.value.bool()).expand(tensor.shape)
            if id(tensor) in bounded and (name == "self" or invoked.name in _MONOTONIC):
                return pick(bounded[id(tensor)])[turn].to(tensor.dtype).contiguous()
            if not constants.is_constant(tensor):
                raise LookupError
            return tensor.cpu()

        named = {key: map_only(torch.Tensor, partial(bound, key), value) for key, value in invoked.named.items()}
        return call_by_name(out_of_place(invoked.func), named | {"device": torch.device("cpu")})

    try:
        ends = [[run(attrgetter(end), *case) for case in product(ranges, answers)] for end in ("least", "most")]
    except (LookupError, RuntimeError):  # An argument is variable and has no bounds, or the operator is about to raise.
        return None
    return Bounds(torch.stack(ends[0]), torch.stack(ends[1]))


def _is_positive_constant(constants: ConstantPropagation, factor: Any) -> bool:
    return (
        bool(constants.is_constant(factor) and (factor > 0).all())
        if isinstance(factor, torch.Tensor)
        else bool(factor > 0)
    )


def _bounds_of_ranking(constants: ConstantPropagation, invoked: Invocation) -> Bounds | None:
    """Bounds the indices that a top-k, sort or argmax returns. Masked scores are chosen only after all the others."""
    scores, named = invoked.inputs[0], invoked.named
    dim = named["dim"] % scores.dim()
    size, whole = scores.shape[dim], Bounds(torch.tensor([0]), torch.tensor([scores.shape[dim] - 1]))
    hidden = ranked_last(constants.constant_part(scores), invoked.name, named) if constants.has_part(scores) else None
    if hidden is None:
        return whole if invoked.name not in ("sort", "argsort") else None
    places = torch.arange(size).reshape([-1 if other == dim else 1 for other in range(scores.dim())])
    first, last = places.where(~hidden, size).amin(dim, True), places.where(~hidden, -1).amax(dim, True)
    ranks = places.narrow(dim, 0, named.get("k", size if "sort" in invoked.name else 1))
    is_unmasked = ranks < (~hidden).sum(dim, keepdim=True)
    ends = first.where(is_unmasked, 0), last.where(is_unmasked, size - 1)
    return Bounds(*((bound if named.get("keepdim", True) else bound.squeeze(dim))[None] for bound in ends))


def out_of_bounds(constants: ConstantPropagation, invoked: Invocation) -> ConstantPart | None:
    """Returns the elements of a `scatter` or a `one_hot` that stay constant, since no index can point at them."""
    if invoked.name not in ("scatter", "scatter_add", "one_hot"):
        return None
    named, is_one_hot = invoked.named, invoked.name == "one_hot"
    index = named["self" if is_one_hot else "index"]
    if (bounds := bounds_of(constants, index)) is None:
        return None
    if is_one_hot:
        places = torch.arange(max(named["num_classes"], 0))
        variable = (places >= bounds.least.min()) & (places <= bounds.most.max())
        return ConstantPart((*index.shape, len(places)), torch.tensor(0), variable) if len(places) else None
    target, dim = named["self"], named["dim"] % index.dim()
    part = constants.constant_part(target)
    if part is None or any(index.shape[other] != target.shape[other] for other in range(index.dim()) if other != dim):
        return None
    changes = torch.zeros([size + (other == dim) for other, size in enumerate(target.shape)], dtype=torch.long)
    for ends, step in ((bounds.least, 1), (bounds.most + 1, -1)):
        for end in ends:
            changes.scatter_add_(dim, end.clamp(0, target.shape[dim]), torch.full(index.shape, step))
    reached = changes.cumsum(dim).narrow(dim, 0, target.shape[dim]) > 0
    return ConstantPart(part.shape, torch.where(reached, part.value.new_zeros(()), part.value), part.variable | reached)

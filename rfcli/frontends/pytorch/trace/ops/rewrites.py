"""Operators that are run as simpler ones, where PyTorch has no such form of them."""

from collections.abc import Callable
from typing import Any

import torch

from rfcli.frontends.pytorch.trace.constants import ConstantPropagation
from rfcli.model.operators import Invocation, call_by_name

_FUSED: dict[str, Callable[..., torch.Tensor]] = {
    "addcmul": lambda self, tensor1, tensor2, value: self + tensor1 * tensor2 * value,
    "addcdiv": lambda self, tensor1, tensor2, value: self + tensor1 / tensor2 * value,
    "lerp": lambda self, end, weight: self * (1 - weight) + end * weight,
}
"""A mask among their arguments hides only one of the others."""
RESTATED: dict[str, Callable[..., torch.Tensor]] = {
    "take": lambda self, index: self.flatten()[index],
    "masked_select": lambda self, mask: (both := torch.broadcast_tensors(self, mask))[0][both[1]],
    "masked_scatter": lambda self, mask, source: _scattered(self, mask.expand(self.shape), source.flatten()),
}


_MASKABLE = ("index", "index_put", "_index_put_impl")
REWRITTEN = {*_FUSED, *RESTATED, *_MASKABLE}


def _scattered(target: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return torch.where(mask, source[mask.flatten().cumsum(0).sub(1).clamp(min=0)].view(mask.shape), target)


def rewritten(
    invoked: Invocation, constants: ConstantPropagation, may_select: Callable[[torch.Tensor], bool]
) -> Callable[[], Any] | None:
    """Returns a function that does the call's work with other operators; None if the call is to run as it is."""
    name, named = invoked.name, invoked.named
    if name in _MASKABLE:
        masks = [index for index in named["indices"] if index is not None and index.dtype == torch.bool]
        is_a_fill = "values" in named and named["values"].numel() == 1 and len(masks) == len(invoked.inputs) - 2
        if masks and all(map(may_select, masks)) and all(mask.numel() > 1 for mask in masks) and not is_a_fill:
            return lambda: call_by_name(invoked.func, named | {"indices": _as_numbers(named["indices"])})
    has_mask = name in _FUSED and any(
        constants.has_part(given) or constants.is_constant(given) for given in invoked.inputs
    )
    if not (has_mask or name in RESTATED) or invoked.func.namespace != "aten":
        return None
    if not all(tensor.numel() for tensor in invoked.inputs):
        return None

    def run() -> torch.Tensor:
        result = (_FUSED | RESTATED)[name](**{key: value for key, value in named.items() if key not in invoked.outs})
        return invoked.written[0].resize_(result.shape).copy_(result) if invoked.outs else _into(invoked, result)

    return run


def _into(invoked: Invocation, result: torch.Tensor) -> torch.Tensor:
    return invoked.written[0].copy_(result) if invoked.written else result


def _as_numbers(indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    each = (
        index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index] for index in indices
    )
    return [index for group in each for index in group]

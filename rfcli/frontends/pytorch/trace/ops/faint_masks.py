"""Lets one trace take a fill as faint as Swin's -100 for a mask. Any other trace takes it for a value.

Scores overcome such a fill too easily for a verdict to rest on it. Tiles may, once the scores have been measured.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from rfcli.frontends.pytorch.trace.constants import ConstantPropagation
from rfcli.frontends.pytorch.trace.constants.parts import WEAK_MASK
from rfcli.model.operators import Invocation, call_by_name

FILLS = {"add": ("self", "other"), "masked_fill": ("value",), "scaled_dot_product_attention": ("attn_mask",)}
"""By operator, the arguments that may hold a mask's fill."""
_FAINTEST = -99
_GAIN = 100
"""The factor that turns a faint fill into one that counts as a mask."""


@dataclass
class FaintMasks:
    gain: int = 1
    """The factor by which the trace has multiplied some fills."""


_ACTIVE: ContextVar[FaintMasks | None] = ContextVar("faint_masks", default=None)


@contextmanager
def counting_faint_masks() -> Iterator[FaintMasks]:
    """In this context, the score of a soft mask is the most by which a masked score exceeds those open in its row."""
    token = _ACTIVE.set(masks := FaintMasks())
    try:
        yield masks
    finally:
        _ACTIVE.reset(token)


def counts_faint_masks() -> bool:
    return _ACTIVE.get() is not None


def with_stronger_fills(invoked: Invocation, constants: ConstantPropagation) -> Callable[[], Any] | None:
    """Returns a function that does the call with its faint fills multiplied; None if the call is to run as it is."""
    masks = _ACTIVE.get()
    if masks is None or invoked.func.namespace != "aten":
        return None

    def has_faint_fill(value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return value.is_floating_point() and constants.is_constant(value) and bool(_is_faint(value).any())
        return invoked.name == "masked_fill" and _is_faint(value)

    given = {name: invoked.named[name] for name in FILLS[invoked.name] if invoked.named[name] is not None}
    faint = {name: value for name, value in given.items() if has_faint_fill(value)}
    if not faint or any(value is written for value in faint.values() for written in invoked.written):
        return None
    masks.gain = _GAIN
    return lambda: call_by_name(invoked.func, invoked.named | {name: _stronger(fill) for name, fill in faint.items()})


def _is_faint(fill: Any) -> Any:
    return (fill > WEAK_MASK) & (fill <= _FAINTEST)


def _stronger(fill: Any) -> Any:
    return torch.where(_is_faint(fill), fill * _GAIN, fill) if isinstance(fill, torch.Tensor) else fill * _GAIN

"""Follows tokens whose separators lie at known places, so that a search for those gives a constant."""

from dataclasses import dataclass

import torch

from rfcli.frontends.pytorch.trace.constants import ConstantPropagation
from rfcli.model.operators import Invocation

_COPIES = {"clone", "contiguous", "_to_copy", "to", "reshape", "flatten", "roll", "pad", "constant_pad_nd", "cat"}
_SEARCHES = ("eq", "ne", "isin")


@dataclass(frozen=True)
class Separated:
    """A fact about tokens: which of them equal `separator` is the same for every input."""

    separator: int


def of_result(constants: ConstantPropagation, invoked: Invocation) -> Separated | None:
    """Returns the fact that holds for a copy of such tokens, which may be moved and joined with constants."""
    if invoked.name not in _COPIES or not constants.has_facts or invoked.named.get("dtype") not in (None, torch.int64):
        return None
    facts = {constants.fact(tensor, Separated) for tensor in invoked.inputs if not constants.is_constant(tensor)}
    return facts.pop() if len(facts) == 1 else None


def is_searched_for(constants: ConstantPropagation, invoked: Invocation) -> bool:
    """Whether the operator compares such tokens with their separator, and with nothing else."""
    if invoked.name not in _SEARCHES or not constants.has_facts or invoked.written:
        return False
    tokens, wanted, *_ = invoked.named.values()
    fact = constants.fact(tokens, Separated) if isinstance(tokens, torch.Tensor) else None
    if fact is None or (isinstance(wanted, torch.Tensor) and not constants.is_constant(wanted)):
        return False
    return bool((torch.as_tensor(wanted) == fact.separator).all())

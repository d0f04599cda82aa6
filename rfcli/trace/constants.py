"""Tensors that do not depend on the input: which are weights, and which are fixed structure such as masks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

_KEEP_ZEROS = {
    "mul",
    "masked_fill",
    "tril",
    "triu",
    "where",
    "to",
    "_to_copy",
    "clone",
    "contiguous",
    "reshape",
}


@dataclass(frozen=True)
class _Origin:
    parameters: frozenset[nn.Parameter] = frozenset()
    stand_in: torch.Tensor | None = None
    """For a masked weight: a storage laid out like its own, with 0 where the mask is and 1 elsewhere."""


class Constants:
    """A constant with an origin is a weight, a random draw or a second input: its values prove nothing."""

    def __init__(self, model: nn.Module) -> None:
        self._origins: WeakKeyDictionary[torch.UntypedStorage, _Origin] = WeakKeyDictionary()
        self._counted: set[nn.Parameter] = set()
        for parameter in model.parameters():
            self._mark(parameter, _Origin(self.parameters_in([parameter]) | {parameter}))

    def mark_arbitrary(self, tensor: torch.Tensor) -> None:
        self._mark(tensor, _Origin())

    def is_fixed(self, tensor: torch.Tensor) -> bool:
        return self._origin(tensor) is None and not tensor.is_meta

    def structure(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A tensor whose zeros stay zeros whatever the weights are; None if nothing is known."""
        origin = self._origin(tensor)
        if origin is None or origin.stand_in is None:
            return tensor if self.is_fixed(tensor) else None
        return origin.stand_in.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def parameters_in(self, tensors: Iterable[torch.Tensor]) -> frozenset[nn.Parameter]:
        origins = filter(None, map(self._origin, tensors))
        return frozenset(parameter for origin in origins for parameter in origin.parameters)

    def first_use(self, tensors: Iterable[torch.Tensor]) -> int:
        """The parameters behind these tensors that no earlier layer has used."""
        fresh = self.parameters_in(tensors) - self._counted
        self._counted |= fresh
        return sum(parameter.numel() for parameter in fresh)

    def derive(
        self,
        func: Any,
        arguments: tuple[Any, Any],
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        *,
        reads_values: bool,
    ) -> None:
        """Records the results of an operation on constants alone."""
        inputs = inputs if reads_values else ()
        if torch.Tag.nondeterministic_seeded not in func.tags and not any(map(self._origin, inputs)):
            return
        name = func.overloadpacket.__name__.rstrip("_")
        for output in outputs:
            is_view = not func._schema.is_mutable and any(shares(output, tensor) for tensor in inputs)
            if not is_view:
                stand_in = self._stand_in(func, arguments, output) if name in _KEEP_ZEROS else None
                self._mark(output, _Origin(self.parameters_in(inputs), stand_in))

    def _stand_in(self, func: Callable[..., Any], arguments: tuple[Any, Any], output: torch.Tensor) -> Any:
        def replaced(tensor: torch.Tensor) -> torch.Tensor:
            known = self.structure(tensor)
            if known is None and tensor.dtype == torch.bool:
                raise LookupError  # A learned or random mask is no structure.
            return torch.ones_like(tensor) if known is None else known.clone()

        whole = output.untyped_storage().nbytes() == output.numel() * output.element_size()
        if output.is_meta or not whole or output.dim() < 2:
            return None
        try:
            args, kwargs = tree_map_only(torch.Tensor, replaced, arguments)
        except LookupError:
            return None
        kept = func(*args, **kwargs) != 0
        return None if kept.all() else torch.empty_like(output, dtype=torch.float32).copy_(kept)

    def _origin(self, tensor: torch.Tensor) -> _Origin | None:
        return self._origins.get(tensor.untyped_storage()) if tensor.layout == torch.strided else _Origin()

    def _mark(self, tensor: torch.Tensor, origin: _Origin) -> None:
        if tensor.layout == torch.strided:
            self._origins[tensor.untyped_storage()] = origin


def shares(first: torch.Tensor, second: torch.Tensor) -> bool:
    strided = first.layout == second.layout == torch.strided
    return strided and first.untyped_storage() is second.untyped_storage()

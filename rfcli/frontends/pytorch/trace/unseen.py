"""Notices values that no operator has made, such as the results of a C extension or of another thread."""

from collections.abc import Iterable
from typing import Any

import torch

from rfcli.frontends.pytorch.trace.by_storage import ByStorage
from rfcli.frontends.pytorch.trace.constants import ConstantPropagation
from rfcli.model.memory import has_memory

_LEAVE_UNSET = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_FILL_EVENLY = ("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full")


class Unseen:
    """Finds the tensors that were written out of the tracer's sight.

    One that no operator made may be a constant from a global or a closure. Then a second run meets the very same
    storage, whereas a result is made anew.
    """

    def __init__(self, constants: ConstantPropagation, met_before: set[torch.UntypedStorage]) -> None:
        self.storages: set[torch.UntypedStorage] = set()
        """The storages that this run has read, that no operator made, and that no earlier run has met."""
        self._constants, self._met_before = constants, met_before
        self._blanks: ByStorage[Any] = ByStorage()
        """What each tensor that no operator has touched yet was filled with."""

    def made(self, operator: str, result: Any) -> None:
        """Notes a blank tensor. An extension asks PyTorch for one, and then writes its result to the memory."""
        is_blank = operator in _LEAVE_UNSET or operator in _FILL_EVENLY
        if is_blank and has_memory(result) and result.numel() and not result.is_quantized:
            if operator in _LEAVE_UNSET:
                result.new_empty(0, dtype=torch.uint8).set_(result.untyped_storage()).zero_()
            self._blanks.put(result.untyped_storage(), result[(0,) * result.dim()].clone())

    def forget(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in filter(has_memory, tensors):
            self._blanks.pop(hash(tensor.untyped_storage()), None)

    def may_be(self, tensor: torch.Tensor) -> bool:
        is_blank = (
            bool(self._blanks) and tensor.layout == torch.strided and hash(tensor.untyped_storage()) in self._blanks
        )
        return is_blank or not self._constants.knows(tensor)

    def is_among(self, tensors: Iterable[torch.Tensor], *, reads_values: bool) -> bool:
        return any([self._is_unseen(tensor, reads_values) for tensor in tensors])  # noqa: C419 - each must be entered

    def _is_unseen(self, tensor: torch.Tensor, reads_values: bool) -> bool:
        if not self._constants.knows(tensor):
            self._constants.admit(tensor)
            if tensor.untyped_storage() in self._met_before:
                return False
            self.storages.add(tensor.untyped_storage())
            return True
        fill = self._blanks.pop(hash(tensor.untyped_storage()), None) if reads_values and has_memory(tensor) else None
        return fill is not None and fill.dtype == tensor.dtype and bool(((tensor != fill) & (fill == fill)).any())

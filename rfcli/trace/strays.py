"""Values that no operator has made: another thread, a C extension or numpy has, or they were there before.

Most are constants. To be sure, the model runs again on another input, and those that changed are suspects.
"""

import ctypes
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from xxhash import xxh3_64_intdigest

from rfcli.harness.state import has_memory, tensors_of

_LEAVES_UNSET = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_FREE_CHECKS = 32
_SMALL_SHARE = 1 / 8


@dataclass
class _Watch:
    checksum: int | None = None
    """Of the storage as the last operator left it; None if that cost too much."""
    checks: int = 0

    def affords(self, tensor: torch.Tensor) -> bool:
        """To check a whole sequence at each step of a loop over it would take quadratic time."""
        self.checks += 1
        return self.checks <= _FREE_CHECKS or tensor.nbytes >= _SMALL_SHARE * tensor.untyped_storage().nbytes()


class Strays:
    def __init__(self, model: nn.Module, suspects: Collection[int]) -> None:
        self.checksums: list[int] = []
        """Of each stray, in the order in which they were read. Suspects are indices into this."""
        self.text_left = False
        """The model has formatted a traced value. That is mostly to print it, but it could parse the text."""
        self._suspects = suspects
        self._weights = {weight.untyped_storage() for weight in filter(has_memory, model.parameters())}
        self._watches: WeakKeyDictionary[torch.UntypedStorage, _Watch] = WeakKeyDictionary()
        self.made(tensors_of(model), "the model")

    def made(self, tensors: Iterable[torch.Tensor], operator: str) -> None:
        if operator == "lift_fresh" and self.text_left:
            return
        for tensor in filter(self._is_watched, tensors):
            storage = tensor.untyped_storage()
            if operator in _LEAVES_UNSET:
                # Reused memory may already hold what an extension is about to write.
                tensor.new_empty(0, dtype=torch.uint8).set_(storage).zero_()
            watch = self._watches.setdefault(storage, _Watch())
            watch.checksum = _checksum(storage) if watch.affords(tensor) else None

    def read(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether a suspect is among them."""
        found = []
        for tensor in filter(self._is_watched, tensors):
            storage = tensor.untyped_storage()
            is_new = storage not in self._watches
            watch = self._watches.setdefault(storage, _Watch())
            if watch.affords(tensor):
                expected, watch.checksum = watch.checksum, _checksum(storage)
                if is_new or expected not in (None, watch.checksum):
                    found.append(self._is_suspect(watch.checksum))
        return any(found)

    def called(self, operator: str, arguments: Any) -> bool:
        """Whether the call is a suspect: what is parsed from text comes back as a plain argument."""
        if not self.text_left:
            return False
        numbers = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, int | float | complex)]
        return self._is_suspect(xxh3_64_intdigest(f"{operator}{numbers}".encode()))

    def _is_suspect(self, checksum: int) -> bool:
        self.checksums.append(checksum)
        return len(self.checksums) - 1 in self._suspects

    def _is_watched(self, tensor: torch.Tensor) -> bool:
        # A subclass that wraps other tensors has a storage whose address is null.
        is_real = has_memory(tensor) and tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()
        return is_real and tensor.untyped_storage() not in self._weights


def _checksum(storage: torch.UntypedStorage) -> int:
    at_hand = storage.cpu()
    return xxh3_64_intdigest((ctypes.c_char * at_hand.nbytes()).from_address(at_hand.data_ptr()))


def changed(ours: list[int], theirs: list[int]) -> set[int]:
    return {index for index, checksum in enumerate(ours) if theirs[index : index + 1] != [checksum]}

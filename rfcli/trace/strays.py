"""Tensors whose values no operator has made: another thread, a C extension or numpy has, or they were there before.

Most are constants. To be sure, the model runs again on another input, and those that changed are suspects.
"""

import zlib
from collections.abc import Collection, Iterable
from weakref import WeakKeyDictionary

import torch
from torch import nn

from rfcli.trace.state import has_memory, tensors_of

_LEAVES_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_LEAVES_ZEROS = ("zeros", "zeros_like", "new_zeros")


class Strays:
    def __init__(self, model: nn.Module, suspects: Collection[int]) -> None:
        self.checksums: list[int] = []
        """Of each stray, in the order in which they were read. Suspects are indices into this."""
        self._suspects = suspects
        self._made_by: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()
        self.made(tensors_of(model), "the model")

    def made(self, tensors: Iterable[torch.Tensor], operator: str) -> None:
        self._made_by.update({tensor.untyped_storage(): operator for tensor in filter(has_memory, tensors)})

    def read(self, constants: Iterable[torch.Tensor]) -> bool:
        """Whether a suspect is among them."""
        before = len(self.checksums)
        for tensor in filter(has_memory, constants):
            maker = self._made_by.get(tensor.untyped_storage())
            if maker is None or maker in _LEAVES_EMPTY or (maker in _LEAVES_ZEROS and tensor.any()):
                content = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                self.checksums.append(zlib.crc32(content.cpu().clone().numpy().data))
            self.made([tensor], "a read")
        return any(index in self._suspects for index in range(before, len(self.checksums)))


def changed(ours: list[int], theirs: list[int]) -> set[int]:
    return {index for index, checksum in enumerate(ours) if theirs[index : index + 1] != [checksum]}

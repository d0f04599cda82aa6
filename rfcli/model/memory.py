"""Saves and restores the values of a model's tensors and arrays. Tensors are copied on write, so most cost nothing."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np
import torch
from torch import nn

from rfcli.model.operators import address_of, is_ordinary, lazy_copy

T = TypeVar("T", torch.Tensor, np.ndarray)
_MOST_INDIRECT_BYTES = 16 << 20
"""The limit on eager copies of values that no module holds directly. Anything larger may be a data set."""
_PRIVATE_STORAGES: WeakSet[torch.UntypedStorage] = WeakSet()


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor is dense and allocated: not sparse, nested, meta or lazy."""
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or nn.parameter.is_lazy(tensor))


def has_own_values(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values lie in its storage. A subclass that wraps other tensors has only a dummy storage."""
    return has_memory(tensor) and is_ordinary(tensor)


def worth_saving(values: Iterable[T], near: set[int]) -> list[T]:
    """Returns the values to save: those whose id is in `near`, and the cheapest others up to a limit in bytes."""
    kept, total = [], 0
    for value in sorted(values, key=_bytes_to_copy):
        total += 0 if id(value) in near else _bytes_to_copy(value)
        if id(value) in near or total <= _MOST_INDIRECT_BYTES:
            kept.append(value)
    return kept


def _bytes_to_copy(value: torch.Tensor | np.ndarray) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    storage = value.untyped_storage()
    is_lazy = storage in _PRIVATE_STORAGES or (storage.resizable() and (value.is_cuda or not storage.is_shared()))
    return 0 if is_lazy else storage.nbytes()


class PrivateCopies:
    """Moves tensors onto copies of their memory, so that no run can write to the user's own."""

    def __init__(self) -> None:
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._locked: list[np.ndarray] = []

    def move(self, tensors: Sequence[torch.Tensor], arrays: Sequence[np.ndarray]) -> None:
        """Moves each tensor onto a copy of its storage, unless that would break an alias with another or an array."""
        new = [tensor for tensor in tensors if id(tensor) not in self._originals]
        aliased = _aliased({tensor.untyped_storage() for tensor in new}, arrays)
        for tensor in new:
            storage = tensor.untyped_storage()
            self._originals[id(tensor)] = tensor, tensor.data
            if (
                storage in aliased
                or storage in _PRIVATE_STORAGES
                or tensor.is_quantized
                or tensor.is_conj()
                or tensor.is_neg()
            ):
                continue
            if storage not in self._copies:
                self._copies[storage] = _lazy_copy(storage) or storage.clone()
                _PRIVATE_STORAGES.add(self._copies[storage])
            with torch.inference_mode(tensor.is_inference()):
                view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                tensor.data = view.set_(self._copies[storage], tensor.storage_offset(), tensor.shape, tensor.stride())

    def lock(self, array: np.ndarray) -> None:
        """Makes an array read-only until `move_back`."""
        self._locked.append(array)
        array.flags.writeable = False

    def move_back(self) -> None:
        """Returns each tensor to its original memory, and unlocks the arrays."""
        for tensor, data in self._originals.values():
            tensor.data = data
        for array in reversed(self._locked):
            with suppress(ValueError):  # It has become the view of a read-only array.
                array.flags.writeable = True
        originals, copies = list(self._copies), WeakSet(self._copies.values())
        self._originals, self._copies, self._locked = {}, {}, []
        # data_ptr() unshares, and the first to call it moves. The originals must stay: a CUDA graph may point to them.
        for storage in (*copies, *originals):
            storage.data_ptr()


class SavedStorage:
    """A saved copy of a storage, made on write where possible, that can detect and undo a change."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self._bytes = storage, _as_bytes(storage)
        self._save()

    def _save(self) -> None:
        lazy = _lazy_copy(self._storage)
        self._saved = self._storage.clone() if lazy is None else lazy
        self._address = None if lazy is None else address_of(self._bytes)

    def is_changed(self) -> bool:
        if self._storage.nbytes() != self._saved.nbytes():
            return True
        if self._address is None:
            return not torch.equal(self._bytes, _as_bytes(self._saved))
        return address_of(self._bytes) != self._address  # A write has given it memory of its own.

    def restore(self) -> None:
        if self._storage.nbytes() != self._saved.nbytes():
            self._storage.resize_(self._saved.nbytes())
        self._storage.copy_(self._saved)
        self._save()


class SavedArray:
    """A saved copy of a numpy array that can detect and undo a change."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array.view(np.ndarray)
        self._objects = self._array.copy() if array.dtype.hasobject else None
        self._bytes = bytearray(self._array.tobytes())

    def is_changed(self) -> bool:
        if self._objects is not None:
            return self._bytes != self._array.tobytes()
        return self._bytes != self._array.ravel().view(np.uint8).data  # Compares without a copy.

    def restore(self) -> None:
        array = self._array
        array[...] = np.ndarray(array.shape, array.dtype, self._bytes) if self._objects is None else self._objects


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _lazy_copy(storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
    """Returns a copy-on-write copy; None for memory that PyTorch did not allocate, where a write would crash."""
    if storage.resizable() or storage in _PRIVATE_STORAGES:
        with suppress(RuntimeError):  # Shared memory, or a device without lazy copies.
            return lazy_copy(_as_bytes(storage)).untyped_storage()
    return None


def _aliased(storages: Iterable[torch.UntypedStorage], arrays: Iterable[np.ndarray]) -> set[Any]:
    """Finds the storages that share memory with an array or another storage. A copy would break that alias."""
    spans: list[tuple[int, int, Any]] = [
        (address_of(_as_bytes(storage)), storage.nbytes(), storage) for storage in storages if not storage.resizable()
    ]
    for array in arrays if spans else ():
        while isinstance(array.base, np.ndarray):
            array = array.base
        spans.append((array.ctypes.data, array.nbytes, None))
    aliased, furthest_end, furthest_storage = set(), 0, None
    for start, size, storage in sorted(spans, key=lambda span: span[:2]):
        if start < furthest_end:
            aliased |= {storage, furthest_storage}
        if start + size > furthest_end:
            furthest_end, furthest_storage = start + size, storage
    return aliased

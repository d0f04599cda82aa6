"""A table of what is known about each storage, for as long as that lives."""

from functools import partial
from typing import Any, TypeVar
from weakref import ref

import torch

T = TypeVar("T")


class ByStorage(dict[int, T]):
    """Is read by `hash(storage)`, which stands for its address.

    `id` would call the audit hook, and a `WeakKeyDictionary` would run Python code, in each of many lookups.
    """

    def __init__(self) -> None:
        self._watchers: dict[int, Any] = {}

    def put(self, storage: torch.UntypedStorage, value: T) -> T:
        self[key := hash(storage)] = value
        if key not in self._watchers:
            self._watchers[key] = ref(storage, partial(_drop, ref(self), key))
        return value


def _drop(table: "ref[ByStorage[Any]]", key: int, _: object) -> None:
    if (by_storage := table()) is not None:
        by_storage.pop(key, None)
        del by_storage._watchers[key]

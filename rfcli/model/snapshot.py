"""Saves the state that a model can reach, and restores what has changed."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from itertools import chain
from operator import is_, methodcaller
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from rfcli.model.memory import PrivateCopies, SavedArray, SavedStorage, has_own_values, worth_saving
from rfcli.model.operators import hooks_of, set_version, version_of
from rfcli.model.reachable import PLAIN_CONTAINERS, Reachable, contents, memo_entries

_ABSENT = object()


class Shared(Enum):
    """How much of the state in classes and global variables is restored.

    A flag there may record something permanent, such as a registered operator, so it is not always reset.
    """

    NOTHING = auto()
    TENSORS = auto()
    """Only the caches that hold tensors, which may derive from weights or dtypes that rfcli has substituted."""
    ALL = auto()


class _Saved(Protocol):
    def is_changed(self) -> bool: ...

    def restore(self) -> None: ...


class _SavedHolder(_Saved, Protocol):
    """Saved shared state that can list the values added to it since it was saved."""

    def new_values(self) -> Iterable[object]: ...


class Snapshot:
    """The saved state of everything that a model, and the `others` such as its arguments, can reach."""

    def __init__(self, model: nn.Module, others: Sequence[object], copies: PrivateCopies) -> None:
        self.reachable = reachable = Reachable(list(model.modules()), others)
        with_values = worth_saving(filter(has_own_values, reachable.tensors), reachable.near)
        gradients = [tensor.grad for tensor in with_values if tensor.is_leaf and tensor.grad is not None]
        with_values = list(
            {id(tensor): tensor for tensor in (*with_values, *filter(has_own_values, gradients))}.values()
        )
        copies.move(with_values, reachable.arrays)
        arrays = worth_saving((array for array in reachable.arrays if array.flags.writeable), reachable.near)
        for array in (array for array in arrays if isinstance(array, np.memmap)):
            copies.lock(array)  # A write would reach its file.
        containers = [pair for pair in reachable.containers if id(pair[0]) in reachable.unshared]
        self._generators = list(map(_saved_generator, reachable.generators))
        self._parts: list[_Saved] = [
            *map(SavedStorage, {tensor.untyped_storage() for tensor in with_values if tensor.numel()}),
            *(SavedArray(array) for array in arrays if array.flags.writeable),
            *(_SavedTensor(tensor) for tensor in (*reachable.tensors, *gradients) if not nn.parameter.is_lazy(tensor)),
            _SavedPlainContainers([held for held, _ in containers if type(held) in PLAIN_CONTAINERS]),
            *(_SavedContainer(*pair) for pair in containers if type(pair[0]) not in PLAIN_CONTAINERS),
            *(_SavedAttribute(*pair) for pair in reachable.attributes if id(pair[0]) in reachable.unshared),
            *self._generators,
        ]
        self._shared: list[_SavedHolder] = [
            *(_SavedContainer(*pair) for pair in reachable.containers if id(pair[0]) not in reachable.unshared),
            *(_SavedAttribute(*pair) for pair in reachable.attributes if id(pair[0]) not in reachable.unshared),
            *(_SavedVariables(*pair) for pair in reachable.variables.values()),
            *map(_SavedClass, reachable.classes),
            *map(_SavedMemo, reachable.memoized),
        ]

    def is_current(self, *, only_shared: bool = False) -> bool:
        """Whether nothing has changed since the snapshot was taken; or nothing in classes and global variables."""
        return not any(part.is_changed() for part in chain(() if only_shared else self._parts, self._shared))

    def has_drawn(self) -> bool:
        """Whether a random generator that the model can reach has been used since the snapshot was taken."""
        return any(generator.is_changed() for generator in self._generators)

    def restore(self, shared: Shared) -> None:
        """Restores every changed part, even if one fails. The snapshot stays valid, so this can be called again."""
        changed = [part for part in self._parts if part.is_changed()]
        for holder in () if shared is Shared.NOTHING else self._shared:
            if holder.is_changed() and (shared is Shared.ALL or _hold_tensors(holder.new_values())):
                changed.append(holder)
        _restore_each(changed)


def _restore_each(parts: Sequence[_Saved]) -> None:
    """Restores the parts in order, and goes on if one fails."""
    with ExitStack() as steps:
        for part in reversed(parts):
            steps.callback(part.restore)


def _hold_tensors(values: Iterable[object]) -> bool:
    reachable = Reachable([], list(values))
    return any(id(tensor) in reachable.unshared for tensor in reachable.tensors)


def _new_in(values: Iterable[object], before: Iterable[object]) -> list[object]:
    known = set(map(id, before))
    return [value for value in values if id(value) not in known]


class _SavedContainer:
    def __init__(self, container: Any, kind: Any) -> None:
        self._container, self._kind, self._contents = container, kind, contents(container, kind)

    def is_changed(self) -> bool:
        return not _are_same(contents(self._container, self._kind), self._contents)

    def new_values(self) -> Iterable[object]:
        return _new_in(contents(self._container, self._kind), self._contents)

    def restore(self) -> None:
        container, kind = self._container, self._kind
        # The keys are the same if only a module's mode has changed.
        if kind is dict and _are_same(dict.keys(container), self._contents[::2]):
            dict.update(container, zip(self._contents[::2], self._contents[1::2]))
        elif issubclass(kind, dict):
            _restore_mapping(container, kind, dict(zip(self._contents[::2], self._contents[1::2])))
        elif kind is set:
            set.intersection_update(container, self._contents)
            set.update(container, self._contents)
            self._contents = contents(container, kind)  # The items' order may differ now.
        elif kind is deque:
            deque.clear(container)
            deque.extend(container, self._contents)
        else:
            kind.__setitem__(container, slice(None), self._contents)


def _restore_mapping(mapping: Any, kind: Any, saved: dict[Any, Any]) -> None:
    for key in [key for key in kind.keys(mapping) if key not in saved]:
        kind.__delitem__(mapping, key)
    is_in_order = _are_same(list(kind.keys(mapping)), list(saved))
    if is_in_order:
        pairs = zip(saved.items(), kind.values(mapping))
        saved = {key: value for (key, value), current in pairs if current is not value}
    for key, value in saved.items():
        if not is_in_order and kind.__contains__(mapping, key):
            kind.__delitem__(mapping, key)
        kind.__setitem__(mapping, key, value)


class _SavedPlainContainers:
    """The containers that are of no subclass. Each module has over a dozen, so they are compared together, in C."""

    def __init__(self, containers: list[Any]) -> None:
        self._empty = [container for container in containers if not container]
        self._filled = list(filter(None, containers))
        self._mappings = [container for container in self._filled if isinstance(container, dict)]
        self._parts = [_SavedContainer(container, type(container)) for container in self._filled]
        self._lengths, self._items = list(map(len, self._filled)), list(self._items_now())

    def _items_now(self) -> Iterator[object]:
        return chain.from_iterable(chain(self._filled, map(methodcaller("values"), self._mappings)))

    def is_changed(self) -> bool:
        if any(self._empty) or list(map(len, self._filled)) != self._lengths:
            return True
        return not all(map(is_, self._items_now(), self._items))

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        _restore_each([part for part in self._parts if part.is_changed()])
        self._items = list(self._items_now())  # A set's order may differ now.


class _SavedTensor:
    """A tensor's metadata: its storage, shape, autograd state and hooks. `SavedStorage` saves the values."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._data = tensor, tensor.data if has_own_values(tensor) else None
        self._is_leaf, self._requires_grad, self._version = tensor.is_leaf, tensor.requires_grad, version_of(tensor)
        self._gradient = tensor.grad if tensor.is_leaf else None
        self._placement, self._hooks = self._placement_now(), self._hooks_now()

    def _hooks_now(self) -> dict[int, dict[int, Any]]:
        tables = hooks_of(self._tensor)
        return {id(table): dict(table) for table in tables if table} if tables else {}

    def _placement_now(self) -> tuple[object, ...]:
        tensor = self._tensor
        if self._data is None or tensor.layout != torch.strided:
            return ()
        return tensor.untyped_storage(), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

    def is_changed(self) -> bool:
        tensor = self._tensor
        return (
            tensor.is_leaf != self._is_leaf
            or tensor.requires_grad != self._requires_grad
            or version_of(tensor) != self._version
            or (self._is_leaf and tensor.grad is not self._gradient)
            or self._placement_now() != self._placement
            or self._hooks_now() != self._hooks
        )

    def restore(self) -> None:
        tensor = self._tensor
        if self._is_leaf and not tensor.is_leaf:
            tensor.detach_()
        if self._data is not None and self._placement_now() != self._placement:
            tensor.data = self._data
        if self._is_leaf and tensor.requires_grad != self._requires_grad:
            tensor.requires_grad = self._requires_grad
        if self._is_leaf and tensor.grad is not self._gradient:
            tensor.grad = self._gradient
        for table in hooks_of(tensor):
            _restore_mapping(table, type(table), self._hooks.get(id(table), {}))
        if version_of(tensor) != self._version:  # A pending backward pass would take the tensor for modified.
            set_version(tensor, self._version)


class _SavedValue:
    """State that is read and written through two functions."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._read, self._write, self._value = read, write, read()

    def is_changed(self) -> bool:
        return not _is_equal(self._read(), self._value)

    def restore(self) -> None:
        self._write(self._value)


def _saved_generator(generator: Any) -> _SavedValue:
    if isinstance(generator, torch.Generator):
        return _SavedValue(
            lambda: generator.get_state().numpy().tobytes(),
            lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        )
    if isinstance(generator, random.SystemRandom):
        return _SavedValue(lambda: None, lambda state: None)
    if isinstance(generator, random.Random):
        return _SavedValue(generator.getstate, generator.setstate)
    if isinstance(generator, np.random.RandomState):
        return _SavedValue(lambda: generator.get_state(legacy=False), generator.set_state)
    bits = generator.bit_generator
    return _SavedValue(lambda: bits.state, lambda state: setattr(bits, "state", state))


class _SavedAttribute:
    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._value = self._read()

    def _read(self) -> object:
        try:
            return getattr(self._owner, self._name)
        except (AttributeError, ValueError):  # An empty slot or cell.
            return _ABSENT

    def is_changed(self) -> bool:
        if (value := self._read()) is self._value:
            return False
        # TorchScript builds a number or a list anew each time that it is read.
        return not (isinstance(self._owner, torch.jit.ScriptModule) and _is_equal(value, self._value))

    def new_values(self) -> Iterable[object]:
        return [self._read()]

    def restore(self) -> None:
        if self._value is _ABSENT:
            object.__delattr__(self._owner, self._name)
        elif isinstance(self._owner, torch.jit.ScriptModule):
            setattr(self._owner, self._name, self._value)
        else:
            object.__setattr__(self._owner, self._name, self._value)


class _SavedVariables:
    """The used globals of one namespace. They are restored together, as a cached mask and its length must be."""

    def __init__(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self._namespace, self._names = namespace, list(names)
        self._values = self._read()

    def _read(self) -> list[object]:
        return [self._namespace.get(name, _ABSENT) for name in self._names]

    def is_changed(self) -> bool:
        return not _are_same(self._read(), self._values)

    def new_values(self) -> Iterable[object]:
        return _new_in(self._read(), self._values)

    def restore(self) -> None:
        for name, value in zip(self._names, self._values):
            if value is _ABSENT:
                self._namespace.pop(name, None)
            else:
                self._namespace[name] = value


class _SavedClass:
    def __init__(self, kind: type) -> None:
        self._kind, self._members = kind, dict(vars(kind))

    def is_changed(self) -> bool:
        return not _are_same(vars(self._kind).values(), self._members.values())

    def new_values(self) -> Iterable[object]:
        return _new_in(vars(self._kind).values(), self._members.values())

    def restore(self) -> None:
        for name in vars(self._kind).keys() - self._members.keys():
            type.__delattr__(self._kind, name)
        for name, value in self._members.items():
            if vars(self._kind).get(name, _ABSENT) is not value:
                type.__setattr__(self._kind, name, value)
        self._members = dict(vars(self._kind))  # A member that was deleted now comes last.


class _SavedMemo:
    """An `lru_cache`. Single entries cannot be removed, so restoring it clears it."""

    def __init__(self, function: Any) -> None:
        self._function, self._misses = function, function.cache_info().misses

    def is_changed(self) -> bool:
        return bool(self._function.cache_info().misses != self._misses)

    def new_values(self) -> Iterable[object]:
        return memo_entries(self._function)

    def restore(self) -> None:
        self._function.cache_clear()
        self._misses = 0


def _are_same(first: Iterable[object], second: Iterable[object]) -> bool:
    first, second = list(first), list(second)
    return len(first) == len(second) and all(map(is_, first, second))


def _is_equal(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second) or isinstance(first, torch.Tensor):
        return first is second
    if isinstance(first, dict):
        return _is_equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_is_equal, first, second))
    return bool(np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second)

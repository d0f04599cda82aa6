"""Finds the state that a model can reach: its attributes, its classes, and the variables that its code names."""

import dis
import io
import queue
import random
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import chain, islice
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import nn

from rfcli.model.operators import script_attributes
from rfcli.model.places import is_users_file

_MOST_OBJECTS = 100_000
"""Besides the modules' own. A model that holds its trainer would otherwise lead on to the whole data set."""
_OBJECTS_PER_MODULE = 50
_MOST_ITEMS = 1_000_000
_CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray)
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_HANDLES = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper, queue.Queue)
_FRAMEWORKS = {*sys.stdlib_module_names, "torch", "numpy", "rfcli"}
_OF_THREADS = (threading.Thread, type(threading.Lock()), type(threading.RLock()), threading.Condition)
_MEMOIZED = type(lru_cache(print))


class Reachable:
    """What can be reached from a model and from further values, the nearest first.

    Code is followed if it is the user's, or stands in a file that defines one of the model's modules.
    """

    def __init__(self, model: nn.Module, others: Sequence[object] = ()) -> None:
        self.containers: list[tuple[Any, Any]] = []
        """Each with the built-in type that reads it, since a subclass may do anything."""
        self.attributes: list[tuple[object, str]] = []
        """Those that lie in no instance's dict."""
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self.classes: list[type] = []
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        self.memoized: list[Any] = []
        self.handles: list[Any] = []
        """What leads to the outside: open files and queues."""
        modules = list(model.modules())
        kinds = {base for kind in set(map(type, modules)) for base in kind.__mro__}
        self.sources = {kind.__module__ for kind in kinds if _package(kind.__module__) not in _FRAMEWORKS}
        """The Python modules that define the model."""
        self._walk([*modules, *others], _MOST_OBJECTS + _OBJECTS_PER_MODULE * len(modules))
        self.variables = list(self._globals.values())
        """The global ones, each with its namespace."""
        own = chain(model.parameters(), model.buffers())
        self.tensors = list({id(tensor): tensor for tensor in chain(own, self.tensors)}.values())

    def _walk(self, level: list[Any], budget: int) -> None:
        seen: dict[int, object] = {}
        while level and len(seen) < budget:
            new = {id(value): value for value in level if type(value) not in _ATOMS and id(value) not in seen}
            level = []
            for key, value in islice(new.items(), budget - len(seen)):
                seen[key] = value
                kind: type = type(value)
                for visit in _visitors(kind):
                    level += visit(self, value)

    def _is_followed(self, namespace: dict[str, Any]) -> bool:
        """Whether code with these global variables is the model's."""
        name, file = namespace.get("__name__"), namespace.get("__file__")
        if name in self.sources:
            return True
        return is_users_file(file) if isinstance(file, str) else _package(str(name)) not in _FRAMEWORKS

    def _container(self, value: Any, kind: Any) -> Iterable[object]:
        size = kind.__len__(value)
        if size > _MOST_ITEMS:
            return ()
        self.containers.append((value, kind))
        return contents(value, kind) if size else ()

    def _instance(self, value: object) -> Iterable[object]:
        kind = type(value)
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return (kind,)
        if issubclass(kind, nn.Module | torch.Tensor | SimpleNamespace) or self._is_own_class(kind):
            return kind, attributes
        # A kernel's state in Python belongs with compiled state, which cannot be put back.
        if callable(value) or _has_compiled_base(kind):
            return ()
        # What lies behind a library's lock or thread may be changed by another thread meanwhile.
        if any(issubclass(type(part), _OF_THREADS) for part in attributes.values()):
            self.containers.append((attributes, dict))
            return [part for part in attributes.values() if issubclass(type(part), (torch.Tensor, *_HANDLES))]
        return (attributes,)

    def _is_own_class(self, kind: type) -> bool:
        source = sys.modules.get(kind.__module__)
        return self._is_followed(vars(source) if source else {"__name__": kind.__module__})

    def _members(self, value: object, names: Iterable[str]) -> Iterator[object]:
        for name in names:
            self.attributes.append((value, name))
            with suppress(AttributeError, ValueError):  # An empty slot or cell.
                yield getattr(value, name)

    def _module(self, module: nn.Module) -> Iterable[object]:
        return self._members(module, ("__class__", *script_attributes(module)))

    def _class(self, kind: type) -> Iterable[object]:
        if not self._is_own_class(kind):
            return ()
        self.classes.append(kind)
        return *kind.__bases__, *vars(kind).values()

    def _function(self, function: FunctionType) -> Iterator[object]:
        namespace = function.__globals__
        if _package(str(namespace.get("__name__"))) == "rfcli":
            return
        yield from function.__closure__ or ()  # A library's decorator keeps the user's function there.
        if not self._is_followed(namespace):
            return
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        variables, attributes = _names_in(function.__code__)
        yield from self._variables(namespace, variables, attributes, set())

    def _variables(
        self, namespace: dict[str, Any], names: Iterable[str], attributes: Iterable[str], entered: set[int]
    ) -> Iterator[object]:
        """Yields these variables' values. A module among them leads on to its own, as in `utils.CACHE`."""
        for name in names:
            self._globals[id(namespace), name] = namespace, name
            yield (value := namespace.get(name))
            if type(value) is ModuleType and id(value) not in entered and self._is_followed(vars(value)):
                entered.add(id(value))
                yield from self._variables(vars(value), attributes, attributes, entered)


def contents(container: Any, kind: Any) -> list[Any]:
    """Lists a container's items; for a mapping, keys and values in turn."""
    return [*chain.from_iterable(kind.items(container))] if issubclass(kind, dict) else [*kind.__iter__(container)]


Visitor = Callable[[Reachable, Any], Iterable[object]]
"""Notes a value, and gives those that it leads to."""


def _listing(field: str) -> Visitor:
    def visit(found: Reachable, value: object) -> Iterable[object]:
        getattr(found, field).append(value)
        return ()

    return visit


_VISITORS: list[tuple[Any, Visitor]] = [
    (nn.Module, Reachable._module),
    (torch.Tensor, _listing("tensors")),
    (np.ndarray, _listing("arrays")),
    (_GENERATORS, _listing("generators")),
    (_HANDLES, _listing("handles")),
    (_MEMOIZED, _listing("memoized")),
    ((_MEMOIZED, staticmethod, classmethod), lambda _, wrapper: [getattr(wrapper, "__wrapped__", None)]),
    (tuple, lambda _, items: islice(tuple.__iter__(items), _MOST_ITEMS)),
    (FunctionType, Reachable._function),
    (MethodType, lambda _, method: (method.__self__, method.__func__)),
    (property, lambda _, member: (member.fget, member.fset)),
    (partial, lambda _, call: (call.func, call.args, call.keywords)),
    (CellType, lambda found, cell: found._members(cell, ["cell_contents"])),
    (SimpleNamespace, Reachable._instance),
]


@cache
def _visitors(kind: type) -> list[Visitor]:
    if issubclass(kind, type):
        return [Reachable._class]
    visitors = [visit for kinds, visit in _VISITORS if issubclass(kind, kinds)]
    if base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
        visitors.append(lambda found, value: found._container(value, base))
    # Loggers, locks, threads and their like are not the model's to undo, and neither is rfcli's own machinery.
    package = _package(str(kind.__module__))
    is_plain = package not in sys.stdlib_module_names and package != "rfcli"
    if issubclass(kind, nn.Module) or (is_plain and not issubclass(kind, ModuleType | threading.Thread)):
        visitors.append(Reachable._instance)
        if slots := _slots_of(kind):
            visitors.append(lambda found, value: found._members(value, slots))
    return visitors


def _has_compiled_base(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base not in (object, tuple, *_CONTAINERS))
    return any(isinstance(vars(base).get("__new__"), BuiltinFunctionType) for base in bases)


def _slots_of(kind: type) -> list[str]:
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _package(module: str) -> str:
    return module.partition(".")[0]


@lru_cache(4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Gives the global variables that a function names, and all its names. Inner functions count too."""
    variables = {own.argval for own in dis.get_instructions(code) if own.opname.endswith("_GLOBAL")}
    names = set(code.co_names)
    for inner in (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        variables |= inner[0]
        names |= inner[1]
    return frozenset(variables), frozenset(names)

"""Finds the state that a model can reach: its attributes, its classes, and the variables that its code names."""

import dis
import gc
import io
import queue
import random
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import chain, islice
from math import inf
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from rfcli.model.operators import script_attributes
from rfcli.model.places import is_users_file, package_name

_MOST_OBJECTS = 100_000
"""The search's limit, besides a share per module. A model that holds its trainer would lead to the whole data set."""
_OBJECTS_PER_MODULE = 50
_NEAR_DEPTH = 4
"""The levels that a module holds directly: itself, its `__dict__`, a container in that, and the container's items."""
_MOST_ITEMS = 1_000_000
_CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray)
PLAIN_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_HANDLES = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper, queue.Queue, threading.Event)
_FRAMEWORKS = {*sys.stdlib_module_names, "torch", "numpy", "rfcli"}
_NOT_ENTERED = {
    *("threading", "_thread", "queue", "concurrent", "multiprocessing", "subprocess", "asyncio", "selectors"),
    *("logging", "socket", "ssl", "http", "sqlite3", "unittest", "importlib", "typing", "enum", "pathlib"),
    *("builtins", "functools", "weakref", "_weakrefset", "io", "_io", "os", "rfcli"),
}
"""The packages whose objects are not searched, since their state does not belong to the model."""
_THREAD_TYPES = (threading.Thread, type(threading.Lock()), type(threading.RLock()), threading.Condition)
_MEMOIZED = type(lru_cache(print))


class Reachable:
    """The objects that can be reached from some modules and other values, found breadth first.

    Code is searched if it is the user's, or is in a file that defines one of the modules. An object that can only be
    reached through a class or a global variable is *shared* with the rest of the program.
    """

    def __init__(self, modules: Sequence[nn.Module], others: Sequence[object] = ()) -> None:
        self.containers: list[tuple[Any, Any]] = []
        """Each container with its built-in base type. It is read through that, since a subclass may do anything."""
        self.attributes: list[tuple[object, str]] = []
        """The owner and name of each attribute that is in no `__dict__`, such as a slot or a closure's cell."""
        self.variables: dict[int, tuple[dict[str, Any], set[str]]] = {}
        """Each global namespace by its id, with the names in it that the code uses."""
        self.classes: list[type] = []
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        self.memoized: list[Any] = []
        self.code: list[CodeType] = []
        """The code objects of the user's own functions."""
        self.closed_over: list[tuple[str, object]] = []
        """The closure variables and default arguments of the user's functions, each with its name."""
        self.handles: list[Any] = []
        """The open files, queues and events, which lead out of the process or to another thread."""
        kinds = {base for kind in set(map(type, modules)) for base in kind.__mro__}
        self.sources = {kind.__module__ for kind in kinds if package_name(kind.__module__) not in _FRAMEWORKS}
        """The Python modules that define the model."""
        self._seen: dict[int, object] = {}
        self._budget = _MOST_OBJECTS + _OBJECTS_PER_MODULE * len(modules)
        self._shared: list[object] = []
        further = self._walk([*modules, *others], _NEAR_DEPTH)
        self.near = set(self._seen)
        """The ids of the modules' attributes, and of the objects that these hold directly."""
        self._walk(further)
        self.unshared = set(self._seen)
        """The ids of the objects that can be reached without passing a class or a global variable."""
        while self._shared:
            level, self._shared = self._shared, []
            self._walk(level)

    def values(self) -> Iterator[object]:
        """Yields what each container, tuple, attribute, variable and class holds, plain numbers and texts too."""
        for container, kind in self.containers:
            yield from contents(container, kind)
        for value in self._seen.values():
            yield from tuple.__iter__(value) if issubclass(type(value), tuple) else ()  # type: ignore[arg-type]
        for owner, name in self.attributes:
            with suppress(AttributeError, ValueError):  # An empty slot or cell.
                yield getattr(owner, name)
        for namespace, names in self.variables.values():
            yield from map(namespace.get, sorted(names))
        for kind in self.classes:
            yield from vars(kind).values()

    def _walk(self, level: list[Any], depth: float = inf) -> list[Any]:
        """Visits objects breadth first down to `depth`, and returns the next level, unvisited."""
        seen = self._seen
        while level and depth > 0:
            new = {id(value): value for value in level if type(value) not in _ATOMS}
            level, depth = [], depth - 1
            for key, value in new.items():
                kind: type = type(value)
                if key in seen or not (len(seen) < self._budget or issubclass(kind, torch.Tensor)):
                    continue
                seen[key] = value
                if kind in PLAIN_CONTAINERS and not value:  # Each module has a dozen, for its hooks.
                    self.containers.append((value, kind))
                    continue
                for visit in _visitors(kind):
                    level += visit(self, value)
        return level

    def _is_followed(self, namespace: dict[str, Any]) -> bool:
        """Whether code with these global variables belongs to the model, and so is searched."""
        name, file = namespace.get("__name__"), namespace.get("__file__")
        if name in self.sources:
            return True
        return is_users_file(file) if isinstance(file, str) else package_name(name) not in _FRAMEWORKS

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
        is_stdlib = package_name(kind.__module__) in sys.stdlib_module_names
        if is_stdlib or issubclass(kind, nn.Module | torch.Tensor) or self._is_own_class(kind):
            return kind, attributes
        # The Python state of a library's kernel must stay consistent with compiled state, which cannot be restored.
        if callable(value) or _has_compiled_base(kind):
            return ()
        # What lies behind a library's lock or thread may be changed by another thread meanwhile.
        if any(issubclass(type(part), _THREAD_TYPES) for part in attributes.values()):
            self._seen[id(attributes)] = attributes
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
        if self._is_own_class(kind):
            self.classes.append(kind)
            self._shared += (*kind.__bases__, *vars(kind).values())
        return ()

    def _memo(self, function: Any) -> Iterable[object]:
        self.memoized.append(function)
        self._shared += (getattr(function, "__wrapped__", None), *memo_entries(function))
        return ()

    def _function(self, function: FunctionType) -> Iterator[object]:
        namespace = function.__globals__
        if package_name(namespace.get("__name__")) == "rfcli":
            return
        yield from function.__closure__ or ()  # A library's decorator keeps the user's function there.
        if self._is_followed(namespace):
            if is_users_file(function.__code__.co_filename):
                self.code.append(function.__code__)
                self.closed_over += _bound_values(function)
            yield from (function.__defaults__, function.__kwdefaults__, vars(function))
            self._note_variables(namespace, *_names_in(function.__code__), set())

    def _note_variables(
        self, namespace: dict[str, Any], names: frozenset[str], attributes: frozenset[str], entered: set[int]
    ) -> None:
        """Records the globals that a function uses, and follows a Python module among them, as in `utils.CACHE`."""
        self.variables.setdefault(id(namespace), (namespace, set()))[1].update(names)
        for value in map(namespace.get, names):
            self._shared.append(value)
            if type(value) is ModuleType and id(value) not in entered and self._is_followed(vars(value)):
                entered.add(id(value))
                self._note_variables(vars(value), attributes, attributes, entered)


def _bound_values(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()))
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # An empty cell.
            yield name, cell.cell_contents


def memo_entries(function: Any) -> list[object]:
    """Returns the arguments and results that an `lru_cache` holds. Only the garbage collector can list them."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    return [part for part in parts if not isinstance(part, FunctionType | type)]


def _behind_proxy(found: Reachable, proxy: Any) -> Iterable[object]:
    with suppress(ReferenceError, AttributeError):
        return [proxy.__dict__]
    return ()


def contents(container: Any, kind: Any) -> list[Any]:
    """Lists a container's items; for a mapping, keys and values alternately."""
    return [*chain.from_iterable(kind.items(container))] if issubclass(kind, dict) else [*kind.__iter__(container)]


Visitor = Callable[[Reachable, Any], Iterable[object]]
"""Records a value in a `Reachable`, and returns the values that it refers to."""


def _appending_to(field: str) -> Visitor:
    """Returns a visitor that appends each value to this list of the `Reachable`."""

    def visit(found: Reachable, value: object) -> Iterable[object]:
        getattr(found, field).append(value)
        return ()

    return visit


_VISITORS: list[tuple[Any, Visitor]] = [
    (nn.Module, Reachable._module),
    (torch.Tensor, _appending_to("tensors")),
    (np.ndarray, _appending_to("arrays")),
    (_GENERATORS, _appending_to("generators")),
    (_HANDLES, _appending_to("handles")),
    (_MEMOIZED, Reachable._memo),
    ((staticmethod, classmethod), lambda _, wrapper: [wrapper.__func__]),
    (tuple, lambda _, items: islice(tuple.__iter__(items), _MOST_ITEMS)),
    (FunctionType, Reachable._function),
    (MethodType, lambda _, method: (method.__self__, method.__func__)),
    (property, lambda _, member: (member.fget, member.fset)),
    (partial, lambda _, call: (call.func, call.args, call.keywords)),
    (CellType, lambda found, cell: found._members(cell, ["cell_contents"])),
    ((*weakref.ProxyTypes, threading.local), _behind_proxy),
    (weakref.ref, lambda _, reference: [weakref.ref.__call__(reference)]),
]


@cache
def _visitors(kind: type) -> list[Visitor]:
    if issubclass(kind, type):
        return [Reachable._class]
    visitors = [visit for kinds, visit in _VISITORS if issubclass(kind, kinds)]
    if base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
        visitors.append(lambda found, value: found._container(value, base))
    is_plain = package_name(kind.__module__) not in _NOT_ENTERED
    if issubclass(kind, nn.Module) or (is_plain and not issubclass(kind, (ModuleType, threading.Thread, queue.Queue))):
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


@lru_cache(4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the global variables that a function uses, and all of its `co_names`. Inner functions count too."""
    variables = {
        instruction.argval for instruction in dis.get_instructions(code) if instruction.opname.endswith("_GLOBAL")
    }
    names = set(code.co_names)
    for inner in (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        variables |= inner[0]
        names |= inner[1]
    return frozenset(variables), frozenset(names)

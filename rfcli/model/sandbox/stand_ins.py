"""The table of stand-ins, and how they take the place of the real functions."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from inspect import getattr_static
from types import MethodType, ModuleType
from typing import Any, TypeVar

from rfcli.model.sandbox.context import SANDBOX
from rfcli.model.sandbox.libraries import is_setting_itself_up

Handler = Callable[..., Any]
"""Gets the sandbox, the real function and the call's arguments. It runs outside the sandbox."""
H = TypeVar("H", bound=Handler)
_ABSENT = object()
_HANDLERS: dict[str, dict[str, Handler]] = {}
"""By module, and by the dotted name within it."""
_UNPATCHED = ("posix", "nt", "_io")
"""Python's import system calls these directly."""


def stands_in_for(module: str, *names: str) -> Callable[[H], H]:
    """Registers a handler. A name that this system or version lacks is passed over."""

    def register(handler: H) -> H:
        _HANDLERS.setdefault(module, {}).update(dict.fromkeys(names, handler))
        return handler

    return register


class StandIn:
    """Calls the handler in a sandbox. Anywhere else it is the real function or class, so it may safely stay behind."""

    def __init__(self, real: Any, handler: Handler) -> None:
        self.__wrapped__, self._handler = real, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (sandbox := SANDBOX.get()) is None:
            return self.__wrapped__(*args, **kwargs)
        try:
            SANDBOX.set(None)
            if is_setting_itself_up():
                return self.__wrapped__(*args, **kwargs)
            sandbox.raise_if_over()
            return self._handler(sandbox, self.__wrapped__, *args, **kwargs)
        finally:
            SANDBOX.set(sandbox)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.__wrapped__,)

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | other

    def __ror__(self, other: Any) -> Any:
        return other | self.__wrapped__


class MethodStandIn(StandIn):
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


@contextmanager
def patched(owner: Any, name: str, value: object) -> Iterator[None]:
    """Sets an attribute for a while."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


class _Patches:
    """The stand-ins are in place for as long as any thread is in a sandbox."""

    def __init__(self) -> None:
        self.lock, self.users = threading.RLock(), 0
        self.functions: dict[int, StandIn] = {}
        """By the id of the real one."""
        self._methods: list[tuple[type, str, MethodStandIn]] = []
        self._variables: list[tuple[dict[str, Any], str]] = []
        """Each name of a real function in any module, such as `sleep` after `from time import sleep`."""
        self._resolved: set[str] = set()
        self._searched: dict[str, int] = {}
        self._undo = ExitStack()

    def apply(self, namespaces: Iterable[dict[str, Any]] = ()) -> None:
        """Patches what is not patched yet. These namespaces are searched anew, since they may have changed."""
        if len(sys.modules) != len(self._searched):
            self._search_new_modules()
        if not any(finder is self for finder in sys.meta_path):
            sys.meta_path.insert(0, self)
            self._undo.callback(sys.meta_path.remove, self)
        for owner, name, method in self._methods:
            if vars(owner).get(name) is not method:
                self._undo.enter_context(patched(owner, name, method))
        for namespace, name in (*self._variables, *(pair for own in namespaces for pair in self._names_in(own))):
            if stand_in := self.functions.get(id(namespace.get(name))):
                self._undo.callback(namespace.__setitem__, name, stand_in.__wrapped__)
                namespace[name] = stand_in

    def revert(self) -> None:
        self._undo.close()

    def _search_new_modules(self) -> None:
        modules = dict(sys.modules)
        for name in (_HANDLERS.keys() & modules.keys()) - self._resolved:
            if not getattr(getattr(modules[name], "__spec__", None), "_initializing", False):
                self._resolve(name)
        for name, module in modules.items():
            is_new = self._searched.get(name) != id(module)
            if is_new and issubclass(type(module), ModuleType) and name not in _UNPATCHED:
                self._variables += self._names_in(object.__getattribute__(module, "__dict__"))
        self._searched = {name: id(module) for name, module in modules.items()}

    def _resolve(self, module: str) -> None:
        self._resolved.add(module)
        for dotted, handler in _HANDLERS[module].items():
            owner: Any = sys.modules[module]
            *path, name = dotted.split(".")
            for part in path:
                owner = getattr(owner, part, None)
            if getattr_static(owner, name, None) is None:
                continue
            real = getattr(owner, name)
            if path:
                self._methods.append((owner, name, MethodStandIn(real, handler)))
            else:
                self.functions.setdefault(id(real), StandIn(real, handler))
                self._variables.append((vars(owner), name))
        package = module.partition(".")[0]  # Its other modules may have taken the function over already.
        self._searched = {name: key for name, key in self._searched.items() if name.partition(".")[0] != package}

    def _names_in(self, namespace: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
        if self.functions.keys().isdisjoint(map(id, list(namespace.values()))):
            return []
        return [(namespace, name) for name, value in list(namespace.items()) if id(value) in self.functions]

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        """As a finder of modules, it patches a library that the model imports only as it runs."""
        spec = PathFinder.find_spec(name, path) if name in _HANDLERS and name not in self._resolved else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            with self.lock:
                if self.users:
                    self._resolve(name)
                    self._search_new_modules()
                    self.apply()

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


_PATCHES = _Patches()


@contextmanager
def standing_in(namespaces: Iterable[dict[str, Any]] = ()) -> Iterator[None]:
    try:
        with _PATCHES.lock:
            _PATCHES.users += 1
            _PATCHES.apply(namespaces)
        yield
    finally:
        with _PATCHES.lock:
            _PATCHES.users -= 1
            if not _PATCHES.users:
                _PATCHES.revert()

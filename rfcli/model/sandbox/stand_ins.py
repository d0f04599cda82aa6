"""The table of stand-ins, which are sandbox-aware replacements of functions, and the code that patches them in."""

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
"""Implements a stand-in. It takes the sandbox, the real function and the arguments, and runs outside the sandbox."""
H = TypeVar("H", bound=Handler)
_ABSENT = object()
_HANDLERS: dict[str, dict[str, Handler]] = {}
"""The registered handlers, by module and then by the dotted name within it."""


def stands_in_for(module: str, *names: str) -> Callable[[H], H]:
    """Registers a handler for these names of a module. A name that this system or version lacks is skipped."""

    def register(handler: H) -> H:
        _HANDLERS.setdefault(module, {}).update(dict.fromkeys(names, handler))
        return handler

    return register


class StandIn:
    """Calls the handler inside a sandbox. Elsewhere it acts as the real function or class, so it may stay behind."""

    def __init__(self, real: Any, handler: Handler) -> None:
        self.__wrapped__, self.handler = real, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (sandbox := SANDBOX.get()) is None:
            return self.__wrapped__(*args, **kwargs)
        try:
            SANDBOX.set(None)
            if is_setting_itself_up():
                return self.__wrapped__(*args, **kwargs)
            sandbox.raise_if_over()
            return self.handler(sandbox, self.__wrapped__, *args, **kwargs)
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
    """A stand-in that binds to an instance, as a method does."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


@contextmanager
def patched(owner: Any, name: str, value: object) -> Iterator[None]:
    """Sets an attribute for the duration of the context."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


class _Patches:
    """Keeps the stand-ins installed for as long as any thread is in a sandbox."""

    def __init__(self) -> None:
        self.lock, self.users = threading.RLock(), 0
        self._functions: dict[int, StandIn] = {}
        """The stand-ins, by the id of the real function."""
        self._places: list[tuple[Any, str, object, StandIn]] = []
        """Each patch: the module or class, the attribute's name, its original value, and the stand-in."""
        self._resolved: set[str] = set()
        self._undo = ExitStack()

    def apply(self, variables: Iterable[tuple[dict[str, Any], set[str]]] = ()) -> None:
        """Installs the missing stand-ins, also in these global variables, as after `from time import sleep`."""
        for module in [name for name in _HANDLERS if name not in self._resolved and name in sys.modules]:
            if not getattr(getattr(sys.modules[module], "__spec__", None), "_initializing", False):
                self._resolve(module)
        if not any(finder is self for finder in sys.meta_path):
            sys.meta_path.insert(0, self)
            self._undo.callback(sys.meta_path.remove, self)
        for owner, name, real, stand_in in self._places:
            if not isinstance(current := vars(owner).get(name, _ABSENT), StandIn):
                # Somebody else may have patched it since, as a test does.
                fitting = stand_in if current is real else type(stand_in)(getattr(owner, name), stand_in.handler)
                self._undo.enter_context(patched(owner, name, fitting))
        for namespace, name in ((namespace, name) for namespace, names in variables for name in names):
            if replacement := self._functions.get(id(namespace.get(name))):
                self._undo.callback(namespace.__setitem__, name, replacement.__wrapped__)
                namespace[name] = replacement

    def revert(self) -> None:
        self._undo.close()

    def _resolve(self, module: str) -> None:
        self._resolved.add(module)
        for dotted, handler in _HANDLERS[module].items():
            owner: Any = sys.modules[module]
            *path, name = dotted.split(".")
            for part in path:
                owner = getattr(owner, part, None)
            if getattr_static(owner, name, None) is not None:
                stand_in = (MethodStandIn if path else StandIn)(real := getattr(owner, name), handler)
                self._functions.setdefault(id(real), stand_in)
                self._places.append((owner, name, vars(owner).get(name, _ABSENT), stand_in))

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        """An import hook that patches a library which the model first imports during a run."""
        spec = PathFinder.find_spec(name, path) if name in _HANDLERS and name not in self._resolved else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            with self.lock:
                if self.users:
                    self._resolve(name)
                    self.apply()

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


_PATCHES = _Patches()


@contextmanager
def standing_in(variables: Iterable[tuple[dict[str, Any], set[str]]] = ()) -> Iterator[None]:
    """Keeps the stand-ins installed during the context, also in these global variables. It can be nested."""
    try:
        with _PATCHES.lock:
            _PATCHES.users += 1
            _PATCHES.apply(variables)
        yield
    finally:
        with _PATCHES.lock:
            _PATCHES.users -= 1
            if not _PATCHES.users:
                _PATCHES.revert()

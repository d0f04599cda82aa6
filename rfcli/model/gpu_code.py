"""Lets code that was written for a GPU run without one, and keeps track of what that took."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from importlib import import_module
from pathlib import Path
from traceback import walk_tb
from types import ModuleType
from typing import Any

import torch
from torch import nn

from rfcli.errors import KernelMissing, Place, RfcliError, listing, suggest
from rfcli.model.devices import CudaUse, as_if_on, has_failed_for_lack_of_cuda, library_of, noting_askers
from rfcli.model.guards import model_frames
from rfcli.model.imports import imported
from rfcli.model.kernel_packages import BUILT_IN, PACKAGES, FakeModule, Finder
from rfcli.model.kernels import Kernel, how_to_stand_in, logging_kernels, note_missing
from rfcli.model.operators import function_modes
from rfcli.model.places import call_user, current_place, is_users_file, package_name, place_of
from rfcli.model.sandbox import patched

_Replacement = tuple[Any, str, object]
"""A module, a class or a layer; the name under which it holds a kernel; and what takes the kernel's place."""


class GpuCode:
    """One target's needs for a GPU. Its code runs inside `emulated`, and outside of that nothing is patched."""

    def __init__(self, stand_ins: Mapping[str, object] | None = None) -> None:
        """`stand_ins` has a function or its `file.py:NAME` for each kernel, and None for a package of `PACKAGES`."""
        self.cuda = CudaUse()
        self._given = {name: source for name, source in (stand_ins or {}).items() if source is not None}
        for package in (name for name in stand_ins or () if name not in self._given and name not in PACKAGES):
            known = f"rfcli has stand-ins of its own for {listing(PACKAGES)}"
            raise RfcliError(f"--stand-in {package}: {known}. For another kernel, add =file.py:function")
        forced = set(map(package_name, stand_ins or ()))
        self._finder = Finder(self._given, forced, self._served, self._replace_kernels)
        self._asked_for = list(stand_ins or ())
        self._imported: set[tuple[str, str | None]] = set()
        """Each package whose kernels code has imported, with the library that did; None for the user's own code."""
        self._askers_in_the_build: set[str | None] = set()
        self._before: dict[Any, dict[str, Any]] = {}
        """What the user's classes of layers, and their modules, held before the first run."""
        self._used: dict[str, None] = {}
        self._loaded: dict[str, Any] = {}
        self._real: dict[int, Kernel] = {}
        """What replaces each of the user's kernels that could be imported, by the id of that kernel."""
        self._kept: list[object] = []
        """Those kernels, so that no other object gets their ids."""
        self._in_classes: list[_Replacement] = []
        self._layers: list[nn.Module] = []
        self._replacements: tuple[object, list[_Replacement]] = (None, [])
        """The latest search for kernels, with the state of the process in which it was made."""
        self._patches = ExitStack()

    @contextmanager
    def emulated(
        self, told: str | None = None, true: torch.device | None = None, *, has_autocast: bool = False
    ) -> Iterator[None]:
        """Runs the model's code with the stand-ins. With `told`, it sees its tensors on that device."""
        # A function mode slows each call down, so a model gets one once it has used CUDA. A trace has one anyway.
        is_redirected = (self.cuda.is_seen or function_modes() > 0) and not torch.cuda.is_available()
        with logging_kernels() as log, self._finder.installed(), ExitStack() as self._patches:
            self._replace_kernels()
            if told or is_redirected:
                self._patches.enter_context(as_if_on(told, true or torch.device("cpu"), self.cuda, has_autocast))
            elif not self._layers and not torch.cuda.is_available():  # The model is being built.
                self._patches.enter_context(noting_askers(self.cuda))
            try:
                yield
            except Exception as error:
                if not told and has_failed_for_lack_of_cuda(error):
                    self.cuda.is_seen = self.cuda.has_failed = True
                log.missing = log.missing or _failed_launch(error, place_of(error))
                if not log.missing:
                    self._add_hint(error)
                    raise
            finally:
                self._used |= log.used
                # Even if the code has caught the error, or the run has ended early: a fallback is not the model.
                if log.missing:
                    # In the branch for a GPU, a kernel without a stand-in is a refusal, which the verdict names.
                    is_refusal = told == "cuda" and not log.has_refused_an_argument
                    raise RuntimeError(log.missing.message) if is_refusal else log.missing from None

    def _add_hint(self, error: Exception) -> None:
        """Says how to go on, in the message of an error that a missing package has caused."""
        absent = sorted({name for name, _ in self._finder.absent if name in PACKAGES})
        if isinstance(error, ImportError) and error.name and (package_name(error.name) in PACKAGES or not absent):
            if package_name(error.name) in absent:
                hint = f"--stand-in {package_name(error.name)} takes rfcli's stand-ins for it"
            else:
                hint = f"If that is a GPU kernel, give it a stand-in: --stand-in {error.name}.NAME=file.py:function"
            error.msg = f"{error.msg}. {hint}"
        elif isinstance(error, AttributeError) and isinstance(error.obj, FakeModule):
            error.args = (f"{error}. {how_to_stand_in(f'{error.obj.__name__}.{error.name}')}",)
        elif absent and isinstance(error, NameError | TypeError | AssertionError | AttributeError | ImportError):
            hint = f"{listing(absent)} cannot be imported here; --stand-in {absent[0]} takes rfcli's stand-ins"
            error.args = (f"{error} ({hint})".lstrip(),)
            if isinstance(error, ImportError):
                error.msg = error.args[0]

    def _stand_in(self, name: str) -> Any:
        """Returns the user's stand-in for a kernel, or else rfcli's. One of the user's serves each alias of it."""
        aliases = (other for other in self._given if _is_alias(name, other))
        if (given := name if name in self._given else next(aliases, None)) is None:
            return BUILT_IN[name]
        if given not in self._loaded:
            self._loaded[given] = _loaded(given, self._given[given])
        return self._loaded[given]

    def _served(self, name: str, real: object = None) -> Any:
        """Returns what the model's code gets for this name. A class stays one, since code may derive from it."""
        stand_in = self._stand_in(name)
        self.cuda.is_seen = True
        if stand_in is not None and (importer := next(model_frames(sys._getframe()), None)):
            self._imported.add((package_name(name), library_of(importer)))
        if isinstance(stand_in, type):
            self._loaded[name] = stand_in
            return stand_in
        return Kernel(name, stand_in, real)

    def find_kernels(self) -> None:
        """Looks up the kernels that the user has named. The model's file must have been imported."""
        for name in self._given:
            self._stand_in(name)
            owner, attribute = _owner_of(name)
            real = getattr(owner, attribute)
            if any(real is served for served in self._real.values()):  # An earlier build has found it.
                continue
            self._kept.append(real)
            if isinstance(owner, type):
                is_method = inspect.isfunction(inspect.getattr_static(owner, attribute))
                served = self._served(name)
                self._in_classes.append((owner, attribute, partialmethod(served) if is_method else served))
            elif not isinstance(owner, FakeModule):
                self._real[id(real)] = self._served(name)
        self._replace_kernels()

    def serve(self, model: nn.Module) -> None:
        """Adds a built model, whose layers may hold kernels as attributes."""
        if not self._layers:
            self._askers_in_the_build = set(self.cuda.askers)
        self._layers += model.modules()
        for kind in {base for layer in model.modules() for base in type(layer).__mro__}:
            if _is_users(module := sys.modules.get(kind.__module__)):
                self._before = {owner: dict(vars(owner)) for owner in (kind, module)} | self._before

    def _replace_kernels(self) -> None:
        if launcher := getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", None):
            self._patches.enter_context(patched(launcher, "__getitem__", _noting_failures(launcher.__getitem__)))
        if not (self._given or any(package in sys.modules for package in PACKAGES if package != "triton")):
            return
        state = len(sys.modules), len(self._layers), len(self._real), len(self._in_classes)
        if self._replacements[0] != state:
            self._replacements = state, list(self._search())
        for owner, name, replacement in self._replacements[1]:
            self._patches.enter_context(_replaced(owner, name, replacement))

    def _search(self) -> Iterator[_Replacement]:
        """Finds each global variable and each attribute of a layer that holds a kernel, as after `from ... import`."""
        by_id = dict(self._real)
        for name in (name for name, stand_in in BUILT_IN.items() if inspect.isfunction(stand_in)):
            module, _, attribute = name.rpartition(".")
            is_plain = module.endswith("bert_padding")  # It has no kernels, and its results differ between releases.
            real = None if is_plain else getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
            if real is not None and not isinstance(real, Kernel) and id(real) not in by_id:
                by_id[id(real)] = Kernel(name, self._stand_in(name), real)
        yield from self._in_classes
        modules = [module for module in sys.modules.copy().values() if isinstance(module, ModuleType)]
        for owner in (*modules, *self._layers) if by_id else ():
            held = list(object.__getattribute__(owner, "__dict__").items())  # A lazy module must not load now.
            for name, kernel in ((name, by_id[id(value)]) for name, value in held if id(value) in by_id):
                if isinstance(kernel, Kernel) and kernel.name in BUILT_IN and _is_users(owner):
                    self._imported.add((package_name(kernel.name), None))
                yield owner, name, kernel

    @property
    def stand_ins(self) -> list[str]:
        """The kernels and the classes whose stand-ins have been used so far."""
        classes = {kind: name for name, kind in self._loaded.items() if isinstance(kind, type)}
        built = (name for kind, name in classes.items() if any(isinstance(layer, kind) for layer in self._layers))
        return list(dict.fromkeys([*built, *self._used]))

    @property
    def notes(self) -> tuple[str, ...]:
        notes = [f"A stand-in ran in place of {name}." for name in self.stand_ins]
        if self.cuda.is_seen and self.cuda.askers & self._own:
            notes.append("The model asks whether it is on a GPU. The figures are those of its branch for a CPU.")
        return tuple(notes)

    @property
    def _own(self) -> set[str | None]:
        """The libraries that the model's layers come from, and None for the user's own code."""
        return {None, *(package_name(type(layer).__module__) for layer in self._layers)} - {"transformers"}

    def _idle_stand_ins(self) -> list[str]:
        """Returns each kernel and each package that the user has named, and that has not run."""
        ran = self.stand_ins

        def has_run(asked: str) -> bool:
            if asked == "triton":  # Its kernels have the names of the modules that define them.
                return bool(ran)
            return any(asked in (name, package_name(name)) or _is_alias(name, asked) for name in ran)

        return [asked for asked in self._asked_for if not has_run(asked)]

    def _idle_packages(self) -> list[str]:
        """Returns each package whose kernels the model's code has imported, and of which none has run."""
        own = self._own
        imported = {package for package, importer in self._imported if importer in own}
        return sorted(imported - set(map(package_name, self.stand_ins)))

    def require_kernels_ran(self, target: str) -> None:
        """Raises if the runs so far have missed the code that the user asked for, or that a GPU would run."""
        if idle := self._idle_stand_ins():
            raise RfcliError(
                f"{target}: the stand-in for {listing(idle)} never ran, so nothing was checked with it. Look for a "
                "typo in the name. rfcli cannot replace a kernel that is held in a container, nor redo an import "
                "that ran before the check. If the model does not call it, leave it out"
            )
        if (idle := self._idle_packages()) and self._askers_in_the_build & self._own:
            raise RfcliError(
                f"{target}: it imports {listing(idle)}, but was built for a machine without a GPU, and never called "
                "a kernel of it. Build it with that branch turned on (--arg), or test `x.is_cuda` in `forward`"
            )

    def left_out(self) -> Iterator[str]:
        """Yields the phrases for the verdict: the stand-ins, and the code for a GPU that has not run."""
        if names := self.stand_ins:
            yield f"{'stand-ins' if names[1:] else 'a stand-in'} for {listing(names)}"
        if idle := self._idle_packages():
            yield f"its calls of {listing(idle)} never ran"
        own = self._own
        if self._askers_in_the_build & own:
            yield "built as for a machine without a GPU"
        if absent := sorted({name for name, asker in self._finder.absent if asker in own}):
            yield f"its branch for {listing(absent)} not run (--stand-in)"

    def unload(self, known: set[str]) -> None:
        """Forgets each library that was imported since `known` and holds a fake, so that a later import is honest."""
        if not self._finder.has_faked:
            return
        for owner, before in self._before.items():
            _forget_fakes(owner, before)
        new = {
            name: vars(sys.modules[name]) for name in set(sys.modules) - known if type(sys.modules[name]) is ModuleType
        }
        holders = {package_name(name) for name, held in new.items() if any(map(_is_fake, held.values()))} - {"rfcli"}
        for name, held in new.items():
            if package_name(name) in holders and str(held.get("__file__")).endswith(".py"):
                parent, _, part = name.rpartition(".")
                getattr(sys.modules.get(parent), "__dict__", {}).pop(part, None)
                del sys.modules[name]


def _is_fake(value: object) -> bool:
    kind = type(value)
    return kind in (Kernel, FakeModule) or (kind is type and value in BUILT_IN.values())


def _is_users(module: object) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return bool(file) and is_users_file(str(file))


def _forget_fakes(owner: Any, before: dict[str, Any]) -> None:
    """Undoes what a run has cached of a fake in a class or a module."""

    def holds_a_fake(value: Any) -> bool:
        parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        return any(_is_fake(part.__func__ if type(part) is staticmethod else part) for part in parts)

    for name, value in list(vars(owner).items()):
        if not holds_a_fake(value):
            continue
        if name not in before:
            delattr(owner, name)
        elif value is not before[name]:
            setattr(owner, name, before[name])


def _is_alias(name: str, other: str) -> bool:
    """Whether two names of a package of `PACKAGES` are the same kernel, offered by two of its modules."""
    same_ends = all(name.split(".")[end] == other.split(".")[end] for end in (0, -1))
    return same_ends and name in BUILT_IN and other in BUILT_IN


@contextmanager
def _replaced(owner: Any, name: str, replacement: object) -> Iterator[None]:
    if isinstance(owner, type):
        with patched(owner, name, replacement):
            yield
        return
    held = object.__getattribute__(owner, "__dict__")
    before, held[name] = held[name], replacement
    try:
        yield
    finally:
        held[name] = before


def _loaded(name: str, source: object) -> Callable[..., Any]:
    if isinstance(source, str):
        file, _, attribute = source.rpartition(":")
        source = imported(_module_of(file) or file, attribute)
    if not callable(source):
        raise RfcliError(f"the stand-in for {name} is a {type(source).__name__}, not a function")
    return source


def _module_of(file: str) -> str | None:
    """Returns the name under which a file has been imported, so that it does not run twice."""
    path = str(Path(file).resolve())
    modules = ((name, module) for name, module in sys.modules.copy().items() if type(module) is ModuleType)
    return next((name for name, module in modules if vars(module).get("__file__") == path), None)


def _owner_of(name: str) -> tuple[Any, str]:
    """Returns the module or the class that holds a kernel, and the kernel's name there."""
    first, *path, attribute = name.split(".")
    owner: Any = call_user(import_module, first)
    for part in path:
        is_submodule = isinstance(owner, ModuleType) and hasattr(owner, "__path__") and part not in vars(owner)
        owner = call_user(import_module, f"{owner.__name__}.{part}") if is_submodule else _part(owner, part, name)
    _part(owner, attribute, name)
    return owner, attribute


def _part(owner: Any, part: str, name: str) -> Any:
    if not hasattr(owner, part):
        raise RfcliError(f"--stand-in {name}: {owner.__name__} has no {part!r}.{suggest(part, dir(owner), 1)}")
    return getattr(owner, part)


def _noting_failures(launcher_for: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Triton's `kernel[grid]`, so that a launch that fails is known even if the model's code catches that."""

    def noting_launcher_for(kernel: object, grid: object) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            try:
                return launcher_for(kernel, grid)(*args, **kwargs)
            except Exception as error:
                note_missing(_failed_launch(error, current_place()))
                raise

        return launch

    return noting_launcher_for


def _failed_launch(error: Exception, place: Place | None) -> KernelMissing | None:
    """Returns the error to report, if this one comes from the launch of a Triton kernel."""
    for frame, _ in walk_tb(error.__traceback__):
        function = frame.f_locals.get("self") if package_name(frame.f_globals.get("__name__")) == "triton" else None
        while hasattr(function, "fn"):  # An autotuner holds the compiled kernel, which holds the function.
            function = function.fn  # type: ignore[union-attr]
        if inspect.isfunction(function) and not torch.cuda.is_available():
            name = f"{function.__module__}.{function.__name__}"
            return KernelMissing(f"the kernel {name} cannot run here. {how_to_stand_in(name)}", place)
    return None

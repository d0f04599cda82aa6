"""Finds the object that `file.py:NAME` or `package.module:NAME` names, and makes a model of it."""

import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from rfcli.errors import Place, RfcliError, listing, suggest
from rfcli.model.built import is_model
from rfcli.model.places import call_user, is_installed


@contextmanager
def importable(source: str, project: Path | None) -> Iterator[None]:
    """Lets the source import its sibling modules, and unloads them after: the next target may reuse their names."""
    folders = [project, Path.cwd()] if project else [Path.cwd()]
    if source.endswith(".py"):
        folders = [_import_root(Path(source).resolve()), Path(source).resolve().parent, *folders]
    path, argv, loaded = list(sys.path), sys.argv, set(sys.modules)
    sys.path[:0], sys.argv = map(str, folders), [source]
    invalidate_caches()
    try:
        yield
    finally:
        sys.path[:], sys.argv = path, argv
        for name in set(sys.modules) - loaded:
            if _is_users_module(sys.modules[name], folders) and name.partition(".")[0] != "rfcli":
                del sys.modules[name]


def _is_users_module(module: object, folders: list[Path]) -> bool:
    file = str(vars(module).get("__file__", "")) if isinstance(module, ModuleType) else ""
    installed = is_installed(file) or file.startswith(sysconfig.get_path("stdlib"))
    return not installed and any(Path(file).is_relative_to(folder) for folder in folders)


def _import_root(file: Path) -> Path:
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists())


def imported(source: str, name: str, *, reuse: bool = False) -> Any:
    """Imports a file or a module, and returns its attribute with this dotted name.

    With `reuse`, a file that is imported already is not run again.
    """
    value: Any = _import_file(Path(source), reuse) if source.endswith(".py") else _import_package(source)
    for part in name.split("."):
        if not hasattr(value, part):
            public = [known for known in dir(value) if not known.startswith("_")]
            raise RfcliError(f"{source} has no {name!r}.{suggest(part, public) or _models_hint(value)}")
        value = getattr(value, part)
    return value


def made_by(found: Any, target: str, args: dict[str, Any], is_wanted: Callable[[Any], bool] = is_model) -> Any:
    """Calls a class or a factory with `args`, and checks the result. An object that is already built is returned."""
    if is_wanted(found):
        if args:
            raise RfcliError(f"{target} is built already, so it takes no --arg")
        return found
    if not callable(found):
        raise RfcliError(f"{target} is a {type(found).__name__}, not a module, a class or a factory")
    _check_arguments(target, found, args)
    model = call_user(found, **args)
    if not is_wanted(model):
        wanted = "a torch.nn.Module, (model, args) or (model, args, kwargs)"
        raise RfcliError(f"{target} returned a {type(model).__name__}, not {wanted}")
    return model


def _import_file(file: Path, reuse: bool) -> ModuleType:
    if not file.is_file():
        hint = suggest(str(file), map(str, file.parent.glob("*.py")), most=1)
        raise RfcliError(f"no such file.{hint}", Place(str(file)))
    file = file.resolve()
    if (root := _import_root(file)) != file.parent:
        parts = file.relative_to(root).with_suffix("").parts
        return call_user(import_module, ".".join(parts).removesuffix(".__init__"))  # type: ignore[no-any-return]
    spare_name = f"_{file.stem}_target"
    for known in (sys.modules.get(spare_name), sys.modules.get(file.stem)) if reuse else ():
        if known and getattr(known, "__file__", None) == str(file):
            return known
    name = file.stem if file.stem not in sys.modules else spare_name
    spec = spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    call_user(spec.loader.exec_module, module)
    return module


def _import_package(name: str) -> ModuleType:
    try:
        return call_user(import_module, name)  # type: ignore[no-any-return]
    except ModuleNotFoundError as missing:
        if not f"{name}.".startswith(f"{missing.name}."):
            raise
        raise RfcliError(f"no module named {missing.name!r}; a file is named with its .py") from None


def _models_hint(module: Any) -> str:
    """Returns a sentence that lists the models in a Python module, for an error message; empty if it has none."""

    def is_offered(value: Any) -> bool:
        defined_here = getattr(value, "__module__", None) == getattr(module, "__name__", "")
        return isinstance(value, nn.Module) or (
            defined_here and isinstance(value, type) and issubclass(value, nn.Module)
        )

    names = [name for name, value in vars(module).items() if is_offered(value)]
    return f" It has {listing(names[:8])}." if names else ""


def _check_arguments(target: str, factory: Any, args: dict[str, Any]) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind(**args)
    except TypeError as error:
        stray = [key for key in args if key not in signature.parameters]
        if stray and not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            raise RfcliError(f"{target} takes no {stray[0]!r}.{suggest(stray[0], signature.parameters, 1)}") from None
        raise RfcliError(f"{target}: {error}; give it with --arg NAME=VALUE") from None

"""Finds the method of a model that is to be called, and its parameters."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from rfcli.errors import RfcliError, suggest


def method_of(model: nn.Module, name: str | None) -> Callable[..., Any]:
    """Returns the method or the submodule with this dotted name. Without a name it is the model, with its hooks."""
    found: Any = model
    for part in name.split(".") if name and name != "forward" else ():
        if not hasattr(found, part):
            own = [known for known in dir(found) if not known.startswith("_") and not hasattr(nn.Module, known)]
            raise RfcliError(f"--method {name}: {type(found).__name__} has no {part!r}.{suggest(part, own)}")
        found = getattr(found, part)
    if not callable(found):
        raise RfcliError(f"--method {name} is a {type(found).__name__}, not a method")
    return found  # type: ignore[no-any-return]


def signature_of(model: nn.Module, name: str | None) -> inspect.Signature:
    """Raises ValueError if the method has none, as in a traced TorchScript module."""
    method = method_of(model, name)
    return inspect.signature(method.forward if isinstance(method, nn.Module) else method)

"""Tells a model that its tensors lie on another device, so that it takes the branch for that device."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rfcli.model.places import is_model_code
from rfcli.model.sandbox import patched

_DEVICE_TYPES = ("cpu", "cuda")
_ON_QUERY: ContextVar[Callable[[bool], None]] = ContextVar("on_query", default=lambda may_branch: None)


@contextmanager
def on_each_device_query(hook: Callable[[bool], None]) -> Iterator[None]:
    """Calls the hook whenever a model inside `as_if_on` asks for a device, with whether it may branch on the answer."""
    token = _ON_QUERY.set(hook)
    try:
        yield
    finally:
        _ON_QUERY.reset(token)


class _FakeDevice(TorchFunctionMode):
    """Reports a fake device to the model's code. PyTorch's own code and its operators still get the real device."""

    def __init__(self, told: str, true: torch.device) -> None:
        super().__init__()
        self._told, self._true = torch.device("cuda:0" if told == "cuda" else told), true

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        asked = getattr(func.__self__, "__name__", "") if name == "__get__" else None
        if asked in ("device", "is_cuda", "is_cpu") and is_model_code(frame := sys._getframe(1)):
            _ON_QUERY.get()(asked != "device" or _names_a_device(frame))
            return self._told if asked == "device" else asked == f"is_{self._told.type}"
        if name == "get_device" and is_model_code(sys._getframe(1)):
            _ON_QUERY.get()(True)
            return 0 if self._told.type == "cuda" else -1
        if name == self._told.type == "cuda":
            return args[0]
        if name == "to":
            args = tuple(map(self._real_device, args))
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": self._real_device(kwargs["device"])}
        return func(*args, **(kwargs or {}))

    def _real_device(self, value: Any) -> Any:
        """Replaces the fake device with the real one, and returns any other value unchanged."""
        is_told = isinstance(value, torch.device | str) and str(value).partition(":")[0] == self._told.type
        return self._true if is_told else value


def _names_a_device(frame: FrameType) -> bool:
    """Whether the frame's code has a literal such as "cuda", which it may compare a device with."""
    constants = (
        part
        for constant in frame.f_code.co_consts
        for part in (constant if isinstance(constant, tuple) else [constant])
    )
    return any(isinstance(constant, str) and constant.startswith(_DEVICE_TYPES) for constant in constants)


def asks_in_a_script(model: torch.nn.Module) -> bool:
    """Whether a scripted module in the model asks for a device's type. `as_if_on` cannot fake the answer there."""
    scripts = (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule))
    return any(asks_for_its_device(script) for script in scripts if hasattr(script, "forward"))


def asks_for_its_device(script: object) -> bool:
    """Whether a scripted module or function asks for a device's type."""
    return bool(re.search(r"prim::(is_cuda|is_cpu|type)\(", str(getattr(script, "inlined_graph", ""))))


@contextmanager
def noting_scripted_functions(called: set[object]) -> Iterator[None]:
    """Adds each scripted function that is called meanwhile to the set."""
    call = torch.jit.ScriptFunction.__call__

    def noted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        called.add(function)
        return call(function, *args, **kwargs)

    with patched(torch.jit.ScriptFunction, "__call__", noted):
        yield


@contextmanager
def as_if_on(device: str, true: torch.device) -> Iterator[None]:
    """Makes the model's code see its tensors on `device`, while they really stay on `true`."""
    real_is_available = torch.cuda.is_available

    def is_available() -> bool:
        if not is_model_code(sys._getframe(1)):
            return real_is_available()
        _ON_QUERY.get()(True)
        return device == "cuda"

    with patched(torch.cuda, "is_available", is_available), _FakeDevice(device, true):
        yield

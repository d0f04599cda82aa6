"""Runs what a model sends to CUDA on the CPU, and tells it of another device, so that it takes the branch for that."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from traceback import extract_tb
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rfcli.model.guards import insists_on_a_gpu
from rfcli.model.operators import DEFAULT_DEVICE_MODE, function_modes, map_only, tensors_in
from rfcli.model.places import is_model_code, package_name
from rfcli.model.sandbox import patched

_DEVICE_TYPES = ("cpu", "cuda")
_AUTOCAST = (
    *("linear", "conv", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "layer_norm", "group_norm"),
    *("rms_norm", "prelu", "scaled_dot_product_attention", "multi_head_attention_forward"),
)
"""The starts of the names of the functions that take operands of mixed precision only under autocast."""
_ON_QUERY: ContextVar[Callable[[bool], None]] = ContextVar("on_query", default=lambda may_branch: None)


@contextmanager
def on_each_device_query(hook: Callable[[bool], None]) -> Iterator[None]:
    """Calls the hook whenever a model inside `as_if_on` asks for a device, with whether it may branch on the answer."""
    token = _ON_QUERY.set(hook)
    try:
        yield
    finally:
        _ON_QUERY.reset(token)


@dataclass
class CudaUse:
    is_seen: bool = False
    """Whether the model's code has used CUDA, its autocast or a kernel, in any run so far."""
    has_failed: bool = False
    """Whether it has raised for lack of CUDA."""


class _FakeDevice(TorchFunctionMode):
    """Sends what is meant for CUDA to the real device, and reports the device `told`, if any, to the model's code.

    PyTorch's own code and its operators still get the real device.
    """

    def __init__(self, told: str | None, true: torch.device, cuda: CudaUse) -> None:
        super().__init__()
        self._told, self._true, self._cuda = told, true, cuda
        self._faked = "cpu" if told == "cpu" else "cuda"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        asked = getattr(func.__self__, "__name__", "") if name == "__get__" else None
        if asked in ("device", "is_cuda", "is_cpu") and is_model_code(frame := sys._getframe(1)):
            if told := self.answer(frame, asked != "device" or (bool(self._told) and _names_a_device(frame))):
                return (
                    torch.device("cuda:0" if told == "cuda" else told) if asked == "device" else asked == f"is_{told}"
                )
        elif name == "get_device" and self._told and is_model_code(sys._getframe(1)):
            _ON_QUERY.get()(True)
            return 0 if self._told == "cuda" else -1
        elif name in ("cuda", "pin_memory") and self._faked == "cuda":
            self.note_use()
            return args[0]
        elif name == "to":
            args = (args[0], *map(self.real_device, args[1:2]), *args[2:])
        elif name.startswith(_AUTOCAST) and self._cuda.is_seen:
            args, kwargs = _in_one_precision(args, kwargs or {})
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": self.real_device(kwargs["device"])}
        return func(*args, **(kwargs or {}))

    def answer(self, frame: FrameType, may_branch: bool) -> str | None:
        """Returns the type of device to report to the code in this frame; None for the truth."""
        if self._told:
            _ON_QUERY.get()(may_branch)
            return self._told
        if not insists_on_a_gpu(frame):
            return None
        self.note_use()
        return "cuda"

    def note_use(self) -> None:
        # What the model does because it was told of a GPU says nothing about its other runs.
        self._cuda.is_seen |= not self._told

    def real_device(self, value: Any) -> Any:
        """Replaces the fake device with the real one, and returns any other value unchanged. A number is a GPU."""
        kind = str(value).partition(":")[0] if isinstance(value, torch.device | str) else None
        if ("cuda" if type(value) is int else kind) != self._faked:
            return value
        self.note_use()
        return self._true


def _in_one_precision(args: Any, kwargs: dict[str, Any]) -> Any:
    """Does the work of CUDA's autocast, but towards float32: that is faster on a CPU, and hides no small change."""
    dtypes = {tensor.dtype for tensor in tensors_in([*args, *kwargs.values()]) if tensor.is_floating_point()}
    if len(dtypes) < 2 or torch.float64 in dtypes:
        return args, kwargs
    return map_only(
        torch.Tensor, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, (args, kwargs)
    )


def has_failed_for_lack_of_cuda(error: BaseException) -> bool:
    """Whether the error arose in `torch.cuda` or in a line that names CUDA, on a machine that has none."""
    frames = extract_tb(error.__traceback__)
    in_torch = any(Path(frame.filename).parent == Path(torch.cuda.__file__).parent for frame in frames)
    is_named = "cuda" in f"{error} {frames[-1].line if frames else ''}".lower()
    return (in_torch or is_named) and not torch.cuda.is_available()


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
def as_if_on(told: str | None, true: torch.device, cuda: CudaUse) -> Iterator[None]:
    """Keeps the model's tensors on `true`, wherever its code sends them. With `told`, it sees them on that device."""
    mode = _FakeDevice(told, true, cuda)
    with ExitStack() as scope:
        for owner, name, replacement in _replacements(mode, has_cuda=torch.cuda.is_available()):
            scope.enter_context(patched(owner, name, replacement))
        with mode:
            yield


def _replacements(mode: _FakeDevice, *, has_cuda: bool) -> Iterator[tuple[Any, str, Any]]:
    """Yields a replacement for each function that deals with devices and that a function mode does not see."""
    enter_autocast: Any
    restore: Any
    real_is_available, has_torch_function = torch.cuda.is_available, torch.overrides.has_torch_function
    enter_autocast, set_default = torch.autocast.__enter__, torch.set_default_device
    init_default, restore = DEFAULT_DEVICE_MODE.__init__, torch.serialization.default_restore_location

    def is_available() -> bool:
        frame = sys._getframe(1)
        # transformers would remember the answer for good.
        is_asked = is_model_code(frame) and package_name(frame.f_globals.get("__name__")) != "transformers"
        told = mode.answer(frame, may_branch=True) if is_asked else None
        return told == "cuda" if told else real_is_available()

    def has_other_overrides(values: Any) -> bool:
        """Keeps PyTorch's attention on the fused path that inference takes, which any function mode turns off."""
        is_plain = all(type(value) in (torch.Tensor, torch.nn.Parameter, type(None)) for value in values)
        return not (is_plain and function_modes() == 1) and has_torch_function(values)

    def note_autocast(autocast: Any) -> Any:
        if autocast.device == "cuda":
            mode.note_use()
        return enter_autocast(autocast)

    def set_default_device(device: Any) -> None:
        if mode.real_device(device) is device:
            set_default(device)

    def select_no_device(context: Any, device: object) -> None:
        mode.note_use()
        context.idx = context.prev_idx = -1

    def giving(result: int | None) -> Callable[..., object]:
        def give(device: object = None) -> int | None:
            mode.note_use()
            return result

        return give

    yield torch.cuda, "is_available", is_available
    yield torch.overrides, "has_torch_function", has_other_overrides
    if not has_cuda:
        yield torch.autocast, "__enter__", note_autocast
        yield torch, "set_default_device", set_default_device
        yield DEFAULT_DEVICE_MODE, "__init__", lambda own, device: init_default(own, mode.real_device(device))
        yield torch.serialization, "default_restore_location", lambda data, at: restore(data, str(mode.real_device(at)))
        yield from ((torch.cuda, name, giving(None)) for name in ("synchronize", "set_device"))
        yield torch.cuda, "current_device", giving(0)
        yield torch.cuda.device, "__init__", select_no_device

"""Runs what a model sends to CUDA on the CPU, and tells it of another device, so that it takes the branch for that."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from traceback import extract_tb
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rfcli.model.guards import dtype_compared_with, insists_on_a_gpu, only_places_a_tensor
from rfcli.model.operators import DEFAULT_DEVICE_MODE, function_modes, map_only, script_methods, tensors_in
from rfcli.model.places import is_model_code, is_users_file, package_name
from rfcli.model.sandbox import patched

_DEVICE_TYPES = ("cpu", "cuda")
_AUTOCAST = (
    *("linear", "conv", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "layer_norm", "group_norm"),
    *("rms_norm", "prelu", "scaled_dot_product_attention", "multi_head_attention_forward"),
)
"""The starts of the names of the functions that take operands of mixed precision only under autocast."""


class Query(Enum):
    """What a model has asked about the place where it runs."""

    DEVICE = auto()
    """A tensor's device, most likely to put another tensor there."""
    BESIDE_A_BRANCH = auto()
    """The same, in code that names a device, and so may ask for a GPU at other lengths."""
    BRANCH = auto()
    """Whether it is on a GPU."""
    AUTOCAST = auto()
    """Whether autocast is on, or a tensor is in half precision."""


_ON_QUERY: ContextVar[Callable[[Query], None]] = ContextVar("on_query", default=lambda query: None)


@contextmanager
def on_each_device_query(hook: Callable[[Query], None]) -> Iterator[None]:
    """Calls the hook whenever a model that `as_if_on` tells of a device asks about it."""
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
    askers: set[str | None] = field(default_factory=set)
    """Each library that has asked for a GPU and was told the truth; None for the user's own code."""

    def note_asker(self, frame: FrameType) -> None:
        self.askers.add(library_of(frame))


def library_of(frame: FrameType) -> str | None:
    """Returns the package whose code runs in the frame; None for the user's own code."""
    return None if is_users_file(frame.f_code.co_filename) else package_name(frame.f_globals.get("__name__"))


class _FakeDevice(TorchFunctionMode):
    """Sends what is meant for CUDA to the real device, and reports the device `told`, if any, to the model's code.

    PyTorch's own code and its operators still get the real device.
    """

    def __init__(self, told: str | None, true: torch.device, cuda: CudaUse, has_autocast: bool) -> None:
        super().__init__()
        self._has_autocast = has_autocast
        self._told, self._true, self._cuda = told, true, cuda
        self._faked = "cpu" if told == "cpu" else "cuda"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        asked = getattr(func.__self__, "__name__", "") if name == "__get__" else None
        if asked in ("device", "is_cuda", "is_cpu") and is_model_code(frame := sys._getframe(1)):
            if told := self.answer(frame, _query_for_a_device(frame) if asked == "device" else Query.BRANCH):
                return (
                    torch.device("cuda:0" if told == "cuda" else told) if asked == "device" else asked == f"is_{told}"
                )
        elif asked == "dtype" and self._told == "cuda" and is_model_code(frame := sys._getframe(1)):
            return self._dtype(func(*args), frame)
        elif name == "get_device" and self._told and is_model_code(sys._getframe(1)):
            _ON_QUERY.get()(Query.BRANCH)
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

    def answer(self, frame: FrameType, query: Query) -> str | None:
        """Returns the type of device to report to the code in this frame; None for the truth."""
        if self._told:
            _ON_QUERY.get()(query)
            return self._told
        if not insists_on_a_gpu(frame):
            if query is Query.BRANCH:
                self._cuda.note_asker(frame)
            return None
        self.note_use()
        return "cuda"

    def tells_of_autocast(self) -> bool:
        """Answers a query about autocast on a GPU."""
        _ON_QUERY.get()(Query.AUTOCAST)
        return self._has_autocast

    def _dtype(self, true: torch.dtype, frame: FrameType) -> torch.dtype:
        """Reports half precision only to a comparison. The values stay in float32, which hides no small change."""
        other = dtype_compared_with(frame) if true == torch.float32 and self._cuda.is_seen else None
        if other is None or not self.tells_of_autocast():
            return true
        return torch.float16 if re.search(r"\b(float16|half)\b", other) else torch.bfloat16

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


def _query_for_a_device(frame: FrameType) -> Query:
    """Tells why code reads a device. If it has a literal such as "cuda", it may compare the two."""
    constants = (
        part
        for constant in frame.f_code.co_consts
        for part in (constant if isinstance(constant, tuple) else [constant])
    )
    if not any(isinstance(constant, str) and constant.startswith(_DEVICE_TYPES) for constant in constants):
        return Query.DEVICE
    return Query.BESIDE_A_BRANCH if only_places_a_tensor(frame) else Query.BRANCH


def asks_in_a_script(model: torch.nn.Module) -> bool:
    """Whether a scripted module in the model asks for a device's type. `as_if_on` cannot fake the answer there."""
    scripts = (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule))
    return any(asks_for_its_device(getattr(script, name)) for script in scripts for name in script_methods(script))


def asks_for_its_device(script: object) -> bool:
    """Whether a scripted method or function asks for a device's type, or compares a device."""
    graph = str(getattr(script, "inlined_graph", ""))
    compared = " ".join(re.findall(r"aten::(?:eq|ne|str|__contains__)\((.*?)\)", graph)).replace(",", " ").split()
    devices = re.findall(r"(%\S+) : Device = prim::device\(", graph)
    return bool(re.search(r"prim::(is_cuda|is_cpu|type)\(|aten::get_device\(", graph) or {*devices} & {*compared})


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
def noting_askers(cuda: CudaUse) -> Iterator[None]:
    """Notes whose code asks whether there is a GPU, and changes no answer."""

    def noting(real: Callable[[], object]) -> Callable[[], object]:
        def ask() -> object:
            if is_model_code(frame := sys._getframe(1)):
                cuda.note_asker(frame)
            return real()

        return ask

    with (
        patched(torch.cuda, "is_available", noting(torch.cuda.is_available)),
        patched(torch.cuda, "device_count", noting(torch.cuda.device_count)),
    ):
        yield


@contextmanager
def as_if_on(told: str | None, true: torch.device, cuda: CudaUse, has_autocast: bool = False) -> Iterator[None]:
    """Keeps the model's tensors on `true`, wherever its code sends them. With `told`, it sees them on that device."""
    mode = _FakeDevice(told, true, cuda, has_autocast)
    with ExitStack() as scope:
        for owner, name, replacement in _replacements(mode, told, has_cuda=torch.cuda.is_available()):
            scope.enter_context(patched(owner, name, replacement))
        with mode:
            yield


def _replacements(mode: _FakeDevice, told: str | None, *, has_cuda: bool) -> Iterator[tuple[Any, str, Any]]:
    """Yields a replacement for each function that deals with devices and that a function mode does not see."""
    enter_autocast: Any
    restore: Any
    real_is_available, has_torch_function = torch.cuda.is_available, torch.overrides.has_torch_function
    enter_autocast, set_default = torch.autocast.__enter__, torch.set_default_device
    init_default, restore = DEFAULT_DEVICE_MODE.__init__, torch.serialization.default_restore_location

    real_count, real_has_autocast = torch.cuda.device_count, torch.is_autocast_enabled

    def told_to(frame: FrameType) -> str | None:
        # transformers would remember the answer for good.
        is_asked = is_model_code(frame) and package_name(frame.f_globals.get("__name__")) != "transformers"
        return mode.answer(frame, Query.BRANCH) if is_asked else None

    def is_available() -> bool:
        answer = told_to(sys._getframe(1))
        return answer == "cuda" if answer else real_is_available()

    def device_count() -> int:
        answer = told_to(sys._getframe(1))
        return int(answer == "cuda") if answer else real_count()

    def is_autocast_enabled(device_type: str = "cuda") -> bool:
        is_asked = device_type == "cuda" and is_model_code(sys._getframe(1))
        return (is_asked and mode.tells_of_autocast()) or real_has_autocast(device_type)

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
    yield torch.cuda, "device_count", device_count
    if told == "cuda":
        yield torch, "is_autocast_enabled", is_autocast_enabled
    yield torch.overrides, "has_torch_function", has_other_overrides
    if not has_cuda:
        yield torch.autocast, "__enter__", note_autocast
        yield torch, "set_default_device", set_default_device
        yield DEFAULT_DEVICE_MODE, "__init__", lambda own, device: init_default(own, mode.real_device(device))
        yield torch.serialization, "default_restore_location", lambda data, at: restore(data, str(mode.real_device(at)))
        yield from ((torch.cuda, name, giving(None)) for name in ("synchronize", "set_device"))
        yield torch.cuda, "current_device", giving(0)
        yield torch.cuda.device, "__init__", select_no_device

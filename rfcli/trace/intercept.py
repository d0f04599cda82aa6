"""Hooks on operators, on tensor methods and on modules. They only report to a recorder."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from rfcli.harness.operators import OperatorHook, tensors_in
from rfcli.trace.recorder import Recorder

_HAND_OVER_VALUES = {
    *(
        "numpy",
        "tolist",
        "__array__",
        "__dlpack__",
        "__deepcopy__",
        "__reduce_ex__",
        "__cuda_array_interface__",
    ),
    *("data_ptr", "storage", "untyped_storage", "apply_", "map_"),
}
_READ_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}


class _Methods(TorchFunctionMode):
    """Sees the ways out of torch that are no operators. Being active, it also keeps attention off its fused path."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _HAND_OVER_VALUES:
            self.recorder.escape(name, tensors_in(args[:1]))
        elif name in _READ_LISTS:
            self.recorder.escape(name, tensors_in([arg for arg in args if isinstance(arg, list | tuple)]))
        elif name in ("__repr__", "__format__"):
            self.recorder.formatted(args[0])
            with self.recorder.paused():
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextmanager
def intercepted(recorder: Recorder) -> Iterator[None]:
    """Module hooks are global, so that the model itself gets none."""

    def enter(module: torch.nn.Module, args: Any) -> None:
        with torch._C.DisableTorchFunction():
            recorder.enter(module, args)

    def leave(module: torch.nn.Module, args: Any, output: Any) -> None:
        with torch._C.DisableTorchFunction():
            recorder.leave(module, args, output)

    operators: OperatorHook = OperatorHook(lambda func, args, kwargs: recorder.operator(func, args, kwargs, operators))
    with ExitStack() as hooks:
        hooks.enter_context(register_module_forward_pre_hook(enter))
        hooks.enter_context(register_module_forward_hook(leave, always_call=True))
        if "torch._dynamo" in sys.modules:
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
        # In inference mode whole operators arrive, such as lstm and stft, not their pieces.
        with torch.inference_mode(), _Methods(recorder), operators:
            yield

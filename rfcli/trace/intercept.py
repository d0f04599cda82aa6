"""Hooks on operators, on tensor methods and on modules. They only report to a recorder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from rfcli.harness.operators import OperatorHook, tensors_in
from rfcli.harness.runner import uncompiled
from rfcli.trace.recorder import Recorder

_HAND_OVER_VALUES = {"numpy", "tolist", "__array__", "__float__", "__int__", "__index__", "__complex__"}
_HAND_OVER_MEMORY = {
    *("__dlpack__", "__deepcopy__", "__reduce_ex__", "__cuda_array_interface__"),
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
        if name == "__index__" and args[0].is_floating_point():
            pass  # It raises. The old tensor constructors try it before float().
        elif name in _HAND_OVER_VALUES or name in _HAND_OVER_MEMORY:
            self.recorder.escape(name, tensors_in(args[:1]), values=name in _HAND_OVER_VALUES)
        elif name in _READ_LISTS:
            self.recorder.escape(name, tensors_in([arg for arg in args if isinstance(arg, list | tuple)]))
        elif name in ("__repr__", "__format__"):
            with self.recorder.paused():
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextmanager
def intercepted(recorder: Recorder) -> Iterator[None]:
    """Module hooks are global, so that the model itself gets none."""

    def enter(module: torch.nn.Module, args: Any) -> None:
        with torch._C.DisableTorchFunction():
            recorder.enter(module, args)

    def leave(module: torch.nn.Module, args: Any, *rest: Any) -> None:
        kwargs, output = rest if len(rest) == 2 else ({}, *rest)  # After an exception, PyTorch leaves kwargs out.
        with torch._C.DisableTorchFunction():
            recorder.leave(module, args, kwargs, output)

    operators: OperatorHook = OperatorHook(lambda func, args, kwargs: recorder.operator(func, args, kwargs, operators))
    with ExitStack() as hooks:
        hooks.enter_context(register_module_forward_pre_hook(enter))
        leaving = hooks.enter_context(register_module_forward_hook(leave, with_kwargs=True, always_call=True))
        hooks.enter_context(uncompiled())
        # Removing the hook leaves its id in this table, and a table that is not empty slows every module.
        hooks.callback(torch.nn.modules.module._global_forward_hooks_with_kwargs.pop, leaving.id, None)
        # In inference mode whole operators arrive, such as lstm and stft, not their pieces.
        with torch.inference_mode(), _Methods(recorder), operators:
            yield

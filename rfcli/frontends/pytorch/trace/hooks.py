"""Hooks on operators, on tensor methods and on modules. They only report to a recorder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from rfcli.frontends.pytorch.trace import graph_breaks, modules
from rfcli.frontends.pytorch.trace.branches.item_values import ItemProxy
from rfcli.frontends.pytorch.trace.dispatch import follow_operator
from rfcli.frontends.pytorch.trace.ops.decompositions import WRITTEN_OUT
from rfcli.frontends.pytorch.trace.recorder import Recorder
from rfcli.frontends.pytorch.trace.scripts import watching_scripts
from rfcli.model.operators import (
    Invocation,
    OperatorHook,
    after_each_module,
    constructing_bias_objects,
    is_higher_order,
    tensors_in,
    uncompiled,
    with_whole_operators,
    without_method_hooks,
)
from rfcli.model.process import sparing_threads
from rfcli.model.sandbox import NativeCalls, Sandbox

_HAND_OVER_VALUES = {"numpy", "tolist", "__array__", "__float__", "__int__", "__index__", "__complex__"}
_HAND_OVER_MEMORY = {
    *("__dlpack__", "__deepcopy__", "__reduce_ex__", "__cuda_array_interface__"),
    *("data_ptr", "storage", "untyped_storage", "apply_", "map_"),
}
_ONLY_SET_A_MODE = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_READ_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}


class _Methods(TorchFunctionMode):
    """Sees the ways out of torch that are no operators. Being active, it also keeps attention off its fused path."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if is_higher_order(func):
            if name not in WRITTEN_OUT:
                return self._unfollowed(func, args, kwargs or {})
            with self:
                return WRITTEN_OUT[name](*args, **(kwargs or {}))
        if func is torch.Tensor.item and graph_breaks.stands_in_for(self.recorder, args[0]):
            return ItemProxy(args[0])
        if name == "__index__" and args[0].is_floating_point():
            pass  # It raises. The old tensor constructors try it before float().
        elif name in _HAND_OVER_VALUES or name in _HAND_OVER_MEMORY:
            graph_breaks.graph_break(self.recorder, name, tensors_in(args[:1]), values=name in _HAND_OVER_VALUES)
        elif name in _READ_LISTS:
            if str((kwargs or {}).get("device")) == "meta" and not tensors_in(args):
                kwargs = kwargs | {"device": "cpu"}  # A literal keeps its values in a model without weights.
            graph_breaks.graph_break(
                self.recorder, name, tensors_in([arg for arg in args if isinstance(arg, list | tuple)])
            )
        elif name in ("__repr__", "__format__"):
            with self.recorder.paused():
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _unfollowed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operator that takes a function. Most only set a mode around it, and then its work can be followed."""
        name = func.__name__
        if name in _ONLY_SET_A_MODE:
            start = next(index for index, arg in enumerate(args) if callable(arg))
            with self:
                return args[start](*args[start + 1 :], **kwargs)
        graph_breaks.give_up(self.recorder, name, f"it has no rule for the higher-order operator {name}")
        return func(*args, **kwargs)


@contextmanager
def intercepted(recorder: Recorder, sandbox: Sandbox) -> Iterator[None]:
    """Sends operators, tensor methods and modules to the recorder. The hooks are global: the model gets none."""
    native_calls, open_hooks, thread = NativeCalls(sandbox), 0, get_ident()

    def hook(work: Callable[..., Any]) -> Callable[..., Any]:
        """Once a branch is forced, the model's code between the hooks is watched, unless it has a custom rule."""

        def unwatched(*args: Any) -> Any:
            nonlocal open_hooks
            native_calls.watch(False)
            open_hooks += 1
            try:
                return work(*args)
            finally:
                open_hooks -= 1
                if recorder.conditions.is_forced and not (open_hooks or recorder.pauses):
                    native_calls.watch(True)

        return unwatched

    def module_hook(work: Callable[..., None]) -> Callable[..., None]:
        unwatched = hook(work)

        def call(module: torch.nn.Module, *args: Any) -> None:
            if get_ident() == thread:  # Another thread's operators are not seen either.
                with without_method_hooks():
                    unwatched(recorder, module, *args)

        return call

    def follow(invoked: Invocation) -> Any:
        before_work_on(invoked.inputs)
        return follow_operator(recorder, invoked, operators)

    operators = OperatorHook(hook(follow))
    with (
        register_module_forward_pre_hook(module_hook(modules.enter)),
        after_each_module(module_hook(modules.leave)),
        uncompiled(),
        with_whole_operators(),
        sparing_threads() as before_work_on,
        constructing_bias_objects(),
        watching_scripts(recorder),
        _Methods(recorder),
        operators,
        native_calls,
    ):
        yield

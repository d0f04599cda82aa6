"""Intercepts the ATen operators that a model calls, and reads their schemas.

Every use of PyTorch's private interfaces is in this file, so a new release of PyTorch can break only this one.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._device import DeviceContext as DefaultDevice
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only as map_only

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_AUTOGRAD = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
for _key in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"):
    _AUTOGRAD = _AUTOGRAD.add(getattr(torch._C.DispatchKey, _key))
_HIGHER_ORDER = torch._ops.HigherOrderOperator
_SEQUENCES = (list, tuple)
_NO_TENSORS = frozenset({type(None), bool, int, float, str})
without_method_hooks = torch._C.DisableTorchFunction
function_modes: Callable[[], int] = torch._C._len_torch_function_stack
"""Returns the number of function modes that are active."""
lazy_copy = torch._lazy_clone
"""Shares a tensor's memory until either of the two is written to."""
address_of: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
"""Returns a tensor's address. Unlike `data_ptr`, this does not trigger a copy-on-write."""
DEFAULT_DEVICE_MODE: Any = DefaultDevice
"""The function mode behind `with torch.device(...)`."""
MODULE_CALL = torch.nn.Module._call_impl.__code__
"""The code that runs a module's hooks and its `forward`."""
PRINT_OPTIONS = torch._tensor_str.PRINT_OPTS
ARCHIVE_WRITERS = (
    "torch._C",
    *("PyTorchFileWriter.__init__", "ScriptModule.save", "ScriptModule._save_for_mobile", "ScriptFunction.save"),
)
"""A module's name, then its methods that write to a given path. `torch.save` ends in the first method."""
SHAPE_ONLY = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
"""The operators that read only the shape of their argument."""


class _OperatorInfo(NamedTuple):
    """What an operator's schema says, cached per operator."""

    name: str
    overload: str
    defaults: dict[str, Any]
    writes: list[str]
    outs: list[str]
    is_view: bool
    has_decomposition: bool
    """Whether PyTorch can decompose the operator into simpler ones."""
    tags: frozenset[str]


@cache
def _operator_info(func: Any) -> _OperatorInfo:
    schema, name = func._schema.arguments, plain_name(func)
    return _OperatorInfo(
        name,
        f"{name}.{(out_of_place(func) or func)._overloadname}",
        {arg.name: arg.default_value for arg in schema},
        [arg.name for arg in schema if arg.alias_info and arg.alias_info.is_write],
        [arg.name for arg in schema if arg.is_out],
        bool(func.is_view) and func.namespace == "aten",
        # The operator's own method also counts kernels in Python, on which `_op_dk` crashes.
        torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE),
        tags_of(func),
    )


@cache
def tags_of(func: Any) -> frozenset[str]:
    """Returns the names of an operator's tags, since comparing PyTorch's tag objects is slow."""
    return frozenset(tag.name for tag in func.tags)


class Invocation:
    """One call of an operator that is about to run."""

    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.name, self.overload, self.defaults, writes, self.outs, self.is_view, self.has_decomposition, self.tags = (
            _operator_info(func)
        )
        self.named = named = self.defaults.copy()
        named.update(zip(self.defaults, args), **kwargs)
        self.inputs = tensors_in(named.values())
        self.written = tensors_in(self.named[name] for name in writes) if writes else []
        self._results: list[Any] = []

    @property
    def result(self) -> Any:
        """The operator's result. The operator runs on the first access."""
        self._results = self._results or [self.run()]
        return self._results[0]

    def run(self) -> Any:
        """Runs the operator. In a model on the meta device, tensors that need no weights keep real values."""
        args, kwargs, on_meta = self.args, self.kwargs, {tensor.is_meta for tensor in self.inputs}
        if True not in on_meta and "device" not in self.named:
            return self.func(*args, **kwargs)
        if "device" in self.named and (True not in on_meta or self.name in SHAPE_ONLY):
            device = self.named["device"] or (self.inputs[0].device if self.inputs else None)
            if device == torch.device("meta"):
                return call_by_name(self.func, self.named | {"device": torch.device("cpu")})
        if len(on_meta) > 1:
            args, kwargs = map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            if len(self.written) == 1:
                self.func(*args, **kwargs)
                return self.written[0]
        if self.func is torch.ops.aten.batch_norm.default and args[0].is_meta:
            return torch.empty_like(args[0])  # PyTorch's meta kernel for this takes a third of a DenseNet's trace.
        if self.name == "_grouped_mm" and args[1].is_meta and args[0].dim() == 2 < args[1].dim():
            return args[0].new_empty(len(args[0]), args[1].shape[-1])  # The meta kernel takes only 16-bit types.
        return self.func(*args, **kwargs)

    def changed(self, results: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the arguments that the operator wrote to, then the results that share no memory with an input."""
        given = [given.untyped_storage() for given in self.inputs if given.layout == torch.strided]
        return self.written + [
            result for result in results if result.layout != torch.strided or result.untyped_storage() not in given
        ]

    def run_decomposed(self) -> Any:
        """Runs the operator's decomposition into simpler operators."""
        return self.func._op_dk(_COMPOSITE, *self.args, **self.kwargs)


class OperatorHook(TorchDispatchMode):
    """A dispatch mode that calls `handler` in place of each operator."""

    supports_higher_order_operators = True

    def __init__(self, handler: Callable[[Invocation], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_method_hooks():
            if is_higher_order(func):
                return func(*args, **(kwargs or {}))
            return self.handler(Invocation(func, args, kwargs or {}))


def is_higher_order(func: Any) -> bool:
    """Whether the operator takes functions as arguments, as flex_attention does."""
    return _HIGHER_ORDER in type(func).__mro__  # An abstract class makes `isinstance` slow.


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the whole batch behind a tensor that `vmap` hands to a function, and any other tensor as it is."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def indexing_under_vmap() -> AbstractContextManager[Any]:
    """Lets `table[i]` work where `vmap` has made `i` a tensor without dimensions."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


@contextmanager
def constructing_bias_objects() -> Iterator[None]:
    """Lets a `CausalBias` be constructed. Under a dispatch mode, constructing a Tensor subclass otherwise fails."""
    kind = getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", None)
    if kind is None or "__new__" in vars(kind):
        yield
        return

    def unhooked(cls: Any, *args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return torch.Tensor._make_subclass(cls, torch.empty(0))

    kind.__new__ = staticmethod(unhooked)
    try:
        yield
    finally:
        del kind.__new__


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Returns the tensors among the values, including those in nested lists and tuples."""
    tensors = []
    for value in values:
        if type(value) in _NO_TENSORS:  # `isinstance` is slow to say no for a class with a metaclass.
            continue
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, _SEQUENCES):
            tensors += tensors_in(value)
    return tensors


@cache
def plain_name(func: Any) -> str:
    """Returns the name that an operator shares with its in-place form."""
    name: str = func.overloadpacket.__name__
    return name.strip("_").removeprefix("i") if name.startswith("__") else name.rstrip("_")


@cache
def out_of_place(func: Any) -> Any:
    """Returns the form of the operator that takes the same arguments and writes to none; None if there is none."""
    if not func._schema.is_mutable:
        return func
    name = f"__{plain_name(func)}__" if func.overloadpacket.__name__.startswith("__") else plain_name(func)

    def signature(form: Any) -> list[tuple[str, str]]:
        return [(arg.name, str(arg.type)) for arg in form._schema.arguments if not arg.is_out]

    packet = getattr(torch.ops.aten, name, None)
    forms = (getattr(packet, overload) for overload in (packet.overloads() if packet else ()))
    return next((form for form in forms if not form._schema.is_mutable and signature(form) == signature(func)), None)


def call_by_name(func: Any, named: dict[str, Any]) -> Any:
    """Calls an operator with all of its arguments given by their names in the schema."""
    arguments = func._schema.arguments
    positional = (named[arg.name] for arg in arguments if not arg.kwarg_only)
    return func(*positional, **{arg.name: named[arg.name] for arg in arguments if arg.kwarg_only})


def arguments_of(func: Any, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Splits an operator's arguments into those by position and those by keyword, without the defaults."""

    def is_default(arg: Any) -> bool:
        value = named[arg.name]
        return arg.has_default_value() and not tensors_in([value]) and repr(value) == repr(arg.default_value)

    positional = [arg for arg in func._schema.arguments if not arg.kwarg_only]
    while positional and is_default(positional[-1]):
        positional.pop()
    keywords = (arg for arg in func._schema.arguments if arg.kwarg_only and not is_default(arg))
    return [named[arg.name] for arg in positional], {arg.name: named[arg.name] for arg in keywords}


def returns_several(func: Any) -> bool:
    """Whether an operator returns a tuple or a list."""
    return len(func._schema.returns) > 1 or str(func._schema.returns[0].type).startswith("List")


def python_bindings(func: Any) -> list[Any]:
    """Returns the compiled functions that have an operator's name. Calling one costs less than calling the operator."""
    spaces = (torch._C._VariableFunctions, torch._C._nn, torch._C._fft, torch._C.TensorBase)  # type: ignore[attr-defined]
    named = (getattr(space, func._opname, None) for space in spaces if func.namespace == "aten")
    return [*filter(callable, named), func._op]


def shares(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have the same storage."""
    strided = first.layout == second.layout == torch.strided
    return strided and first.untyped_storage() is second.untyped_storage()


@contextmanager
def after_each_module(hook: Callable[..., None]) -> Iterator[None]:
    """Calls `hook(module, args, kwargs, output)` after every module, also after one that raises."""

    def forward_hook(module: torch.nn.Module, args: Any, *rest: Any) -> None:
        hook(module, args, *(rest if rest[1:] else ({}, *rest)))  # After an exception, PyTorch leaves kwargs out.

    with register_module_forward_hook(forward_hook, with_kwargs=True, always_call=True) as handle:
        try:
            yield
        finally:  # The handle leaves this entry behind.
            torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def without_autograd() -> AbstractContextManager[None]:
    """Skips autograd and its bookkeeping of views, as inference mode does, but makes ordinary tensors."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD)


def with_whole_operators() -> AbstractContextManager[None]:
    """Makes composite operators such as lstm and stft reach an operator hook without being decomposed.

    Inference mode would do so too, but a tensor that it makes breaks training if it stays in a cache.
    """
    return without_autograd()


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether PyTorch's own kernels handle the tensor, and not a subclass's `__torch_dispatch__`."""
    return type(tensor).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl and not tensor._is_zerotensor()


def version_of(tensor: torch.Tensor) -> int:
    """Returns the tensor's version counter, by which autograd detects an in-place write."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def hooks_of(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """Returns the dicts of gradient hooks that exist on the tensor."""
    tables: tuple[Any, ...] = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [] if tables == (None, None) else [table for table in tables if table is not None]


def script_methods(module: torch.jit.ScriptModule) -> list[str]:
    """Names the methods that TorchScript has compiled for a module."""
    return list(module._c._method_names())


def script_attributes(module: torch.nn.Module) -> list[str]:
    """Names the plain attributes that TorchScript keeps for a module outside Python."""
    concrete = vars(module).get("_concrete_type") if isinstance(module, torch.jit.ScriptModule) else None
    return list(concrete.get_attributes()) if concrete else []


@contextmanager
def without_onnx_log() -> Iterator[None]:
    """Keeps the ONNX exporter from printing its whole graph when it fails. It turns its log on by itself."""
    log, torch._C._jit_onnx_log = torch._C._jit_onnx_log, lambda *parts: None
    try:
        yield
    finally:
        torch._C._jit_onnx_log = log


def has_compiler() -> bool:
    """Whether `torch.compile`'s machinery has been imported."""
    return "torch._dynamo" in sys.modules


def uncompiled() -> AbstractContextManager[Any]:
    """Runs compiled modules eagerly, without importing the compiler if nothing else has."""
    return torch.compiler.set_stance("force_eager") if has_compiler() else nullcontext()


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a flat view of all the memory that the tensor lies in."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)

"""Lends a model out for a run, and leaves it as it was."""

import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain
from operator import is_
from types import ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import nn

from rfcli.errors import RfcliError
from rfcli.model.operators import Invocation, OperatorHook
from rfcli.model.places import place_of

Protect = Callable[[torch.Tensor], None]
_KINDS = (OrderedDict, dict, list, set, deque)
_HOLD_NOTHING = {type(None), bool, int, float, str}
_DEEPEST = 4
_WRITTEN: WeakSet[torch.UntypedStorage] = WeakSet()
"""Parameters that some run has written to. A run without hooks sees no write coming, so it saves these first."""


@contextmanager
def borrowed(model: nn.Module, *, training: bool = False, seed: int = 0) -> Iterator[Protect]:
    """Sets the mode and the random state. Yields a function to call before any write to a tensor.

    Every step of the way back is taken, even if the model or another step fails.
    """
    containers, held = _holdings(model)
    unsaved = {tensor.untyped_storage() for tensor in held}
    with ExitStack() as undo:
        undo.callback(_restore, containers, [(tensor, tensor.data) for tensor in held])

        def protect(tensor: torch.Tensor) -> None:
            if has_memory(tensor) and (storage := tensor.untyped_storage()) in unsaved:
                unsaved.remove(storage)
                _WRITTEN.add(storage)
                undo.callback(_refill, storage, storage.clone())

        def before_writes(invoked: Invocation) -> Any:
            for tensor in invoked.written:
                protect(tensor)
            return invoked.run()

        buffers = set(map(id, model.buffers()))  # Norms update their statistics without declaring a write.
        for tensor in held:
            if id(tensor) in buffers or tensor.untyped_storage() in _WRITTEN:
                protect(tensor)
        undo.enter_context(_seeded(seed, {tensor.device.index for tensor in held if tensor.is_cuda}))
        with OperatorHook(before_writes):  # A change of mode may merge an adapter into its weights.
            _set_mode(model, training)
        yield protect


def _set_mode(model: nn.Module, training: bool) -> None:
    for module in model.modules():
        if isinstance(module, torch.fx.GraphModule):  # An exported graph has one mode, and raises on being told of any.
            vars(module).pop("train", None)
            vars(module).pop("eval", None)
    try:
        model.train() if training else model.eval()
    except Exception as error:
        what = f"{type(model).__name__}.{'train' if training else 'eval'}()"
        raise RfcliError(f"{what} raised {type(error).__name__}: {error}", place_of(error)) from None


@contextmanager
def _seeded(seed: int, gpus: set[int]) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            random.seed(seed)
            np.random.seed(seed)
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def numpy_draws() -> tuple[int, int]:
    """Gives a mark that changes with each draw from numpy's global generator."""
    state = np.random.get_state(legacy=False)["state"]
    return int(state["key"][0]), int(state["pos"])


def tensors_of(model: nn.Module) -> list[torch.Tensor]:
    """Gives the tensors with memory that the model holds, in whatever container."""
    return _holdings(model)[1]


def has_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or nn.parameter.is_lazy(tensor))


def _holdings(model: nn.Module) -> tuple[list[tuple[Any, Any, list[Any]]], list[torch.Tensor]]:
    """Lists each container that a run may change, with its built-in kind and contents; and the tensors in them."""
    containers, tensors, seen = [], [*model.parameters(), *model.buffers()], set[int]()
    level: list[Any] = [vars(module) for module in model.modules()]
    for _ in range(_DEEPEST):
        below: list[Any] = []
        new = {id(value): value for value in level if type(value) not in _HOLD_NOTHING and id(value) not in seen}
        seen.update(new)
        for value in new.values():
            if kind := _kind_of(value.__class__):
                contents = _contents(value, kind) if kind.__len__(value) else []  # Most tables of hooks are empty.
                containers.append((value, kind, contents))
                below += contents
            elif isinstance(value, torch.Tensor):
                tensors.append(value)
            elif isinstance(value, tuple):
                below += value
            elif _holds_state(value):
                below.append(vars(value))
        level = below
    tensors += (value for value in level if isinstance(value, torch.Tensor))
    return containers, list(filter(has_memory, {id(tensor): tensor for tensor in tensors}.values()))


@cache
def _kind_of(own: Any) -> Any:
    return next((kind for kind in _KINDS if issubclass(own, kind)), None)


def _holds_state(value: object) -> bool:
    """Whether it is a plain object, such as a cache. Loggers, locks and their like are not the model's to undo."""
    package = type(value).__module__.partition(".")[0]
    is_plain = isinstance(value, SimpleNamespace) or package not in sys.stdlib_module_names
    return is_plain and hasattr(value, "__dict__") and not isinstance(value, nn.Module | type | ModuleType)


def _contents(container: Any, kind: Any) -> list[Any]:
    """Keys and values in turn for a mapping. The built-in kind reads it, since a subclass may do anything."""
    return [*chain.from_iterable(kind.items(container))] if issubclass(kind, dict) else [*kind.__iter__(container)]


def _restore(containers: list[tuple[Any, Any, list[Any]]], data: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for container, kind, contents in containers:
        if not (contents or kind.__len__(container)):
            continue
        now = _contents(container, kind)
        if len(now) == len(contents) and all(map(is_, now, contents)):
            continue
        kind.clear(container)
        if issubclass(kind, dict):
            for key, value in zip(contents[::2], contents[1::2]):
                kind.__setitem__(container, key, value)
        else:
            (set.update if kind is set else kind.extend)(container, contents)
    for tensor, original in data:
        if tensor.untyped_storage() is not original.untyped_storage() or tensor.shape != original.shape:
            tensor.data = original


def _refill(storage: torch.UntypedStorage, contents: torch.UntypedStorage) -> None:
    if storage.nbytes() != contents.nbytes():
        storage.resize_(contents.nbytes())
    storage.copy_(contents)

"""Runs a model in eval mode, and leaves it as it was."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy

import numpy as np
import torch
from torch import nn

Protect = Callable[[torch.Tensor], None]


@contextmanager
def borrowed(model: nn.Module) -> Iterator[Protect]:
    """Yields a function to call before any write to a tensor, so that a parameter is copied only if it must be."""
    modules = list(model.modules())
    attributes = [dict(vars(module)) for module in modules]
    # Hooks, buffers and caches live in containers that forward may change in place.
    containers = [(v, copy(v)) for own in attributes for v in own.values() if isinstance(v, dict | list)]
    held = list(filter(has_memory, tensors_of(model)))
    data = [(tensor, tensor.data) for tensor in held]
    unsaved = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in held)}
    saved = []

    def protect(tensor: torch.Tensor) -> None:
        if has_memory(tensor) and (storage := unsaved.pop(id(tensor.untyped_storage()), None)) is not None:
            saved.append((storage, storage.clone()))

    for buffer in model.buffers():  # Norms update their statistics without declaring a write.
        protect(buffer)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = {tensor.device.index for tensor in held if tensor.is_cuda}
    try:
        with torch.random.fork_rng(devices):
            model.eval()
            yield protect
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for storage, contents in saved:
            storage.copy_(contents)
        for tensor, original in data:
            if tensor.untyped_storage() is not original.untyped_storage():
                tensor.data = original
        for container, contents in containers:
            container.clear()
            container.update(contents) if isinstance(container, dict) else container.extend(contents)
        for module, own in zip(modules, attributes):
            vars(module).clear()
            vars(module).update(own)


def tensors_of(model: nn.Module) -> list[torch.Tensor]:
    attributes = (value for module in model.modules() for value in vars(module).values())
    return [*model.parameters(), *model.buffers(), *(value for value in attributes if isinstance(value, torch.Tensor))]


def has_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)

"""Sets the settings of the process for a run, such as its threads, and puts them back afterwards."""

import logging
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from rfcli.model.operators import PRINT_OPTIONS

Setting = tuple[Callable[[], Any], Callable[[Any], object]]
"""The getter and the setter of a process-wide setting."""
_LARGE_NUMEL = 1 << 20


def _attribute(owner: object, name: str) -> Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _legacy_precision_setting(read: Callable[[], Any], write: Callable[[Any], object]) -> Setting:
    """Wraps a setting of PyTorch's older precision API, whose getter raises once the newer API has been used."""

    def read_or_none() -> Any:
        with suppress(RuntimeError):
            return read()

    return read_or_none, lambda value: value is None or write(value)


_SETTINGS: list[Setting] = [
    *(_attribute(sys, name) for name in ("stdin", "stdout", "stderr", "excepthook")),
    (lambda: logging.root.manager.disable, logging.disable),
    (np.geterr, lambda errors: np.seterr(**errors)),
    (np.get_printoptions, lambda options: np.set_printoptions(**options)),
    (lambda: dict(vars(PRINT_OPTIONS)), vars(PRINT_OPTIONS).update),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    *(_attribute(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    _attribute(torch.backends.mkldnn, "enabled"),
    _legacy_precision_setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _legacy_precision_setting(*_attribute(torch.backends.cudnn, "allow_tf32")),
    *(
        (getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"), getattr(torch.backends.cuda, f"enable_{kernel}_sdp"))
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    ),
]


@contextmanager
def keeping_settings() -> Iterator[None]:
    """On exit, restores process-wide settings such as the default dtype, grad mode and the backends' flags."""
    before = [read() for read, _ in _SETTINGS]
    try:
        yield
    finally:
        for (read, write), value in zip(_SETTINGS, before):
            if read() != value:
                write(value)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    states = [(generator, generator.get_state()) for generator in _torch_generators()]
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in states:
            generator.set_state(state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators of Python, numpy and PyTorch, and restores their state on exit."""
    with keeping_random_state():
        random.seed(seed)
        np.random.seed(seed)
        for generator in _torch_generators():
            generator.manual_seed(seed)
        yield


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _torch_generators() -> tuple[torch.Generator, ...]:
    """Returns PyTorch's global generators. CUDA has none until it is first used."""
    return torch.default_generator, *torch.cuda.default_generators


def first_torch_draw(seed: int) -> float:
    """Returns the first value that `torch.rand` draws with this seed."""
    return float(torch.rand((), generator=torch.Generator().manual_seed(seed)))


def numpy_draws() -> tuple[int, int]:
    """Returns a value that changes with each draw from numpy's global generator."""
    state = np.random.get_state(legacy=False)["state"]
    return int(state["key"][0]), int(state["pos"])


@contextmanager
def on_one_thread() -> Iterator[Callable[[], None]]:
    """Limits PyTorch to one thread, and yields a function that ends the limit early."""
    release = partial(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)
    try:
        yield release
    finally:
        release()


@contextmanager
def sparing_threads() -> Iterator[Callable[[Sequence[torch.Tensor]], None]]:
    """Limits PyTorch to one thread, and yields a function to call with each operator's tensors.

    The first large tensor restores the thread count. Idle threads spin while the tracer works between two operators,
    and each costs as much CPU time as the trace.
    """
    is_sparing = torch.get_num_threads() > 1

    def before_operator(tensors: Sequence[torch.Tensor]) -> None:
        nonlocal is_sparing
        if is_sparing and any(tensor.numel() > _LARGE_NUMEL and not tensor.is_meta for tensor in tensors):
            release()
            is_sparing = False

    with on_one_thread() as release:
        yield before_operator

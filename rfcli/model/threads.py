"""Keeps PyTorch to one thread while a model's tensors are small."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

_LARGE_NUMEL = 1 << 20


@contextmanager
def sparing_threads() -> Iterator[Callable[[Sequence[torch.Tensor]], None]]:
    """Limits PyTorch to one thread, and yields a function to call with each operator's tensors.

    The first large tensor restores the thread count. Idle threads spin while the tracer works between two operators,
    and each costs as much CPU time as the trace.
    """
    threads = torch.get_num_threads()
    is_sparing = threads > 1

    def before_operator(tensors: Sequence[torch.Tensor]) -> None:
        nonlocal is_sparing
        if is_sparing and any(tensor.numel() > _LARGE_NUMEL and not tensor.is_meta for tensor in tensors):
            torch.set_num_threads(threads)
            is_sparing = False

    torch.set_num_threads(1)
    try:
        yield before_operator
    finally:
        torch.set_num_threads(threads)

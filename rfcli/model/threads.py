"""Keeps PyTorch to one thread while a model's tensors are small."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

_LARGE = 1 << 20


@contextmanager
def sparing_threads() -> Iterator[Callable[[Sequence[torch.Tensor]], None]]:
    """Yields a function to call with each operator's tensors. The first large one brings the other threads back.

    Idle threads spin while the tracer works between two operators, and each costs as much CPU time as the trace.
    """
    threads = torch.get_num_threads()
    is_sparing = threads > 1

    def before(tensors: Sequence[torch.Tensor]) -> None:
        nonlocal is_sparing
        if is_sparing and any(tensor.numel() > _LARGE and not tensor.is_meta for tensor in tensors):
            torch.set_num_threads(threads)
            is_sparing = False

    torch.set_num_threads(1)
    try:
        yield before
    finally:
        torch.set_num_threads(threads)

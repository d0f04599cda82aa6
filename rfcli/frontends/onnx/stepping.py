"""Makes a model of a step graph, which runs it over a whole signal."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rfcli.errors import RfcliError
from rfcli.frontends.onnx.interface import Port
from rfcli.frontends.onnx.model import Cut, Step, Stream
from rfcli.model.isolation import borrowed
from rfcli.model.options import TraceOptions
from rfcli.model.weights import wake

_FEWEST_STEPS, _MOST_STEPS = 16, 1024
_MOST_NODE_RUNS = 8_000


def whole_stream(
    single: Stream, ports: Sequence[Port], chunks: list[Tensor], layout: str, options: TraceOptions
) -> tuple[Stream, list[tuple[int, ...]], str]:
    """Makes the model that runs a step graph on a signal long enough to fill its caches."""
    step, main = single.step, chunks[0]
    if len(layout) != main.dim():
        raise RfcliError(f"--layout {layout} has {len(layout)} letters for a shape of {main.dim()} dimensions")
    cut = Cut(layout.index("T")) if "T" in layout else Cut(main.dim(), is_added=True)
    size = 1 if cut.is_added else main.shape[cut.dim]
    # A further input that is shaped like the chunk comes with each chunk. Any other stays the same.
    cuts = [cut if own.dim() == main.dim() and (cut.is_added or own.shape[cut.dim] == size) else None for own in chunks]
    outputs = step(*chunks, *(state.zeros() for state in step.states))[: len(step.results)]
    joins = [_join(own, main, cut, size) for own in outputs]
    steps = _steps_to_fill(step, chunks)

    def whole(chunk: Tensor, own: Cut | None) -> tuple[int, ...]:
        if own is None or own.is_added:
            return (*chunk.shape, *(steps,) * bool(own))
        return tuple(length * steps if dim == own.dim else length for dim, length in enumerate(chunk.shape))

    return Stream(step, size, cuts, joins, single.batch), list(map(whole, chunks, cuts)), layout + "T" * cut.is_added


def _join(output: Tensor, chunk: Tensor, cut: Cut, size: int) -> Cut:
    """Finds the dimension along which the outputs of the steps follow each other."""
    if not cut.is_added and output.dim() == chunk.dim():
        made = output.shape[cut.dim]
        if made == size or (size > 1 and (size % made == 0 or made % size == 0) and size not in output.shape):
            return cut
    alike = [dim for dim in range(1, output.dim()) if output.shape[dim] == size > 1]
    return Cut(alike[-1]) if alike else Cut(output.dim(), is_added=True)


def _steps_to_fill(step: Step, chunks: list[Tensor]) -> int:
    """Allows three times as many steps as the states remember a chunk. A recurrence gets what is affordable."""
    nodes = sum(1 for _ in step.modules())
    most = max(_FEWEST_STEPS, min(_MOST_STEPS, _MOST_NODE_RUNS // nodes))
    deepest = sum(max(state.shape, default=1) for state in step.states)
    other = [own * 3 + 1 if own.is_floating_point() else torch.zeros_like(own) for own in chunks]
    with borrowed(step):
        wake(step, biases=False)
        states = [step(*first, *(own.zeros() for own in step.states))[len(step.results) :] for first in (chunks, other)]
        for steps in range(1, min(deepest, most // 3) + 1):
            if all(map(torch.equal, *states)):
                return max(_FEWEST_STEPS, 3 * steps + 8)
            states = [step(*chunks, *own)[len(step.results) :] for own in states]
    return max(_FEWEST_STEPS, min(most, 3 * deepest, 3 * _FEWEST_STEPS))

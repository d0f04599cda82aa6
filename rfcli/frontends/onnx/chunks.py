"""Finds the chunks that a step graph takes, and makes of it a model that takes a whole signal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from torch import Tensor

from rfcli.errors import Place, RfcliError
from rfcli.frontends.onnx.model import StepGraph
from rfcli.frontends.onnx.ports import Port, noise_for
from rfcli.model.inputs import AXES
from rfcli.model.places import first_line
from rfcli.model.stepwise import Chunking, Stepwise, TimeDim

_OF_A_WAVEFORM, _OF_FRAMES = (512, 1920, 480, 160, 16, 1), (32, 16, 8, 1, 128, 1920)
"""The lengths that an open chunk is tried with."""
_LONGER, _SHORTEST_LONG_CHUNK = (4, 2), 128
"""The factors by which a chunk is lengthened. Whole ones keep it a multiple of every stride."""
_FEWEST_SAMPLES = 16
"""So few values in a call are features, since no one feeds a waveform in such pieces to a dense layer."""


@dataclass(frozen=True)
class Stream:
    model: Stepwise
    shapes: list[tuple[int, ...]]
    layouts: dict[str, str]
    notes: list[str]


def usual_chunks(step: StepGraph, ports: Sequence[Port], tensors: list[Tensor]) -> list[Tensor]:
    """Gives an open length that of a usual chunk."""
    stretchy = [dim for dim in ports[0].open_dims if dim or tensors[0].dim() == 1]
    if len(stretchy) != 1:
        return tensors
    is_waveform = tensors[0].is_floating_point() and tensors[0].numel() <= 2 * tensors[0].shape[stretchy[0]]
    tried = (_resized(ports, tensors, stretchy[0], size) for size in (_OF_A_WAVEFORM if is_waveform else _OF_FRAMES))
    return next((chunks for chunks in tried if _problem(step, chunks) is None), tensors)


def _resized(ports: Sequence[Port], tensors: Sequence[Tensor], time: int, size: int) -> list[Tensor]:
    """Gives each open dimension that is as long as the chunk another size."""
    length = tensors[0].shape[time]

    def is_time(port: Port, dim: int) -> bool:
        return dim in port.open_dims and (dim > 0 or time == 0) and (port is not ports[0] or dim == time)

    shapes = (
        [size if is_time(port, dim) and old == length else old for dim, old in enumerate(tensor.shape)]
        for port, tensor in zip(ports, tensors)
    )
    return [noise_for(port, shape, size) for port, shape in zip(ports, shapes)]


def _problem(step: StepGraph, chunks: Sequence[Tensor]) -> str | None:
    """Says why two calls in a row do not work with these chunks."""
    try:
        first = step(*chunks, *(state.zeros(_rows(step, chunks[0])) for state in step.states))
        second = step(*chunks, *first[len(step.outputs) :])
    except Exception as error:
        return first_line(error)
    for name, early, late in zip(step.outputs, first, second):
        if early.shape != late.shape or not early.numel():
            return f"{name} has the shape {list(early.shape)} in the first call, and {list(late.shape)} in the second"
    return None


def _rows(step: StepGraph, chunk: Tensor) -> int:
    return len(chunk) if chunk.dim() > 1 and 0 in step.call.ports[step.order[0]].open_dims[:1] else 1


def stream_of(
    step: StepGraph,
    ports: Sequence[Port],
    chunks: list[Tensor],
    layouts: Mapping[str, str],
    hop: int | None,
    *,
    has_shape: bool,
) -> Stream:
    """Makes the model that feeds a signal to the step. `layouts` are those of one call."""
    place, main, layout = Place(step.call.runtime().file.name), chunks[0], layouts[ports[0].name]
    if len(layout) != main.dim():
        raise RfcliError(f"--layout {layout} has {len(layout)} letters for a shape of {main.dim()} dimensions")
    size = main.shape[layout.index("T")] if "T" in layout else 1
    if hop and hop > size:
        raise RfcliError(
            f"--hop {hop} is more than a chunk, which has {size}. --shape and --layout describe a chunk", place
        )

    of_stream = {port.name: _layout_of(port, chunk, main, layouts, layout) for port, chunk in zip(ports, chunks)}
    times = [
        TimeDim(letters.index("T"), len(letters) > chunk.dim()) if letters and "T" in letters else None
        for letters, chunk in zip(of_stream.values(), chunks)
    ]
    for port, chunk, time in zip(ports, chunks, times):
        if time and not time.is_added and chunk.shape[time.dim] != size:
            problem = f"{port} has {chunk.shape[time.dim]} steps in a call, and {ports[0]} has {size}"
            raise RfcliError(f"{problem}. rfcli cannot judge signals at different rates", place)
    is_open = "T" in layout and layout.index("T") in ports[0].open_dims and not hop
    long_chunk = _long_chunk(step, ports, chunks, layout.index("T")) if is_open else None
    chunking = Chunking(
        size,
        hop or size,
        tuple(times),
        batch_dim=layout.index("N") if "N" in layout else None,
        lengths=tuple(index for index, port in enumerate(ports) if port.tells_a_length and not times[index]),
        wait=0 if long_chunk and not has_shape else size,
        long_chunk=long_chunk,
    )
    # An input that is no signal would pass for one if the stream were as long as one of its dimensions.
    taken = {length for chunk, time in zip(chunks, times) if not time for length in chunk.shape}
    length = next(length for length in map(chunking.length, count(3)) if length not in taken)
    shapes = [
        (*chunk.shape[: time.dim], length, *chunk.shape[time.dim + 1 :]) if time else tuple(chunk.shape)
        for chunk, time in zip(chunks, times)
    ]
    notes = ["Of a step graph, only the time axis is followed."] * bool(set(layout) & AXES.keys() - {"T"})
    return Stream(
        Stepwise(step, chunking, {}), shapes, {name: letters for name, letters in of_stream.items() if letters}, notes
    )


def _layout_of(port: Port, chunk: Tensor, main: Tensor, layouts: Mapping[str, str], layout: str) -> str | None:
    """Gives an input's layout in the stream. One that is shaped like the chunk is a signal too. None for any other."""
    has_time = "T" in layout
    is_alike = chunk.dim() == main.dim() and (
        not has_time or chunk.shape[layout.index("T")] == main.shape[layout.index("T")]
    )
    letters = layouts.get(port.name, layout if is_alike else None)
    if letters is None:
        return None
    letters = "".join(letter if letter in "NT" else "C" for letter in letters)
    return letters + "T" * (is_alike and not has_time)


def _long_chunk(step: StepGraph, ports: Sequence[Port], chunks: list[Tensor], time: int) -> int | None:
    """Finds a longer chunk of which the graph makes more outputs."""

    def elements(given: Sequence[Tensor]) -> int:
        results = step(*given, *(state.zeros(_rows(step, given[0])) for state in step.states))
        return sum(result.numel() for result in results[: len(step.outputs)])

    size = chunks[0].shape[time]
    factors = (max(_LONGER[0], -(-_SHORTEST_LONG_CHUNK // size)), *_LONGER)
    tried = (_resized(ports, chunks, time, size * factor) for factor in dict.fromkeys(factors))
    longer = next((longer for longer in tried if _problem(step, longer) is None), None)
    return longer[0].shape[time] if longer and elements(longer) > elements(chunks) else None


def frame_of(chunk: Tensor, layout: str, step: StepGraph) -> int | None:
    """Counts the values of a chunk that is taken for one frame, if they may as well be the samples of a waveform."""
    values = max(chunk.shape, default=1)
    is_one_step = "T" not in layout or chunk.shape[layout.index("T")] == 1
    is_shown = any(state.time_dim is not None for state in step.states) and chunk.dim() > 2 and layout[-1] == "T"
    is_a_vector = chunk.is_floating_point() and values == chunk.numel() // _rows(step, chunk) >= _FEWEST_SAMPLES
    return values if is_one_step and is_a_vector and not is_shown else None

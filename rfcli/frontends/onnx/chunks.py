"""Finds the chunk size of a step graph, and wraps the graph as a model that takes a whole signal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from torch import Tensor

from rfcli.errors import Place, RfcliError
from rfcli.frontends.onnx.model import StepGraph
from rfcli.frontends.onnx.ports import Port, noise_for
from rfcli.frontends.onnx.start_up import settle_lookups
from rfcli.model.inputs import AXES
from rfcli.model.options import TraceOptions
from rfcli.model.stepwise import FEWEST_CALLS, Chunking, StatedOutput, Stepwise, TimeDim
from rfcli.network import ceil_div

_WAVEFORM_CHUNKS, _FRAME_CHUNKS = (512, 1920, 480, 160, 16, 1), (32, 16, 8, 1, 128, 1920)
"""The chunk lengths to try when the time dimension is dynamic."""
_LENGTHENING_FACTORS, _SHORTEST_LONG_CHUNK = (4, 2), 128
"""The factors by which a chunk is lengthened, and the least length to try first. Integers respect every stride."""
_FEWEST_SAMPLES = 16
"""Fewer values per call are taken for features, since no one feeds a dense layer such short pieces of a waveform."""


@dataclass(frozen=True)
class Stream:
    """A step graph wrapped to take a whole signal, with the shapes and layouts of that signal's inputs."""

    model: Stepwise
    shapes: list[tuple[int, ...]]
    layouts: dict[str, str]
    notes: list[str]
    left_out: list[str]


def usual_chunks(step: StepGraph, ports: Sequence[Port], tensors: list[Tensor], chunk: int | None) -> list[Tensor]:
    """Resizes a dynamic time dimension to `chunk`, or else to the first usual length that the graph accepts."""
    dynamic_dims = ports[0].signal_lengths
    if len(dynamic_dims) != 1:
        return tensors
    if chunk:
        return _resized(ports, tensors, dynamic_dims[0], chunk)
    is_waveform = tensors[0].is_floating_point() and tensors[0].numel() <= 2 * tensors[0].shape[dynamic_dims[0]]
    tried = (
        _resized(ports, tensors, dynamic_dims[0], size) for size in (_WAVEFORM_CHUNKS if is_waveform else _FRAME_CHUNKS)
    )
    return next((chunks for chunks in tried if outputs_per_call(step, chunks, 1)), tensors)


def _resized(ports: Sequence[Port], tensors: Sequence[Tensor], time: int, size: int) -> list[Tensor]:
    """Returns new inputs in which each dynamic dimension that is as long as the chunk has the length `size`."""
    length = tensors[0].shape[time]

    def is_time(port: Port, dim: int) -> bool:
        return dim == time if port is ports[0] else dim in (port.open_lengths if time else port.open_dims)

    shapes = (
        [size if is_time(port, dim) and old == length else old for dim, old in enumerate(tensor.shape)]
        for port, tensor in zip(ports, tensors)
    )
    return [noise_for(port, shape, size) for port, shape in zip(ports, shapes)]


def outputs_per_call(step: StepGraph, chunks: Sequence[Tensor], rows: int) -> int:
    """Counts the output elements of one call; 0 if a few consecutive calls raise, or return different shapes."""
    states, shapes = [state.zeros(rows) for state in step.states], set()
    for _ in range(FEWEST_CALLS):
        try:
            results = step(*chunks, *states)
        except Exception:  # onnxruntime's errors share no other base.
            return 0
        shapes.add(tuple(result.shape for result in results[: len(step.outputs)]))
        states = results[len(step.outputs) :]
    return sum(shape.numel() for shape in shapes.pop()) if len(shapes) == 1 else 0


def rows_of(chunk: Tensor, layout: str) -> int:
    """Returns a chunk's batch size; 1 without a batch dimension."""
    return chunk.shape[layout.index("N")] if "N" in layout[: chunk.dim()] else 1


def stream_of(
    step: StepGraph,
    ports: Sequence[Port],
    chunks: list[Tensor],
    layouts: Mapping[str, str],
    options: TraceOptions,
    *,
    has_shape: bool,
    stated: tuple[StatedOutput, ...],
) -> Stream:
    """Builds the model that feeds a whole signal to the step graph. `layouts` describe the inputs of one call."""
    place, main, layout = Place(step.call.runtime().file.name), chunks[0], layouts[ports[0].name]
    if len(layout) != main.dim():
        raise RfcliError(f"--layout {layout} has {len(layout)} letters for a shape of {main.dim()} dimensions")
    size, hop = main.shape[layout.index("T")] if "T" in layout else 1, options.hop
    if hop and hop < size and options.chunk:
        problem = "its chunks overlap, so --chunk cannot say where they end"
        raise RfcliError(f"{problem}. To let its outputs read all of a chunk, give --max-latency {size}", place)
    if hop and hop > size:
        raise RfcliError(
            f"--hop {hop} is more than a chunk, which has {size}. --shape and --layout describe a chunk", place
        )

    stream_layouts = {port.name: _layout_of(port, chunk, main, layouts, layout) for port, chunk in zip(ports, chunks)}
    times = [
        TimeDim(letters.index("T"), len(letters) > chunk.dim()) if letters and "T" in letters else None
        for letters, chunk in zip(stream_layouts.values(), chunks)
    ]
    for port, chunk, time in zip(ports, chunks, times):
        if time and not time.is_added and chunk.shape[time.dim] != size:
            problem = f"{port} has {chunk.shape[time.dim]} steps in a call, and {ports[0]} has {size}"
            raise RfcliError(f"{problem}. rfcli cannot judge signals at different rates", place)
    is_dynamic = "T" in layout and layout.index("T") in ports[0].open_dims and not (hop or options.chunk)
    longer, rows = _longer_chunks(step, ports, chunks, layout) if is_dynamic else None, rows_of(main, layout)
    makes_more = longer and outputs_per_call(step, longer, rows) > outputs_per_call(step, chunks, rows)
    long_chunk = longer[0].shape[layout.index("T")] if longer and makes_more else None
    left_out = ["it takes no longer chunk, though its length is open"] * (is_dynamic and not longer)
    left_out += (
        f"`{port.name}` taken for no signal"
        for port, time in zip(ports, times)
        if stream_layouts[port.name] and not time and port.name not in layouts
    )
    lengths = [] if stated else [index for index, port in enumerate(ports) if port.tells_a_length and not times[index]]
    chunking = Chunking(
        size,
        hop or size,
        tuple(times),
        batch_dim=layout.index("N") if "N" in layout else None,
        lengths=tuple(lengths),
        wait=0 if long_chunk and not has_shape else size,
        long_chunk=long_chunk,
        stated=stated,
        start_up=settle_lookups(step) if len(stated) == len(step.outputs) else 0,
    )
    # An input that is no signal would pass for one if the stream were as long as one of its dimensions.
    other_sizes = {length for chunk, time in zip(chunks, times) if not time for length in chunk.shape}
    length = next(length for length in map(chunking.length, count(chunking.fewest_calls)) if length not in other_sizes)
    shapes = [
        (*chunk.shape[: time.dim], length, *chunk.shape[time.dim + 1 :]) if time else tuple(chunk.shape)
        for chunk, time in zip(chunks, times)
    ]
    notes = ["Of a step graph, only the time axis is followed."] * bool(set(layout) & AXES.keys() - {"T"})
    return Stream(
        Stepwise(step, chunking, {}),
        shapes,
        {name: letters for name, letters in stream_layouts.items() if letters},
        notes,
        left_out,
    )


def _layout_of(port: Port, chunk: Tensor, main: Tensor, layouts: Mapping[str, str], layout: str) -> str | None:
    """Returns an input's layout in the whole stream. An input that is shaped like the chunk is a signal too.

    Returns None for integers and for tensors of fewer than two dimensions, whose role follows from their name and use.
    """
    has_time = "T" in layout
    is_alike = chunk.dim() == main.dim() and (
        not has_time or chunk.shape[layout.index("T")] == main.shape[layout.index("T")]
    )
    letters = layouts.get(port.name, layout if is_alike else None)
    if letters is None and (chunk.dim() < 2 or not chunk.is_floating_point()):
        return None
    is_as_long = has_time and 1 < main.shape[layout.index("T")] in chunk.shape[1:]
    is_a_vector = sum(size > 1 for size in chunk.shape[1:]) < 2
    if letters is None and (is_as_long or not is_a_vector):
        without_time = "N".ljust(chunk.dim(), "C")
        raise RfcliError(
            f"its input {port} may be a signal or not. Give it a layout, as in "
            f"--layout {port.name}={without_time[:-1]}T or --layout {port.name}={without_time}"
        )
    letters = letters or "N".ljust(chunk.dim(), "C")
    letters = "".join(letter if letter in "NT" else "C" for letter in letters)
    return letters + "T" * (is_alike and not has_time)


def _longer_chunks(step: StepGraph, ports: Sequence[Port], chunks: list[Tensor], layout: str) -> list[Tensor] | None:
    """Finds a longer chunk that the graph takes."""
    time = layout.index("T")
    size, rows = chunks[0].shape[time], rows_of(chunks[0], layout)
    factors = (max(_LENGTHENING_FACTORS[0], ceil_div(_SHORTEST_LONG_CHUNK, size)), *_LENGTHENING_FACTORS)
    tried = (_resized(ports, chunks, time, size * factor) for factor in dict.fromkeys(factors))
    return next((longer for longer in tried if outputs_per_call(step, longer, rows)), None)


def frame_of(chunk: Tensor, layout: str, step: StepGraph) -> int | None:
    """Returns the size of a chunk that is assumed to be one frame, but could be a waveform's samples; else None."""
    values = max(chunk.shape, default=1)
    is_one_step = "T" not in layout or chunk.shape[layout.index("T")] == 1
    cache_shows_time = (
        any(state.time_dim is not None for state in step.states) and chunk.dim() > 2 and layout[-1] == "T"
    )
    is_a_vector = chunk.is_floating_point() and values == chunk.numel() // rows_of(chunk, layout) >= _FEWEST_SAMPLES
    return values if is_one_step and is_a_vector and not cache_shows_time else None

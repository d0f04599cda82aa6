"""Finds the time dimension of a step function's output."""

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace.flow.call_tables import differing_dims, grid_of, table_of
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.stateful.one_call import TracedCall
from rfcli.frontends.pytorch.trace.stateful.solver import Reads, Solver
from rfcli.model.stepwise import Chunking, StatedOutput
from rfcli.network import Role


def rows_along(dep_map: DependencyMap, dims: tuple[int, ...], solver: Solver) -> list[Reads]:
    """Returns, for each index along `dims`, the positions of the stream's layers that it reads."""
    grid = grid_of(dep_map.shape, dims)
    joined = dep_map.reduced(set(differing_dims(dep_map)) - set(dims))
    return solver.rows_of(table_of(joined, grid), max(grid, default=1))


def time_dim_of(
    dep_map: DependencyMap, call: TracedCall, solver: Solver, chunking: Chunking, stated: StatedOutput | None
) -> int | None:
    """Returns the output's time dimension; None if a call makes one step.

    The dependencies decide where they can. Otherwise the dimension is guessed from the shape. A stated one is taken,
    unless that would hide a leak along a dimension that holds steps.
    """
    by_dim = {dim: rows_along(dep_map, (dim,), solver) for dim in differing_dims(dep_map)}

    def time_span(dim: int) -> int:
        """Returns the distance between the newest input samples that the indices along `dim` read."""
        newest = [solver.newest(row) for row in by_dim[dim] if row]
        return max(newest, default=0) - min(newest, default=0)

    def has_steps(dim: int) -> bool:
        """Whether `dim` holds time steps, and not delayed channels or a stack of past frames, which differ too."""
        rows = by_dim[dim]
        sources = {key for row in rows for key in row if solver.layers[key[0]].period > 1}
        differ = any(len({row[key] for row in rows if key in row}) > 1 for key in sources)
        if not sources and time_span(dim) >= (len(rows) - 1) * chunking.hop:
            return False
        return call.builder.is_time(dep_map, dim) or (differ and dep_map.varies_along(dim))

    def has_iterations(dim: int) -> bool:
        """Whether `dim` stacks the iterations of a loop over time steps, each of which is a layer of its own."""
        size = dep_map.shape[dim]
        return 0 < time_span(dim) < chunking.hop or (size > 2 and _is_a_rate(size, chunking.hop))

    def reads_ahead(dim: int) -> bool:
        rows = by_dim[dim]
        return any(solver.newest(row) * len(rows) >= (n + 1) * chunking.hop for n, row in enumerate(rows))

    timed = list(filter(has_steps, by_dim))
    if stated:
        if stated.dim not in timed and (hidden := list(filter(reads_ahead, timed))):
            problem = f"its metadata says that time is dimension {stated.dim} of {stated.name!r}"
            shown = f"the graph has steps that read ahead along dimension {hidden[0]}"
            raise RfcliError(f"{call.recording.loaded_model.name}: {problem}, but {shown}. Export it again")
        return stated.dim
    if timed:
        return max(timed, key=time_span)
    if chunking.hop == 1:
        return _upsampled_dim(dep_map, call, chunking)
    return max(filter(has_iterations, by_dim), default=None) or _guessed_dim(dep_map, call, chunking)


def _is_a_rate(size: int, hop: int) -> bool:
    """Whether one of the size and the hop divides the other, as with a whole upsampling or downsampling factor."""
    return size % hop == 0 or hop % size == 0


def _chunks_dim(dep_map: DependencyMap, call: TracedCall, chunking: Chunking) -> int | None:
    """Returns the input chunk's time dimension, if the output has the chunk's rank."""
    time = chunking.inputs[0]
    assert time is not None
    return time.dim if not time.is_added and dep_map.rank == len(call.recording.loaded_model.inputs[0].shape) else None


def _upsampled_dim(dep_map: DependencyMap, call: TracedCall, chunking: Chunking) -> int | None:
    """Returns the dimension in which one input step became several, as in a vocoder, unless it holds dense features."""
    dim = _chunks_dim(dep_map, call, chunking)
    if dim is None or dep_map.shape[dim] == 1:
        return None
    weighted = [operation for operation in call.recording.recorder.operations if operation.macs]
    ends_in_features = bool(weighted) and Role.of(weighted[-1].type) in (Role.DENSE, Role.PRODUCT)
    has_channels = sum(size > 1 for size in dep_map.shape[1:]) > 1
    return dim if has_channels or not ends_in_features else None


def _guessed_dim(dep_map: DependencyMap, call: TracedCall, chunking: Chunking) -> int | None:
    """Guesses the time dimension where every element reads the whole chunk.

    If the elements may be time steps, they read ahead, so that is the safe guess.
    """
    shape, hop, usual = dep_map.shape, chunking.hop, _chunks_dim(dep_map, call, chunking)
    is_mixed = call.builder.made.mixes_time
    if usual is not None and shape[usual] == 1 and not is_mixed:
        return None
    is_convolved = any(layer.has_body for layer in call.builder.pending.layers)
    chunk, batch = call.recording.loaded_model.inputs[0].shape, chunking.batch_dim
    dims = [dim for dim, size in enumerate(shape) if size > 1 and not (dim == batch and size == chunk[dim])]

    def may_have_steps(dim: int) -> bool:
        is_shaped_as_a_signal = len(dims) > 1 or (shape[dim] > 2 and _is_a_rate(shape[dim], hop))
        return shape[dim] == hop or (is_convolved and shape[dim] % hop == 0) or (is_mixed and is_shaped_as_a_signal)

    def likelihood(dim: int) -> tuple[object, ...]:
        return shape[dim] == hop, _is_a_rate(shape[dim], hop), dim == usual, dim

    return max(filter(may_have_steps, dims), key=likelihood, default=None)

"""Holds a step graph's metadata against the graph, and turns it into the timing of the outputs."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from torch import Tensor

from rfcli.errors import Place, listing
from rfcli.frontends.onnx.file import OnnxFile
from rfcli.frontends.onnx.metadata import StreamMetadata, misfit
from rfcli.frontends.onnx.ports import Port
from rfcli.model.stepwise import StatedOutput
from rfcli.units import counted

_MOST_CALLS = 100_000
"""A delay, or an end of the offline result, that takes more calls than this is taken for damage."""


def metadata_of(file: OnnxFile, ports: Sequence[Port]) -> StreamMetadata | None:
    """Reads a file's metadata, if it has any. Raises unless that describes just the graph's inputs and outputs."""
    place = Place(file.name)
    metadata = StreamMetadata.read({entry.key: entry.value for entry in file.model.metadata_props}, place)
    if metadata is None:
        return None
    outputs = [value.name for value in file.model.graph.output]
    _require_same_names("input", [*metadata.layouts, *metadata.states], [port.name for port in ports], place)
    _require_same_names("output", [*metadata.time_dims, *metadata.states.values()], outputs, place)
    for port in (port for port in ports if port.name in metadata.layouts):
        layout = metadata.layouts[port.name]
        if port.dims is None or len(layout) != len(port.dims):
            raise misfit(f"the input {port} cannot have the layout {layout}", place)
        if "T" in layout and port.dims[layout.index("T")] != metadata.hop:
            raise misfit(f"the input {port}, as {layout}, does not take a hop of {metadata.hop}", place)
    return metadata


def _require_same_names(kind: str, stated: Sequence[str], declared: Sequence[str], place: Place) -> None:
    for name in (*stated, *declared):
        if name not in declared:
            raise misfit(f"the graph has no {kind} {name!r}", place)
        if name not in stated:
            raise misfit(f"it leaves out the {kind} {name!r}", place)
        if stated.count(name) > 1:
            raise misfit(f"it gives the {kind} {name!r} two roles", place)


def stated_outputs(
    metadata: StreamMetadata, results: Mapping[str, object], names: Sequence[str], place: Place
) -> tuple[StatedOutput, ...]:
    """Returns the timing of those of the named outputs that the metadata describes. `results` are one call's."""
    return tuple(_stated(metadata, name, results[name], place) for name in names if name in metadata.time_dims)


def _stated(metadata: StreamMetadata, name: str, result: object, place: Place) -> StatedOutput:
    dim, delay, length_fn = metadata.time_dims[name], metadata.delay[name], metadata.lengths[name].length_fn
    if not isinstance(result, Tensor) or dim >= result.dim():
        raise misfit(f"the output {name!r} has no dimension {dim}", place)
    steps = result.shape[dim]
    if steps * length_fn.jump != metadata.hop:
        wanted = Fraction(metadata.hop) / length_fn.jump
        raise misfit(f"the output {name!r} has {counted(steps, 'step')} in a call, and not {wanted}", place)
    output = StatedOutput(name, dim, steps, delay, length_fn)
    # Otherwise an output would be due later than the graph returns it, and that could hide a leak.
    is_due_in_time = length_fn.eaten <= delay * length_fn.jump
    if not (is_due_in_time and output.owed >= 0 and max(delay, output.owed) <= _MOST_CALLS * steps):
        raise misfit(f"the output {name!r} cannot have that length with a delay of {delay}", place)
    return output


def summary_of(metadata: StreamMetadata) -> str:
    """Returns a note with the hop, the delay and the warm-up."""
    delay, warm_up = (listing(map(str, counts.values())) for counts in (metadata.delay, metadata.warm_up))
    undone = " Only the latency counts the delay." * any(metadata.delay.values())
    differs = " During the warm-up, it reads zeros where its offline model reads ahead." * any(
        metadata.warm_up.values()
    )
    return (
        f"Its metadata gives a hop of {metadata.hop}, a delay of {delay} and a warm-up of {warm_up}.{undone}{differs}"
    )

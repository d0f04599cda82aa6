"""A layer list as a spec. The result is read back, and refused unless its analysis is the same."""

from collections.abc import Iterator

from rfcli.analysis import Analysis, analyse
from rfcli.errors import RfcliError
from rfcli.frontends.spec.reading import read_spec
from rfcli.frontends.spec.writing import spec_text
from rfcli.network import INPUT, Layer, total
from rfcli.tools.export.entries import Entry, Unsayable, channels_of, layer_entries, per_axis
from rfcli.units import written_rate


def exported_spec(analysis: Analysis, comment: str) -> str:
    """Writes a spec: with channels, and so with the cost, if it then counts as the model does."""
    network = analysis.network
    try:
        text = _checked(analysis, [comment], with_cost=True)
    except RfcliError:
        text = None
    left_out = "Channels are left out: a spec would not count this model's parameters as the model does."
    return text or _checked(analysis, [comment, left_out][: 1 + bool(network.params)], with_cost=False) or ""


def _checked(analysis: Analysis, comments: list[str], *, with_cost: bool) -> str | None:
    network = analysis.network
    entries = list(_entries(analysis, with_cost))
    first = network.layers[INPUT]
    header: Entry = {"name": network.name, "axes": list(network.axes)}
    header |= {"rate": written_rate(network.rate)} if network.rate else {}
    header["input"] = ({"channels": channels_of(first)} if with_cost else {}) | {"size": per_axis(first.size)}
    text = spec_text(header | {"layers": [entry for _, entry in entries]}, comments)
    try:
        again = read_spec(text.encode(), "spec").network
    except RfcliError as error:
        line = (error.place and error.place.line) or 0
        raise _refusal(entries[line - text.count("\n") - 1][0], error.message) from None
    _require_same_analysis(analysis, analyse(again))
    costs = [(one.params, total(*(layer.macs for layer in one.layers))) for one in (network, again)]
    return text if not with_cost or costs[0] == costs[1] else None


def _require_same_analysis(ours: Analysis, theirs: Analysis) -> None:
    def measures(analysis: Analysis, layer: int) -> object:
        fields = analysis.fields[layer]
        lead = analysis.timing and analysis.timing.lead[layer]
        return lead, [(f.rf, f.jump, f.offset, f.holes, f.reach, f.unbounded if f.clock else None) for f in fields]

    def ends(analysis: Analysis) -> list[str]:
        found = [str((measures(analysis, end.layer), analysis.is_causal(end.layer))) for end in analysis.reported]
        return found[:1] + sorted(found[1:])

    twins = {layer.name: index for index, layer in enumerate(theirs.network.layers)}
    for index in ours.feeding_reported():
        layer = ours.network.layers[index]
        if measures(ours, index) != measures(theirs, twins[layer.name]):
            raise _refusal(layer, "no entry reads just what it does")
    if ends(ours) != ends(theirs):
        raise _refusal(ours.network.layers[ours.network.outputs[0].layer], "a spec would report another layer")


def _refusal(layer: Layer, reason: str) -> RfcliError:
    return RfcliError(f"a spec cannot say {layer.name} ({layer.type}): {reason}", layer.place)


def _entries(analysis: Analysis, with_cost: bool) -> Iterator[tuple[Layer, Entry]]:
    network = analysis.network
    ends = [output.layer for output in network.outputs]
    order = network.feeding(ends)[1:]
    in_head = set(order) - set(analysis.feeding_reported())
    previous = network.layers[INPUT].name
    for index in order:
        layer = network.layers[index]
        try:
            entries = layer_entries(network.layers, layer, network.time_axis, index in in_head, with_cost)
        except Unsayable as problem:
            raise _refusal(layer, str(problem)) from None
        for entry in entries:
            yield layer, {key: value for key, value in entry.items() if (key, value) != ("from", previous)}
            previous = entry["name"]
    # A spec's outputs are the layers that nothing reads, and the last layer is the first of them.
    read = {edge.source for index in order for edge in network.layers[index].edges}
    for end in reversed(dict.fromkeys(ends)):
        layer = network.layers[end]
        if end in read or not order or (end == ends[0] and previous != layer.name):
            previous = f"{layer.name}.output"
            yield layer, {"name": previous, "type": "identity", "from": layer.name}

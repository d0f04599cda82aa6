"""Writes a layer list as a spec. The result is read back, and refused unless its analysis is the same."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from rfcli.analysis import Analysis, analyse
from rfcli.errors import RfcliError
from rfcli.frontends.spec.entries import TYPES, resolve_type
from rfcli.frontends.spec.entries.entry import Weighted
from rfcli.frontends.spec.entries.features import Activation, Linear, Norm
from rfcli.frontends.spec.entries.sequences import Recurrent
from rfcli.frontends.spec.entries.windows import Convolution
from rfcli.frontends.spec.reader import read_spec
from rfcli.frontends.spec.writer import spec_text
from rfcli.network import INPUT, SAME, Global, Layer, Reach, Resample, Role, Scan, Step, Transposed, Window, total
from rfcli.units import written_rate

Entry = dict[str, Any]
_PER_POSITION = (Activation, Linear)


def exported_spec(analysis: Analysis, comment: str) -> str:
    """Writes a spec. It states channels only if its parameters and multiply-adds then equal the model's."""
    network = analysis.network
    try:
        text = _checked(analysis, [comment], with_cost=True)
    except RfcliError:
        text = None
    left_out = "Channels are left out: a spec would not count this model's parameters as the model does."
    return text or _checked(analysis, [comment, left_out][: 1 + bool(network.params)], with_cost=False) or ""


def _checked(analysis: Analysis, comments: list[str], *, with_cost: bool) -> str | None:
    """Writes the spec and reads it back. Raises if its analysis differs; returns None if only its cost does."""
    network = analysis.network
    entries = list(_entries(analysis, with_cost))
    first = network.layers[INPUT]
    header: Entry = {"name": network.name, "axes": list(network.axes)}
    header |= {"rate": written_rate(network.rate)} if network.rate else {}
    described = {"channels": channels_of(first) if with_cost else None, "size": per_axis(first.size)}
    if stated := {key: value for key, value in described.items() if value is not None}:
        header["input"] = stated
    text = spec_text(header | {"layers": [entry for _, entry in entries]}, comments)
    try:
        read_back = read_spec(text.encode(), "spec").network
    except RfcliError as error:
        line = (error.place and error.place.line) or 0
        raise _refusal(entries[line - text.count("\n") - 1][0], error.message) from None
    _require_same_analysis(analysis, analyse(read_back))
    costs = [(version.params, total(*(layer.macs for layer in version.layers))) for version in (network, read_back)]
    return text if not with_cost or costs[0] == costs[1] else None


def _require_same_analysis(ours: Analysis, theirs: Analysis) -> None:
    def measures(analysis: Analysis, layer: int) -> object:
        fields = analysis.fields[layer]
        lead = analysis.timing and analysis.timing.lead[layer]
        return lead, [(f.rf, f.jump, f.offset, f.holes, f.reach, f.unbounded if f.length_fn else None) for f in fields]

    def ends(analysis: Analysis) -> list[str]:
        summaries = [str((measures(analysis, end.layer), analysis.is_causal(end.layer))) for end in analysis.reported]
        return summaries[:1] + sorted(summaries[1:])

    index_by_name = {layer.name: index for index, layer in enumerate(theirs.network.layers)}
    for index in ours.feeding_reported():
        layer = ours.network.layers[index]
        if measures(ours, index) != measures(theirs, index_by_name[layer.name]):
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
        except Inexpressible as problem:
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


class Inexpressible(Exception):
    """Raised for a layer that the spec format cannot express."""


def layer_entries(
    layers: Sequence[Layer], layer: Layer, time: int | None, in_head: bool, with_cost: bool
) -> list[Entry]:
    """Returns the spec entries that together express one layer."""
    entries: list[Entry] = []
    ends = []
    for edge in layer.edges:
        source, steps = layers[edge.source], edge.steps
        if in_head and any(source.size):
            parts: list[Entry] = [{"type": "global_pool" if _pools_the_axes_away(layer, steps) else "flatten"}]
            parts += _pointwise(layer) if layer.macs and len(layer.edges) == 1 else []
        else:
            parts = _step_entries(layer, steps, time, alone=len(layer.edges) == 1)
        if with_cost and parts and len(layer.edges) == 1:
            parts[-1] |= _cost(parts[-1]["type"], source, layer, steps)
        name = source.name
        for part in parts:
            entries.append({"name": f"{layer.name}.part{len(entries) + 1}", **part, "from": name})
            name = entries[-1]["name"]
        ends.append(name)
    if len(ends) > 1:
        entries.append({"name": "", "type": layer.type if layer.type in ("concat", "mul") else "add", "from": ends})
    entries[-1]["name"] = layer.name
    return [{key: value for key, value in entry.items() if (key, value) != ("type", "conv")} for entry in entries]


def _pools_the_axes_away(layer: Layer, steps: Sequence[Step]) -> bool:
    """Whether a head starts with a global pool. Any other head passes all its positions to a dense layer."""
    if layer.role == Role.POOL:
        return not any(layer.size)
    return any(step.reach == Reach.GLOBAL and not step.is_learned for step in steps)


def _step_entries(layer: Layer, steps: Sequence[Step], time: int | None, *, alone: bool) -> list[Entry]:
    if reason := next(filter(None, (step.unknown_because for step in steps)), None):
        raise Inexpressible(reason)
    if any(step.reach for step in steps):
        rest = [step.local or SAME for step in steps]
        return [_spanning(layer, steps, time), *_step_entries(replace(layer, type="pool"), rest, time, alone=False)]
    moving = [step for step in steps if step != SAME]
    if not moving and layer.role != Role.CONVOLUTION:
        return _pointwise(layer) if alone else []
    if len(windows := [step for step in steps if isinstance(step, Window)]) == len(steps):
        return _windows(windows, layer.role == Role.CONVOLUTION)
    if all(isinstance(step, Transposed) for step in moving):
        spread = [step if isinstance(step, Transposed) else Transposed(1) for step in steps]
        extra = _non_default(0, output_padding=[step.extra for step in spread])
        return [{"type": "conv_transpose", **_geometry(spread), **extra}]
    resizes = [step for step in moving if isinstance(step, Resample)]
    if len(resizes) == len(moving) and len({step.mode for step in resizes}) == 1:
        if resizes[0].mode == "area" or any(step.corner_pitch for step in resizes):
            raise Inexpressible("where its taps lie depends on the input's size")
        scales = [step.rate if isinstance(step, Resample) else SAME.rate for step in steps]
        scale = per_axis([int(scale) if scale.denominator == 1 else str(scale) for scale in scales])
        return [{"type": "upsample", "scale": scale, **_non_default("nearest", mode=[resizes[0].mode])}]
    raise Inexpressible("the positions that it reads are no window and no upsampling")


def _pointwise(layer: Layer) -> list[Entry]:
    kind, _ = resolve_type(layer.type) or ("activation", None)
    plain = TYPES[kind] in _PER_POSITION or kind in ("batchnorm", "layernorm")
    return [{"type": kind if plain else "linear" if layer.macs else "activation"}]


def _spanning(layer: Layer, steps: Sequence[Step], time: int | None) -> Entry:
    wide = {axis: step for axis, step in enumerate(steps) if isinstance(step, Scan | Global)}
    step, everywhere = next(iter(wide.values())), len(wide) == len(steps)
    recurrent = layer.type if layer.role == Role.RECURRENCE else None
    if set(wide) == {time} and isinstance(step, Scan):
        if not step.learned:
            return {"type": "cumsum"}
        return {"type": "attention", "causal": True} if everywhere and not recurrent else {"type": recurrent or "rnn"}
    if set(wide) == {time} and recurrent:
        return {"type": recurrent, "bidirectional": True}
    if not everywhere or len(set(wide.values())) > 1 or isinstance(step, Scan):
        raise Inexpressible("it spans only some of the axes")
    if step.keeps_positions:
        return {"type": "attention" if step.learned else "groupnorm" if layer.type == "groupnorm" else "instancenorm"}
    return {"type": "flatten" if step.learned else "global_pool"}


def _windows(windows: list[Window], convolves: bool) -> list[Entry]:
    modes = {window.mode for window in windows if window.before or window.after}
    if len(modes) > 1:
        raise Inexpressible("its axes are padded in different modes")
    mode, sides = next(iter(modes), "zeros"), [[window.before, window.after] for window in windows]
    slides = convolves or any(window.kernel > 1 or window.stride > 1 for window in windows)
    crops = any(side < 0 for pair in sides for side in pair)
    if not slides and all(side <= 0 for pair in sides for side in pair):
        return [{"type": "crop", "amount": _sides([[-before, -after] for before, after in sides])}]
    if not slides or crops or mode != "zeros":
        unpadded = [replace(window, before=0, after=0, mode="zeros") for window in windows]
        pad = {"type": "pad", "amount": _sides(sides), **_non_default("zeros", mode=[mode])}
        return [pad, *(_windows(unpadded, convolves) if slides else ())]
    if convolves:
        return [{"type": "conv", **_geometry(windows)}]
    entry = {"type": "pool", "kernel": 1, "stride": 1} | _geometry(windows)
    return [entry | ({"ceil_mode": True} if any(window.ceil_mode for window in windows) else {})]


def _geometry(steps: Sequence[Window | Transposed]) -> Entry:
    sides = _sides([[step.before, step.after] for step in steps])
    return {
        "kernel": per_axis([step.kernel for step in steps]),
        **_non_default(1, stride=[step.stride for step in steps], dilation=[step.dilation for step in steps]),
        **({"padding": sides} if sides else {}),
    }


def _cost(kind: str, source: Layer, layer: Layer, steps: Sequence[Step]) -> Entry:
    """Infers keys such as `channels` and `groups` from a layer's counts. Comparing totals catches a wrong guess."""
    channels, model = channels_of(layer), TYPES[kind]
    if issubclass(model, Norm):
        return {} if bool(layer.params) == (kind != "instancenorm") else {"affine": bool(layer.params)}
    if not issubclass(model, Weighted) or model is Recurrent:
        return {"channels": channels} if model is Recurrent else {}
    positions = prod(length or 1 for length in (source if kind == "conv_transpose" else layer).size)
    weights = (layer.macs or 0) // positions
    keys: Entry = {"channels": channels} | ({"bias": False} if layer.params == weights else {})
    if weights and issubclass(model, Convolution):
        kernel = prod(step.kernel_size for step in steps)
        keys |= _non_default(1, groups=[max(1, channels_of(source) * channels * kernel // weights)])
    return keys


def channels_of(layer: Layer) -> int:
    return max(1, prod(length or 1 for length in layer.shape or ()) // prod(length or 1 for length in layer.size))


def per_axis(values: Sequence[Any]) -> Any:
    """Returns one value if all axes have the same, and otherwise the list."""
    return values[0] if all(value == values[0] for value in values) else list(values)


def _non_default(default: object, **keys: Sequence[object]) -> Entry:
    return {key: per_axis(values) for key, values in keys.items() if per_axis(values) != default}


def _sides(pairs: list[list[int]]) -> Any:
    each = [before if before == after else [before, after] for before, after in pairs]
    return each[0] if len(each) == 1 or (isinstance(each[0], int) and per_axis(each) == each[0]) else each

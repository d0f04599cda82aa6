"""`rfcli stream`: the plan for streaming a network, with its memory and its work, as JSON and as text."""

from collections.abc import Callable, Iterator
from fractions import Fraction

from rfcli.analysis import Analysis
from rfcli.errors import listing
from rfcli.network import INPUT, Transposed, ceil_div, total
from rfcli.report.data import latency_record
from rfcli.report.json_form import SCHEMA, Json
from rfcli.report.prose import latency_text
from rfcli.report.screen import Column, Screen
from rfcli.report.terminal import print_heading
from rfcli.rules import Verdict
from rfcli.rules.phrases import Line, abbreviated, length_on
from rfcli.stream.plan import Cache, Obstacle, StreamPlan, plan_of
from rfcli.tools.tile import Tiling, tiling
from rfcli.units import counted, decimal, milliseconds

_KEYS = ("hop", "latency", "latency_shares", "delay", "warm_up", "ms", "layers", "bytes", "growth", "work", "obstacle")
_FILLS = {"replicate": "copies of the first step", "reflect": "a mirror of the first steps"}


def plan_record(verdict: Verdict, hop: int | None) -> Json:
    analysis, network = verdict.analysis, verdict.network
    ends = [end.layer for end in analysis.reported]
    record: Json = {"schema": SCHEMA, "name": network.name, "outputs": [network.layers[end].name for end in ends]}
    record |= dict.fromkeys(_KEYS) | {"head": [network.layers[index].name for index in analysis.heads]}
    plan, latency = plan_of(analysis, hop), analysis.worst_latency
    if isinstance(plan, Obstacle):
        name = network.layers[plan.layer].name
        return record | {"obstacle": {"layer": name, "reason": f"{name} {plan.reason}"}}
    if latency is None:  # Another trace or the cross-check found a leak that the layer list lacks.
        leak = next((finding for finding in verdict.findings if finding.severity != "note"), None)
        reason = leak.message if leak else "its first outputs may read the end of the input"
        return record | {"obstacle": {"layer": leak and leak.layer, "reason": reason}}
    warm_up = max(ceil_div(plan.warm_up[end] * plan.hop, plan.per_hop[end]) for end in ends)
    lengths = {"hop": plan.hop, "latency": latency.samples, "warm_up": warm_up}
    fixed, growing = ([cache for cache in plan.caches if (cache.kind == "growing") == grows] for grows in (False, True))
    return (
        record
        | lengths
        | latency_record(latency)
        | {
            "delay": [plan.delay[end] for end in ends],
            "ms": network.rate and {key: milliseconds(value, network.rate) for key, value in lengths.items()},
            "layers": [_layer(analysis, plan, index) for index in plan.per_hop],
            "bytes": total(*(_bytes(analysis, cache) for cache in fixed)),
            "growth": total(*(_bytes(analysis, cache) for cache in growing)),
            "work": _work(analysis, plan),
        }
    )


def _layer(analysis: Analysis, plan: StreamPlan, index: int) -> Json:
    layers = analysis.network.layers
    keeps = [
        {"of": layers[cache.source].name, "kind": cache.kind, "steps": cache.steps, "bytes": _bytes(analysis, cache)}
        for cache in plan.caches
        if cache.layer == index
    ]
    steps = filter(None, (step.local for step in layers[index].along(analysis.network.time_axis or 0)))
    padding = next(
        (step.padding_mode for step in steps if step.padding_mode != "zeros" and min(step.sources(0)) < 0), "zeros"
    )
    schedule = {"per_hop": plan.per_hop[index], "delay": plan.delay[index]}
    return {"name": layers[index].name, "type": layers[index].type, **schedule, "padding": padding, "keeps": keeps}


def _bytes(analysis: Analysis, cache: Cache) -> int | None:
    return cache.numbers and cache.numbers * analysis.network.element_bytes


def _work(analysis: Analysis, plan: StreamPlan) -> Json:
    """Counts the multiply-adds of one hop: with caches, and when rerunning a buffer of all that the hop reads."""
    assert analysis.timing is not None
    time, fields = analysis.timing.axis, analysis.timing.fields
    tilings = [tiling(analysis, end.layer, time) for end in analysis.reported]
    context = [
        (tiling.before, tiling.history - tiling.before + tiling.ahead)
        for tiling in tilings
        if isinstance(tiling, Tiling)
    ]
    buffer = plan.hop + sum(map(max, zip(*context))) if len(context) == len(tilings) else None
    length_fns = {index: length_fn for index in plan.per_hop if (length_fn := fields[index].length_fn)}
    recomputed = buffer and _macs(analysis, plan, lambda index: length_fns[index].length(buffer))
    return {"cached": _macs(analysis, plan, plan.per_hop.__getitem__), "recomputed": recomputed, "buffer": buffer}


def _macs(analysis: Analysis, plan: StreamPlan, steps: Callable[[int], int]) -> int | None:
    """Sums the layers' multiply-adds, each scaled from its traced length to `steps(index)` steps."""
    layers, time, macs = analysis.network.layers, analysis.network.time_axis or 0, Fraction(0)
    for index in (index for index in plan.per_hop if layers[index].macs != 0):
        cost, edges = layers[index].macs, layers[index].edges
        per_input = index != INPUT and isinstance(edges[0].steps[time], Transposed)
        counted_at = edges[0].source if per_input else index
        if cost is None or not (size := layers[counted_at].size[time]):
            return None
        macs += Fraction(cost * steps(counted_at), size)
    return round(macs)


def print_plan(analysis: Analysis, screen: Screen, record: Json) -> None:
    print_heading(screen, analysis.network)
    if obstacle := record["obstacle"]:
        screen.paragraph([("Cannot stream", f"{obstacle['reason']}. `rfcli check` says what to change")])
        return
    rows = [(layer, cache) for layer in record["layers"] for cache in layer["keeps"]]
    inputs = {layer.name: len({edge.source for edge in layer.edges}) for layer in analysis.network.layers}
    if rows:
        screen.line()
        columns = [
            Column("layer", [layer["name"] for layer, _ in rows], numeric=False, foldable=True),
            Column("per hop", [str(layer["per_hop"]) for layer, _ in rows]),
            Column("delay", [str(max(0, layer["delay"])) for layer, _ in rows]),
            Column(
                "keeps",
                [_cache_text(cache, inputs[layer["name"]] > 1) for layer, cache in rows],
                numeric=False,
                foldable=True,
            ),
        ]
        sizes = [_size(cache) for _, cache in rows]
        screen.table([*columns, *[Column("bytes", sizes)] * (set(sizes) != {"?"})])
    screen.paragraph(_summary(analysis, record))


def _cache_text(cache: Json, has_several_inputs: bool) -> str:
    if cache["steps"] is None:
        return "its state" if cache["kind"] == "state" else "all the past: growing"
    steps = counted(cache["steps"], "step") + f" of {cache['of']}" * has_several_inputs
    return f"a delay of {steps}" if cache["kind"] == "delay" else steps


def _size(cache: Json) -> str:
    if cache["bytes"] is None:
        return "?"
    return f"+{cache['bytes']:,} a hop" if cache["kind"] == "growing" else f"{cache['bytes']:,}"


def _summary(analysis: Analysis, record: Json) -> Iterator[Line]:
    network, time, latency = analysis.network, analysis.network.time_axis or 0, analysis.worst_latency
    assert latency is not None
    per_hop = {layer["name"]: layer["per_hop"] for layer in record["layers"]}
    made = listing(f"{counted(per_hop[name], 'output')} of {name}" for name in record["outputs"])
    yield "Hop", f"{length_on(network, time, record['hop'])}, or any multiple. Each gives {made}"
    yield "Latency", latency_text(network, latency)
    if any(delay > 0 for delay in record["delay"]):
        late = listing(
            f"{counted(n, 'output')} of {name}" for name, n in zip(record["outputs"], record["delay"]) if n > 0
        )
        yield "Delay", f"drop {late} at the start. In each layer, set as many to zero as its delay says"
    yield "Warm-up", _warm_up(analysis, record)
    yield "Memory", _memory(analysis, record)
    yield "Work per hop", _work_text(analysis, record)
    if record["head"]:
        yield "Left out", f"the head {listing(record['head'])}, which reads the whole input"


def _warm_up(analysis: Analysis, record: Json) -> str:
    if not record["warm_up"]:
        return "none"
    length = length_on(analysis.network, analysis.network.time_axis or 0, record["warm_up"])
    others = {
        fill: [layer["name"] for layer in record["layers"] if layer["padding"] == mode] for mode, fill in _FILLS.items()
    }
    fills = "".join(
        f"; for {listing(names[:3] + ['others'] * bool(names[3:]))}, {fill}" for fill, names in others.items() if names
    )
    return f"{length}. Until then, outputs read what the caches start with: zeros{fills}"


def _memory(analysis: Analysis, record: Json) -> str:
    caches = [cache for layer in record["layers"] for cache in layer["keeps"]]
    if analysis.network.layers[INPUT].elements is None and None in (record["bytes"], record["growth"]):
        return "not counted; give the spec an `input` with its channels"
    counted_bytes = sum(cache["bytes"] or 0 for cache in caches if cache["kind"] != "growing")
    words = f"{counted_bytes:,} bytes for each stream, at {analysis.network.element_bytes} to a number"
    words += ", and the states marked ?" * (record["bytes"] is None)
    if record["growth"] != 0:
        words += (
            f". It grows with each hop, by {record['growth']:,} bytes"
            if record["growth"]
            else ". It grows with each hop"
        )
    return words


def _work_text(analysis: Analysis, record: Json) -> str:
    network, time, work = analysis.network, analysis.network.time_axis or 0, record["work"]
    if work["cached"] is None:
        return "not counted" + "; give the spec an `input` with channels and a size" * (network.syntax == "yaml")
    words = f"{abbreviated(work['cached'])} multiply-adds with caches"
    if record["growth"] != 0:
        words += f", when the past is {length_on(network, time, network.layers[INPUT].size[time] or 0)} long"
    if work["recomputed"] is None:
        return f"{words}. Without them, each hop would run all the past again"
    times = f", or {decimal(work['recomputed'] / work['cached'])} times as many," if work["cached"] else ""
    again = f"to run the last {length_on(network, time, work['buffer'])} again"
    return f"{words}; {abbreviated(work['recomputed'])}{times} {again}"

"""A plan with its bytes and its work, as JSON."""

from collections.abc import Callable
from fractions import Fraction

from rfcli.analysis import Analysis
from rfcli.analysis.streaming import Cache, Obstacle, Plan, plan_of
from rfcli.network import INPUT, Transposed, ceil_div, total
from rfcli.report.data import latency_record
from rfcli.report.json_form import SCHEMA, Json
from rfcli.rules import Verdict
from rfcli.tools.tile.context import Tiling, tiling
from rfcli.units import milliseconds

_KEYS = ("hop", "latency", "latency_shares", "delay", "warm_up", "ms", "layers", "bytes", "growth", "work", "obstacle")


def plan_record(verdict: Verdict, hop: int | None) -> Json:
    analysis, network = verdict.analysis, verdict.network
    ends = [end.layer for end in analysis.reported]
    record: Json = {"schema": SCHEMA, "name": network.name, "outputs": [network.layers[end].name for end in ends]}
    record |= dict.fromkeys(_KEYS) | {"head": [network.layers[index].name for index in analysis.heads]}
    plan, latency = plan_of(analysis, hop), analysis.worst_latency
    if isinstance(plan, Obstacle):
        name = network.layers[plan.layer].name
        return record | {"obstacle": {"layer": name, "reason": f"{name} {plan.reason}"}}
    if latency is None:  # Another trace, or the running model, has shown more than the layer list.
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


def _layer(analysis: Analysis, plan: Plan, index: int) -> Json:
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


def _work(analysis: Analysis, plan: Plan) -> Json:
    """Counts the multiply-adds of one hop: with caches, and if a buffer with all that the hop reads is run again."""
    assert analysis.timing is not None
    time, fields = analysis.timing.axis, analysis.timing.fields
    tilings = [tiling(analysis, end.layer, time) for end in analysis.reported]
    context = [
        (tiling.before, tiling.history - tiling.before + tiling.ahead)
        for tiling in tilings
        if isinstance(tiling, Tiling)
    ]
    buffer = plan.hop + sum(map(max, zip(*context))) if len(context) == len(tilings) else None
    clocks = {index: clock for index in plan.per_hop if (clock := fields[index].clock)}
    again = buffer and _macs(analysis, plan, lambda index: clocks[index].length(buffer))
    return {"cached": _macs(analysis, plan, plan.per_hop.__getitem__), "recomputed": again, "buffer": buffer}


def _macs(analysis: Analysis, plan: Plan, steps: Callable[[int], int]) -> int | None:
    """Scales each layer's cost from the size that it was counted at to so many steps."""
    layers, time, macs = analysis.network.layers, analysis.network.time_axis or 0, Fraction(0)
    for index in (index for index in plan.per_hop if layers[index].macs != 0):
        cost, edges = layers[index].macs, layers[index].edges
        per_input = index != INPUT and isinstance(edges[0].steps[time], Transposed)
        counted = edges[0].source if per_input else index
        if cost is None or not (size := layers[counted].size[time]):
            return None
        macs += Fraction(cost * steps(counted), size)
    return round(macs)

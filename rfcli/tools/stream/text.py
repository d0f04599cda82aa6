"""A plan for running live, in words."""

from collections.abc import Iterator

from rfcli.analysis import Analysis
from rfcli.errors import listing
from rfcli.network import INPUT
from rfcli.report.json_form import Json
from rfcli.report.prose import latency_text
from rfcli.report.screen import Column, Screen
from rfcli.report.terminal import print_heading
from rfcli.rules.wording import Line, abbreviated, length_on
from rfcli.units import counted, decimal

_FILLS = {"replicate": "copies of the first step", "reflect": "a mirror of the first steps"}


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
                [_kept(cache, inputs[layer["name"]] > 1) for layer, cache in rows],
                numeric=False,
                foldable=True,
            ),
        ]
        sizes = [_size(cache) for _, cache in rows]
        screen.table([*columns, *[Column("bytes", sizes)] * (set(sizes) != {"?"})])
    screen.paragraph(_summary(analysis, record))


def _kept(cache: Json, has_several_inputs: bool) -> str:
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
    yield "Work per hop", _work(analysis, record)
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


def _work(analysis: Analysis, record: Json) -> str:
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

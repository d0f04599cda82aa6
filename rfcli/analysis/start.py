"""What a layer list says of the layer that --from names: its jump, what it feeds, and what bypasses it."""

from dataclasses import replace

from rfcli.analysis.run import Analysis
from rfcli.errors import RfcliError, listing
from rfcli.network import Network, Reach, Start
from rfcli.network.cuts import bypasses, cut, descendants


def start_layer(network: Network, name: str) -> int:
    """Returns the one layer that the name stands for."""
    (first, _), *others = calls = network.find_each(name).items() or [(network.find(name), name)]
    if others:
        raise several_calls(network.name, name, [title for _, title in calls])
    return first


def several_calls(model: str, name: str, calls: list[str]) -> RfcliError:
    named = calls if len(calls) <= 2 else [calls[0], calls[-1]]
    problem = f"{name} gives {len(calls)} results, and --from takes one"
    return RfcliError(f"{model}: {problem}. Name its call, as in {listing(named, 'or')}")


def feeds_nothing(model: str, name: str, layer: str | None) -> RfcliError:
    problem = f"--layer {layer} does not come after --from {name}" if layer else f"no output comes after --from {name}"
    return RfcliError(f"{model}: {problem}, so there is nothing to measure. Name an earlier layer that feeds it")


def start_at(whole: Analysis, index: int, name: str, layer: str | None) -> Start:
    """Describes the layer with this index. `layer` is the one to report in place of the outputs."""
    network = whole.network
    after = set(descendants(network, index)) - {index}
    named = network.find_each(layer) if layer else {output.layer: output.name for output in network.outputs}
    if not (ends := after & named.keys()):
        raise feeds_nothing(network.name, name, layer)
    return Start(
        name,
        network.axes,
        tuple(field.jump for field in whole.fields[index]),
        bypasses(network, index, ends),
        tuple(f"`{title}` does not come after it" for end, title in named.items() if end not in ends),
    )


def network_after(whole: Analysis, index: int, start: Start) -> Network:
    """Cuts the layer list at the start, and keeps the axes on which that layer has positions."""
    network, fields = whole.network, whole.fields[index]
    sizes = network.layers[index].size
    axes = [
        axis for axis, field in enumerate(fields) if field.length_fn or (field.reach == Reach.UNKNOWN and sizes[axis])
    ]
    if not axes:
        raise has_no_positions(network, start.name)
    return replace(cut(network, index, axes), start=start)


def has_no_positions(network: Network, name: str) -> RfcliError:
    problem = f"the result of {name} has no positions along {listing(network.axes, 'or')} to measure in"
    return RfcliError(f"{network.name}: {problem}. Give --from a layer that still has them")

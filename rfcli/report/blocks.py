"""The ways to roll a network's layers up into fewer rows."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from rfcli.network import Layer, ceil_div

Blocks = list[str | None]
"""For each layer, the name of the row that it is rolled up into; None if it has a row of its own."""


def by_depth(layers: Sequence[Layer], depth: int | None) -> Blocks:
    """Rolls the layers up into their modules at this depth.

    Modules that take turns, such as a list of convolutions and a list of norms, go by the names of their parts.
    """
    blocks = [layer.groups[depth - 1] if depth and len(layer.groups) >= depth else None for layer in layers]
    runs = _runs(_without_gaps(blocks, layers))
    counts = Counter(name for name, _ in runs)
    blocks, turns = [], Counter[str]()
    for name, members in runs:
        if name and counts[name] > 1:
            name = _innermost_group([layers[index] for index in members], name)
            turns[name] += 1
            name += f".call_{turns[name]}" * (turns[name] > 1)
        blocks += [name] * len(members)
    return blocks


def _runs(blocks: Blocks) -> list[tuple[str | None, list[int]]]:
    return [(name, list(members)) for name, members in groupby(range(len(blocks)), blocks.__getitem__)]


def _without_gaps(blocks: Blocks, layers: Sequence[Layer]) -> Blocks:
    """Gives a module the layers without weights that run between its parts, such as the sums in a loop over them."""
    runs, filled = _runs(blocks), list(blocks)
    for (before, _), (name, members), (after, _) in zip(runs, runs[1:], runs[2:]):
        if name is None and before == after and not any(layers[index].params for index in members):
            filled[members[0] : members[-1] + 1] = [before] * len(members)
    return filled


def _innermost_group(layers: Sequence[Layer], outer: str) -> str:
    """Returns the innermost module within `outer` that holds all those of the layers that are in `outer`."""
    inside = (layer.groups for layer in layers if outer in layer.groups)
    shared: list[str] = [names[0] for names in zip(*inside) if len(set(names)) == 1]
    return shared[-1]


def by_repeats(layers: Sequence[Layer], level: int) -> Blocks:
    """Collapses all but the first of the blocks whose names differ only in a number.

    `level` selects which of a layer's numbered names is compared, from the outermost.
    """

    def block(layer: Layer) -> str:
        numbered = [name for name in (*layer.groups, layer.name) if re.search(r"\d$", name)]
        return next(iter(numbered[level:]), "")

    blocks: Blocks = []
    for stem, run in groupby(map(block, layers), lambda name: name.rstrip("0123456789")):
        names = list(run)
        _, *later = dict.fromkeys(names)
        title = f"{later[0]} to {later[-1].removeprefix(stem)}" if len(later) > 1 else None
        blocks += [None if name == names[0] else title for name in names]
    return blocks


def in_equal_runs(layers: Sequence[Layer], count: int) -> Blocks:
    size = ceil_div(len(layers) - 1, count)
    return [
        None,
        *(f"up to {layers[min(n // size * size + size, len(layers) - 1)].name}" for n in range(len(layers) - 1)),
    ]

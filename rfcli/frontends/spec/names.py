"""Assigns each layer of a spec a unique name, and resolves the names in `from`."""

from collections import Counter
from dataclasses import dataclass

from rfcli.errors import suggest
from rfcli.frontends.spec.items import Item, Spec
from rfcli.network import INPUT


@dataclass(frozen=True)
class Scope:
    """The blocks around an entry, which determine its layer's full name."""

    prefix: str = ""
    """The prefix of generated names, taken from the nearest named block."""
    turns: str = ""
    """The suffix of names that the user gave: the iteration numbers of the enclosing repeats."""
    groups: tuple[str, ...] = ()

    def inside(self, block: str, named: bool) -> "Scope":
        return Scope(f"{block}." if named else self.prefix, self.turns, (*self.groups, block))

    def in_iteration(self, turn: int, named: bool) -> "Scope":
        """Returns the scope of one iteration of a repeat."""
        inner = self.inside(f"{self.groups[-1]}.{turn}", named)
        return Scope(inner.prefix, f"{self.turns}.{turn}", inner.groups)


class Names:
    def __init__(self, spec: Spec) -> None:
        self.written = {item.keys.name for item in spec.distinct_items() if item.keys.name}
        self.taken: dict[str, Item | None] = {} if "input" in self.written else {"input": None}
        self.counts: Counter[str] = Counter()
        self.latest = {"input": INPUT}

    def claim(self, item: Item, scope: Scope) -> str:
        """Reserves and returns the full name of an entry's layer, or generates one if the entry has no name."""
        if item.keys.name is None:
            return self.make_up(item.type, scope)
        name = item.keys.name + scope.turns
        if first := self.taken.get(name):
            raise item.error(f"the name {name!r} is already taken on line {first.place.line}", "name")
        self.taken[name] = item
        return name

    def make_up(self, kind: str, scope: Scope) -> str:
        """Generates an unused name, such as conv3."""
        stem = scope.prefix + kind + "_" * kind[-1].isdigit()
        while True:
            self.counts[stem] += 1
            name = f"{stem}{self.counts[stem]}"
            if name not in self.written and name not in self.taken:
                return name

    def record(self, item: Item, name: str, layer: int) -> None:
        self.latest[name] = self.latest[item.keys.name or name] = layer

    def find(self, item: Item, name: str) -> int:
        if name in self.latest:
            return self.latest[name]
        if name in self.written:
            raise item.error(f"`from` names {name!r}, which does not come before this layer", "from")
        raise item.error(f"`from` names no layer: {name!r}.{suggest(name, self.latest)}", "from")

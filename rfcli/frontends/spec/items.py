"""A validated spec: its header, and an item for each entry."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rfcli.errors import Place, RfcliError
from rfcli.expectations import Expectations
from rfcli.frontends.spec.document import YamlNode
from rfcli.frontends.spec.schema import Header

if TYPE_CHECKING:
    from rfcli.frontends.spec.entries import Entry


@dataclass(frozen=True)
class Item:
    """A validated entry of a spec."""

    type: str
    keys: "Entry"
    place: Place
    given: dict[str, YamlNode]
    """The YAML nodes as typed, by each key's canonical name."""
    spelling: str
    """The type as typed, in lower case. It may say more than `type`, as with MaxPool1d and AvgPool1d."""
    axes_implied: int | None = None
    bodies: tuple[tuple["Item", ...], ...] = ()
    """For a block, the lists of entries inside it."""
    expanded: int = 1
    """The number of entries that this one expands to, with repeats and aliases written out."""
    depth: int = 1

    def error(self, message: str, key: str = "") -> RfcliError:
        """Returns an error at the line of `key`, or at the entry's line if that key was not given."""
        return RfcliError(message, Place(self.place.file, self.given[key].line) if key in self.given else self.place)


@dataclass(frozen=True)
class Spec:
    header: Header
    places: dict[str, Place]
    """The source location of each of the header's keys."""
    items: tuple[Item, ...]
    expected: Expectations
    notes: tuple[str, ...] = ()
    """What was assumed about the input, for the user to read."""

    def distinct_items(self) -> Iterator[Item]:
        """Yields every entry at any depth, in order. An entry that aliases refer to is yielded once."""
        seen, pending = set(), list(reversed(self.items))
        while pending:
            item = pending.pop()
            if id(item) not in seen:
                seen.add(id(item))
                yield item
                pending.extend(child for body in reversed(item.bodies) for child in reversed(body))


@dataclass(frozen=True)
class LayerOrigin:
    """The entry that produced a layer, the layer's output channels, and whether its output is flattened."""

    item: Item
    channels: int | None
    flat: bool

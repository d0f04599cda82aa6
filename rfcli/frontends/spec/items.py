"""A spec once it is checked: its header, and an item for each entry."""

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
    """A checked entry."""

    type: str
    keys: "Entry"
    place: Place
    given: dict[str, YamlNode]
    """As typed, by each key's proper name."""
    spelling: str
    """Its type as typed, which may say more than `type`: MaxPool1d, AvgPool1d."""
    axes_implied: int | None = None
    bodies: tuple[tuple["Item", ...], ...] = ()
    """A block's lists of layers."""
    expanded: int = 1
    """The entries that it comes to, with repeats and aliases written out."""
    depth: int = 1

    def error(self, message: str, key: str = "") -> RfcliError:
        return RfcliError(message, Place(self.place.file, self.given[key].line) if key in self.given else self.place)


@dataclass(frozen=True)
class Spec:
    header: Header
    places: dict[str, Place]
    """Of the header's keys."""
    items: tuple[Item, ...]
    expected: Expectations

    def distinct_items(self) -> Iterator[Item]:
        """Gives every entry at any depth, in order, and once however many aliases name it."""
        seen, pending = set(), list(reversed(self.items))
        while pending:
            item = pending.pop()
            if id(item) not in seen:
                seen.add(id(item))
                yield item
                pending.extend(child for body in reversed(item.bodies) for child in reversed(body))


@dataclass(frozen=True)
class LayerOrigin:
    """The entry that made a layer, and the channels that the layer gives."""

    item: Item
    channels: int | None
    flat: bool

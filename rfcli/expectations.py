"""What users ask of a network, whether by a flag, in a config file, in a spec or from Python."""

from dataclasses import dataclass, fields, replace

from rfcli.errors import Place
from rfcli.units import Length


@dataclass(frozen=True)
class Ignore:
    rule: str
    layers: str
    """A layer, or a module with all its layers. `*` stands for any text."""
    place: Place | None = None


@dataclass(frozen=True)
class Expectations:
    """None is what nobody has said."""

    layer: str | None = None
    causal: bool | None = None
    max_lookahead: Length | None = None
    chunk: Length | None = None
    target: Length | None = None
    max_rf: Length | None = None
    no_holes: bool | None = None
    ignore: tuple[Ignore, ...] = ()
    segments: tuple[int, ...] | None = None
    max_latency: Length | None = None
    min_length: int | None = None
    max_length: int | None = None
    """The two ends of the ladder of lengths at which a model is judged."""
    is_tiled: bool | None = None
    """The network is to run on inputs of other sizes."""

    @property
    def is_for_any_size(self) -> bool:
        return bool(self.is_tiled or self.max_rf)

    def over(self, weaker: "Expectations") -> "Expectations":
        """Fills what this leaves unsaid from `weaker`. Ignores add up."""
        unsaid = {key.name: getattr(weaker, key.name) for key in fields(self) if getattr(self, key.name) is None}
        return replace(self, **unsaid, ignore=(*weaker.ignore, *self.ignore))

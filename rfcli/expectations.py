"""What users ask of a network, whether by a flag, in a config file, in a spec or from Python."""

from dataclasses import dataclass, fields, replace

from rfcli.errors import Place
from rfcli.units import Length


@dataclass(frozen=True)
class Ignore:
    """A request to accept one rule's findings at some layers."""

    rule: str
    layers: str
    """The name of a layer, or of a module with all its layers. `*` matches any text."""
    place: Place | None = None


@dataclass(frozen=True, kw_only=True)
class Expectations:
    """The requirements on a network. None means that the user did not set the option."""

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
    """With `min_length`, bounds the input lengths at which a model is checked."""
    is_tiled: bool | None = None
    """Whether the network will run on inputs of other sizes, as in tiled inference."""

    @property
    def is_for_any_size(self) -> bool:
        """Whether the figures must also hold at other input sizes than the given one."""
        return bool(self.is_tiled or self.max_rf)

    def over(self, weaker: "Expectations") -> "Expectations":
        """Returns a copy whose unset options are taken from `weaker`. The ignores of both are combined."""
        inherited = {key.name: getattr(weaker, key.name) for key in fields(self) if getattr(self, key.name) is None}
        return replace(self, **inherited, ignore=(*weaker.ignore, *self.ignore))

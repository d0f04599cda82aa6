"""What users ask of a network, whether by a flag, in a config file, in a spec or from Python."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from typing import Any, Literal

from rfcli.errors import Place, RfcliError
from rfcli.units import ByInput, Extent, Length, parse_horizons, parse_lookaheads

_BY_INPUT = ("max_lookahead", "lookahead", "horizon")
_LONGEST_CHUNK = 1 << 24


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
    from_layer: str | None = None
    """The layer that stands for the input."""
    causal: bool | None = None
    max_lookahead: ByInput | None = None
    chunk: Length | None = None
    target: Extent | None = None
    max_rf: Extent | None = None
    no_holes: bool | None = None
    ignore: tuple[Ignore, ...] = ()
    segments: tuple[int, ...] | None = None
    max_latency: Length | None = None
    min_length: int | None = None
    max_length: int | None = None
    """With `min_length`, bounds the input lengths at which a model is checked."""
    is_tiled: bool | None = None
    """Whether the network will run on inputs of other sizes, as in tiled inference."""
    lookahead: ByInput | None = None
    horizon: ByInput | None = None
    order: Literal["raster"] | None = None
    blind_spot: bool | None = None
    padded: Literal["left", "right"] | None = None

    def __post_init__(self) -> None:
        if self.chunk and not self.chunk.in_seconds:
            require_possible_chunk(self.chunk.amount)

    @property
    def named(self) -> tuple[str, ...]:
        """The inputs that have a rule of their own."""
        return tuple(dict.fromkeys(name for key in _BY_INPUT for name, _ in getattr(self, key) or () if name))

    @property
    def free(self) -> tuple[str, ...]:
        """The inputs that may be read in full, since `any` is all that is said of them."""
        rules = [rule for key in _BY_INPUT for rule in getattr(self, key) or ()]
        freed = (name for name, length in (*(self.max_lookahead or ()), *(self.lookahead or ())) if name and not length)
        return tuple(name for name in freed if not any(length for other, length in rules if other == name))

    @property
    def has_questions(self) -> bool:
        """Whether anything is asked that the causal check of a layer list does not answer."""
        return self != self.without_questions()

    def without_questions(self) -> "Expectations":
        budgets = tuple(
            (name, length) for name, length in self.max_lookahead or () if not name and length and length.amount >= 0
        )
        return replace(
            self, max_lookahead=budgets or None, lookahead=None, horizon=None, order=None, blind_spot=None, padded=None
        )

    @property
    def is_for_any_size(self) -> bool:
        """Whether the figures must also hold at other input sizes than the given one."""
        return bool(self.is_tiled or self.max_rf)

    def over(self, weaker: "Expectations") -> "Expectations":
        """Returns a copy whose unset options are taken from `weaker`. Ignores and rules by input are combined."""
        inherited = {key.name: getattr(weaker, key.name) for key in fields(self) if getattr(self, key.name) is None}
        for key in (key for key in _BY_INPUT if getattr(self, key) and getattr(weaker, key)):
            inherited[key] = tuple((dict(getattr(weaker, key)) | dict(getattr(self, key))).items())
        return replace(self, **inherited, ignore=(*weaker.ignore, *self.ignore))


def require_possible_chunk(steps: Fraction) -> None:
    if steps > _LONGEST_CHUNK:
        raise RfcliError(f"--chunk may be at most {_LONGEST_CHUNK:,} steps")


class OptionError(ValueError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key, self.problem = key, problem


def parsed_questions(options: Mapping[str, object]) -> dict[str, Any]:
    """Parses the options that say what an output may read, from the command line or from Python."""

    def one_of(*words: str) -> Callable[[object], str]:
        def parse(value: object) -> str:
            if str(value).lower() not in words:
                raise ValueError(f"expected {' or '.join(words)}, got {value!r}")
            return str(value).lower()

        return parse

    parsers: dict[str, Callable[[object], object]] = {
        "max_lookahead": parse_lookaheads,
        "lookahead": parse_lookaheads,
        "horizon": parse_horizons,
        "order": one_of("raster"),
        "blind_spot": bool,
        "padded": one_of("left", "right"),
    }
    parsed = {}
    for key, value in ((key, value) for key, value in options.items() if value is not None):
        try:
            parsed[key] = parsers[key](value)
        except ValueError as error:
            raise OptionError(key, str(error)) from None
    return parsed

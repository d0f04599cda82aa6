"""What `Stream.export` notes in the metadata of a step graph, so that its readers need no options."""

import json
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from rfcli.errors import Place, RfcliError
from rfcli.network import LengthFunction

_PREFIX, _FORMAT = "rfcli.", 1


class OfflineLength(BaseModel):
    """An output's `LengthFunction` in the offline model."""

    shortest: Annotated[tuple[int, ...], Field(min_length=1)]
    advance: PositiveInt
    extra: tuple[NonNegativeInt, PositiveInt]
    """The samples that unpadded layers use up, as a numerator and a denominator."""

    @classmethod
    def of(cls, length_fn: LengthFunction) -> "OfflineLength":
        return cls(shortest=length_fn.shortest, advance=length_fn.advance, extra=length_fn.eaten.as_integer_ratio())

    @property
    def length_fn(self) -> LengthFunction:
        return LengthFunction(self.shortest, self.advance, Fraction(*self.extra))


class StreamMetadata(BaseModel):
    """Each field is one entry, with its name after `rfcli.` as the key and its value as JSON."""

    format: PositiveInt = _FORMAT
    hop: PositiveInt
    layouts: dict[str, Annotated[str, Field(pattern="^[NCTFDHW]*$")]]
    """The letters of each input that is no state, as --layout takes them. Those with a T are signals."""
    states: dict[str, str]
    """For each input that is a state, the output that holds its next value."""
    time_dims: dict[str, NonNegativeInt]
    """The dimension along which the pieces of each other output are joined."""
    delay: dict[str, NonNegativeInt]
    warm_up: dict[str, NonNegativeInt]
    lengths: dict[str, OfflineLength]
    max_length: PositiveInt | None = None

    @property
    def signals(self) -> list[str]:
        return [name for name, layout in self.layouts.items() if "T" in layout]

    def as_properties(self) -> dict[str, str]:
        return {_PREFIX + name: json.dumps(value) for name, value in self.model_dump().items()}

    @classmethod
    def read(cls, properties: Mapping[str, str], place: Place) -> "StreamMetadata | None":
        """Returns None for a file that has no such entries."""
        texts = {key.removeprefix(_PREFIX): text for key, text in properties.items() if key.startswith(_PREFIX)}
        if not texts:
            return None
        written = _parsed("format", texts.get("format", ""), place)
        if isinstance(written, int) and written > _FORMAT:
            problem = f"its metadata has format {written}, and the newest that this rfcli reads is {_FORMAT}"
            raise RfcliError(f"{problem}. Upgrade rfcli", place)
        entries = {name: _parsed(name, text, place) for name, text in texts.items() if name in cls.model_fields}
        try:
            metadata = cls.model_validate(entries)
        except ValidationError as error:
            raise _damaged(str(error.errors()[0]["loc"][0]), place) from None
        for name in ("delay", "warm_up", "lengths"):
            if getattr(metadata, name).keys() != metadata.time_dims.keys():
                raise _damaged(name, place)
        if not metadata.signals:
            raise _damaged("layouts", place)
        return metadata


def _parsed(name: str, text: str, place: Place) -> object:
    try:
        return json.loads(text)
    except ValueError:
        raise _damaged(name, place) from None


def _damaged(name: str, place: Place) -> RfcliError:
    return RfcliError(f"its metadata is damaged: {_PREFIX}{name} is missing or invalid. Export it again", place)


def misfit(problem: str, place: Place) -> RfcliError:
    """Returns the error for metadata that the graph contradicts."""
    advice = f"Export it again, or remove the entries that start with {_PREFIX!r}"
    return RfcliError(f"its metadata does not fit its graph: {problem}. {advice}", place)

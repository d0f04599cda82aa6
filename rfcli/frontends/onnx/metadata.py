"""What `rfcli stream` notes in the metadata of a step graph, so that its readers need no options."""

import json
from collections.abc import Mapping

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from rfcli.errors import Place, RfcliError

_PREFIX = "rfcli."


class StreamMetadata(BaseModel):
    """Each field is one entry, with its name after `rfcli.` as the key and its value as JSON."""

    format: int = 1
    hop: PositiveInt
    layouts: dict[str, str]
    """The letters of each input that is no state, as --layout takes them."""
    states: dict[str, str]
    """For each input that is a state, the output that holds its next value."""
    time_dims: dict[str, NonNegativeInt]
    """The dimension along which the pieces of each other output are joined."""
    delay: dict[str, NonNegativeInt]
    warm_up: dict[str, NonNegativeInt]
    max_length: PositiveInt | None = None

    def as_properties(self) -> dict[str, str]:
        return {_PREFIX + name: json.dumps(value) for name, value in self.model_dump().items()}

    @classmethod
    def read(cls, properties: Mapping[str, str], place: Place) -> "StreamMetadata | None":
        """Returns None for a file that has no such entries."""
        entries = {key.removeprefix(_PREFIX): value for key, value in properties.items() if key.startswith(_PREFIX)}
        try:
            return cls.model_validate({name: json.loads(value) for name, value in entries.items()}) if entries else None
        except (ValidationError, json.JSONDecodeError):
            raise RfcliError(f"its metadata under {_PREFIX!r} is damaged. Write the file again", place) from None

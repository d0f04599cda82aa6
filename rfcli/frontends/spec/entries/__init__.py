"""The types of entry in a spec. To add one, write a subclass of `Entry` in one of the files here.

Each type takes an entry's keys, and returns its steps or its PyTorch source.
"""

import re

from rfcli.frontends.spec.entries import entry, features, sequences, windows
from rfcli.frontends.spec.entries.entry import Entry

_RECORDS = [
    record
    for family in (windows, entry, features, sequences)
    for record in vars(family).values()
    if isinstance(record, type) and issubclass(record, Entry)
]
TYPES: dict[str, type[Entry]] = {name: record for record in _RECORDS for name in vars(record).get("names", "").split()}
BLOCKS: dict[str, type[Entry]] = {"repeat": entry.Repeat, "residual": entry.Residual, "branches": entry.Branches}
_SYNONYMS = {name.replace("_", ""): name for name in TYPES}
_SYNONYMS |= {spelling: name for record in _RECORDS for spelling, name in record.synonyms.items()}


def resolve_type(spelling: str) -> tuple[str, int | None] | None:
    """Returns the type that a name such as `nn.MaxPool2d` means, and the number of axes that it implies."""
    word = re.sub(r"^(torch\.)?nn\.|[\s_-]", "", spelling.lower())
    axes = int(word[-2]) if re.search(r"[123]d$", word) else None
    canonical = _SYNONYMS.get(word[:-2] if axes else word)
    # PyTorch lists the sides of a 2-D pad from the last axis to the first, so its name would mislead.
    if canonical is None or (canonical == "pad" and (axes or 1) > 1):
        return None
    return canonical, axes


def known_spellings() -> list[str]:
    """Lists the type names to offer in an editor: rfcli's own, then PyTorch's."""
    pytorch = [name.format(n=n) for record in _RECORDS for name in record.torch_names.split() for n in (1, 2, 3)]
    return list(dict.fromkeys([*TYPES, *_SYNONYMS, *pytorch, *map(str.lower, pytorch)]))

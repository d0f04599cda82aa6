"""The ways in which people write a stock model's name."""

import re
from collections.abc import Iterable


def plain_spelling(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def spelled_as_in(names: Iterable[str], name: str) -> str:
    """Returns the one of the names that differs from `name` only in case and punctuation, or else `name`.

    >>> spelled_as_in(["resnet50", "vit_b_16"], "ViT-B-16")
    'vit_b_16'
    """
    alike = [known for known in names if plain_spelling(known) == plain_spelling(name)]
    return alike[0] if len(alike) == 1 else name

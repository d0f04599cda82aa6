"""Tells a graph's learned weights from its masks, since the file stores both as constants.

Only a zero can hide a dependency, and only where it is multiplied with the signal. Such a zero counts as learned,
unless it lies in a pattern that no weight initialisation produces.
"""

import re

import torch
from torch import Tensor

from rfcli.frontends.pytorch.trace.constants.parts import SOFT_MASK, WEAK_MASK

_NAMED_AS_LEARNED = re.compile(r"weight|kernel|gamma|scale|alpha", re.IGNORECASE)
_FEWEST_ZEROS = 0.2
"""No initialisation leaves this share of a weight at exactly 0 among other values, but a causal kernel's mask does."""
_FEWEST_VALUES = 3
"""A weight with fewer distinct nonzero values may be an identity or a sign pattern, which are initialisations."""


def is_mask(values: Tensor, name: str = "") -> bool:
    """Whether the tensor has a fill that masks scores, or is a mix of zeros and ones not named like a weight."""
    if bool((values <= SOFT_MASK).any()) or (bool((values <= WEAK_MASK).any()) and len(values.unique()) <= 2):
        return True
    is_zero, is_one = values == 0, values == 1
    return bool((is_zero | is_one).all() and is_zero.any() and is_one.any()) and not _NAMED_AS_LEARNED.search(name)


def has_folded_mask(values: Tensor, name: str) -> bool:
    """Whether a kernel or a matrix is a weight times a mask, which the exporter has folded into one constant."""
    if values.dim() < 2 or _NAMED_AS_LEARNED.search(name) or (values == 0).float().mean() < _FEWEST_ZEROS:
        return False
    nonzero, ones = values != 0, torch.ones(values.shape, dtype=torch.bool)
    triangles = (cut(diagonal) for cut in (ones.tril, ones.triu) for diagonal in (-1, 0, 1))
    is_triangle = values.dim() == 2 and len(values) > 2 and any(nonzero.equal(triangle) for triangle in triangles)
    return is_triangle or len(values[nonzero].unique()) >= _FEWEST_VALUES

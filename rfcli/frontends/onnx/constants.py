"""Tells the learned constants of a graph from the masks, since the file does not.

Only a zero can hide a path, and only where it is multiplied with the signal. There it counts as learned, unless it
lies in a pattern that no way of initialising weights makes.
"""

import re

import torch
from torch import Tensor

from rfcli.frontends.pytorch.trace.constants.parts import SOFT_MASK

_NAMED_AS_LEARNED = re.compile(r"weight|kernel|gamma|scale|alpha", re.IGNORECASE)
_FEWEST_ZEROS = 0.2
"""No way of initialising leaves a fifth of a weight at exactly 0 among other values; a causal kernel's mask does."""
_FEWEST_VALUES = 3
"""With fewer values it may be an identity or a sign pattern, which are ways to initialise."""


def is_mask(values: Tensor, name: str = "") -> bool:
    """Whether it holds both zeros and ones and nothing else, or a fill that masks scores."""
    if bool((values <= SOFT_MASK).any()):
        return True
    is_zero, is_one = values == 0, values == 1
    return bool((is_zero | is_one).all() and is_zero.any() and is_one.any()) and not _NAMED_AS_LEARNED.search(name)


def has_folded_mask(values: Tensor, name: str) -> bool:
    """Whether a kernel or a matrix is the product of weights and a mask, which the exporter has worked out."""
    if values.dim() < 2 or _NAMED_AS_LEARNED.search(name) or (values == 0).float().mean() < _FEWEST_ZEROS:
        return False
    kept, whole = values != 0, torch.ones(values.shape, dtype=torch.bool)
    triangles = (cut(diagonal) for cut in (whole.tril, whole.triu) for diagonal in (-1, 0, 1))
    is_triangle = values.dim() == 2 and len(values) > 2 and any(kept.equal(triangle) for triangle in triangles)
    return is_triangle or len(values[kept].unique()) >= _FEWEST_VALUES

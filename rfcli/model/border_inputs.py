"""An input that marks the borders of packed segments in its own data."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from rfcli.model.inputs import Input


@dataclass(frozen=True)
class BorderInput(Input):
    """A signal that also marks the borders, as its example shows: by flags, or by a separator among its tokens."""

    separator: int | None = None
    is_fixed: bool = True
    """If False, the marks are only one value that the input may have, which a trace does not rely on."""

    def sample(self, model: nn.Module, generator: torch.Generator, scale: float = 1) -> torch.Tensor:
        return self.with_separators(super().sample(model, generator, scale))

    def with_separators(self, tokens: torch.Tensor) -> torch.Tensor:
        """Returns the tokens with a separator wherever the example has one, and nowhere else."""
        if self.separator is None:
            return tokens
        example = Input.sample(replace(self, vocabulary=None), nn.Module(), torch.Generator()).to(tokens.device)
        others = tokens.masked_fill(tokens == self.separator, abs(self.separator - 1))
        return others.masked_fill(example == self.separator, self.separator)


def separator_of(given: Input) -> int | None:
    """Returns the token that stands at the same places in every input, if there is one."""
    return given.separator if isinstance(given, BorderInput) and given.is_fixed else None


def with_free_borders(given: Input) -> Input:
    """Returns the input such that what marked the borders is a value like any other."""
    return replace(given, is_fixed=False, is_given_mask=False) if isinstance(given, BorderInput) else given

"""Lines a streamed result up with the offline one, and tells a difference from rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rfcli.probe.rounding import most_rounding

_WINDOW = 96
_FEATURES = 8
_CLEARLY_BETTER = 0.5
_SINGLE = torch.finfo(torch.float32).eps
_ULPS = 8


def by_step(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """Gives a matrix with one row for each step."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.movedim(dim, 0).unsqueeze(-1).flatten(1).double().cpu()


def pieces_like(whole: torch.Tensor, dim: int, parts: Sequence[torch.Tensor | None]) -> list[torch.Tensor] | None:
    """Gives each chunk's result by step; None if one is not shaped like a piece of the whole."""
    rest, pieces = whole.shape[:dim] + whole.shape[dim + 1 :], []
    for part in parts:
        if part is None or not part.numel():
            part = whole.narrow(dim, 0, 0)
        part = part.unsqueeze(dim) if part.shape == rest else part
        if part.shape[:dim] + part.shape[dim + 1 :] != rest or part.is_complex() != whole.is_complex():
            return None
        pieces.append(by_step(part, dim))
    return pieces


@dataclass(frozen=True)
class Reference:
    """An offline result by step, and how exactly it can be had."""

    steps: torch.Tensor
    response: float
    """How far it moves on another signal."""
    noise: float
    """How far it moves on the same signal, rounded another way."""
    precision: float

    @property
    def scale(self) -> float:
        return float(self.steps.nan_to_num(0, 0, 0).abs().max())

    def differing(self, errors: torch.Tensor, noise: float = 0) -> torch.Tensor:
        """Says by step whether the errors exceed rounding."""
        bound = most_rounding(max(noise, self.noise), self.response, self.precision * self.scale)
        # Weights that were folded in single precision shift each feature by a constant.
        shift = errors.nanmedian(0).values.nan_to_num().clamp(*(way * _ULPS * _SINGLE * self.scale for way in (-1, 1)))
        return ~((errors.abs() <= bound) | ((errors - shift).abs() <= bound)).all(1)


def errors_at(offline: torch.Tensor, streamed: torch.Tensor, delay: int) -> torch.Tensor:
    """Gives streamed less offline, by offline step. Steps that a negative delay leaves out count as equal."""
    streamed = torch.cat([offline[: max(0, -delay)], streamed[max(0, delay) :]])[: len(offline)]
    offline = offline[: len(streamed)]
    return torch.where((streamed == offline) | (streamed.isnan() & offline.isnan()), 0, streamed - offline)


def delay_between(offline: torch.Tensor, streamed: torch.Tensor, furthest: int, likely: Sequence[int]) -> int:
    """Finds by how many steps the streamed result is late. A likely delay stands unless another fits far better."""
    furthest = min(furthest, len(streamed) // 2)
    stop = min(len(offline), len(streamed) - furthest)
    start = max(stop // 2, stop - _WINDOW)
    if start >= stop:
        return 0
    mix = torch.randn(offline.shape[1], _FEATURES, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    least = -min(furthest, start)
    window = offline[start:stop].nan_to_num(0, 0, 0) @ mix
    others = streamed[start + least : stop + furthest].nan_to_num(0, 0, 0) @ mix
    misfit = torch.stack([(others[at : at + len(window)] - window).abs().mean() for at in range(furthest - least + 1)])
    best = int(misfit.argmin()) + least
    usual = min(
        (delay for delay in (0, *likely) if least <= delay <= furthest), key=lambda delay: float(misfit[delay - least])
    )
    return best if misfit[best - least] < _CLEARLY_BETTER * misfit[usual - least] else usual


def distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """Gives the largest finite difference between two results by step."""
    return float(torch.cat([errors_at(first, second, 0).nan_to_num(0, 0, 0).abs().flatten(), torch.zeros(1)]).max())

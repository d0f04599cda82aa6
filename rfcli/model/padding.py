"""Writes a scenario's padding into a model's masks, lengths and tokens, and reads back which steps are real."""

from collections.abc import Sequence
from math import lcm

import torch

from rfcli.model.inputs import Input
from rfcli.network import TIME
from rfcli.scenario import Padding, Scenario

_EIGHTHS = {Padding.RIGHT: (8, 5, 3), Padding.UNSORTED: (5, 8, 3), Padding.LEFT: (5, 8, 3)}
"""The unpadded length of each row, in eighths of the full length. Further rows repeat the last."""


def padded(inputs: Sequence[Input], tensors: Sequence[torch.Tensor], scenario: Scenario) -> list[torch.Tensor]:
    """Returns the tensors with the scenario's padding written into their lengths, masks and tokens."""
    if TIME not in inputs[0].axes:
        return list(tensors)
    planned = _planned_steps(inputs, scenario)
    has_mask = any(given.real_flag is not None for given in inputs)
    has_padding_input = any(given.is_length or given.real_flag is not None for given in inputs)
    result = []
    for index, (given, tensor) in enumerate(zip(inputs, tensors)):
        real = at_the_rate_of(given, planned)
        tells_padding = given.is_length or given.real_flag is not None
        if scenario.padding is Padding.EXAMPLE and tells_padding and given.example is not None:
            tensor = given.example.to(tensor, copy=True)
        elif given.is_length:
            counts = torch.tensor(real.shape[1]) if scenario.padding is Padding.LEFT and has_mask else real.sum(1)
            tensor = counts[: len(tensor)].to(tensor) if counts.dim() else tensor.new_full(tensor.shape, int(counts))
        elif given.real_flag is not None:
            at_padding = 1 - given.real_flag if given.fill is None else given.fill
            flags = torch.where(in_layout_of(real, given), given.real_flag, at_padding)
            tensor = flags.expand(given.shape).to(tensor, copy=True)
        elif index and given.holds_flags and scenario.padding is Padding.FLAGS_OFF:
            tensor = torch.zeros_like(tensor)
        elif not index and (given.vocabulary or not has_padding_input) and not real.all():
            # A model without a mask may know padding by its token, or by its silence.
            tensor = tensor.masked_fill(~in_layout_of(real, given).to(tensor.device), scenario.padding_token)
        elif not has_padding_input and given.is_signal and TIME in given.axes and not real.all():
            tensor = tensor.masked_fill(~in_layout_of(real, given).to(tensor.device), 0)
        result.append(tensor)
    return result


def real_steps(inputs: Sequence[Input], tensors: Sequence[torch.Tensor], scenario: Scenario) -> torch.Tensor:
    """Returns a boolean tensor of shape (batch, time) that is True at the steps that are not padding."""
    real = _planned_steps(inputs, scenario)
    for given, tensor in zip(inputs, tensors) if scenario.padding is Padding.EXAMPLE else ():
        if given.rate != 1:
            continue
        if given.is_length:
            real = real & (torch.arange(real.shape[1]) < tensor.cpu()[:, None])
        elif given.real_flag is not None:
            real = real & _by_row_and_step(tensor.cpu() == given.real_flag, given)
    return real


def tokens_at_the_ends(given: Input) -> list[int]:
    """Returns each token that is repeated at the start or the end of a row of the example, as padding would be."""
    if not given.vocabulary or given.example is None or given.example.is_meta:
        return []
    steps = given.example.movedim(given.layout.index("T"), 0)
    ends = (steps[:2], steps[-2:]) if len(steps) > 1 else ()
    return sorted({int(token) for first, second in ends for token in first[first == second]})


def at_the_rate_of(given: Input, real: torch.Tensor) -> torch.Tensor:
    """Resamples a (batch, time) mask of the first input's steps to the steps of this input."""
    if given.rate == 1:
        return real
    steps = torch.arange(max(1, int(real.shape[1] * given.rate)))
    return real[:, steps * given.rate.denominator // given.rate.numerator]


def _planned_steps(inputs: Sequence[Input], scenario: Scenario) -> torch.Tensor:
    """Returns a (batch, time) mask of the steps that the scenario leaves unpadded."""
    rows, length = inputs[0].batch or 1, inputs[0].axes[TIME]
    if scenario.padding not in _EIGHTHS:
        return torch.ones(rows, length, dtype=torch.bool)
    eighths = _EIGHTHS[scenario.padding] if rows > 1 else (5,)
    counts = torch.tensor([max(1, length * eighths[min(row, 2)] // 8) for row in range(rows)])
    whole_step = lcm(*(given.rate.denominator for given in inputs))  # The slowest signal is padded by whole steps.
    counts = length - (length - counts) // whole_step * whole_step
    real = torch.arange(length) < counts[:, None]
    return real.flip(1) if scenario.padding is Padding.LEFT else real


def in_layout_of(real: torch.Tensor, given: Input) -> torch.Tensor:
    """Reshapes a (batch, time) mask so that it broadcasts to the input's shape."""
    batch, time = given.dim_of("batch"), given.layout.index("T")
    real = real[: given.batch or 1]
    real = real.T if batch is not None and time < batch else real
    return real.reshape([size if dim in (batch, time) else 1 for dim, size in enumerate(given.shape)])


def _by_row_and_step(flags: torch.Tensor, given: Input) -> torch.Tensor:
    """Reduces flags in the input's shape to a (batch, time) mask."""
    batch, time = given.dim_of("batch"), given.layout.index("T")
    flags = flags.movedim(time, 0)[None] if batch is None else flags.movedim((batch, time), (0, 1))
    return flags.reshape(*flags.shape[:2], -1).any(2)

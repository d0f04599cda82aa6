"""The compiled loop of torchaudio's `lfilter`. Without torchaudio, an operator of the same name and meaning serves."""

from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from traced import Apply, C, assert_agrees


def feedback(signal, flipped, padded):
    order = flipped.shape[1]
    for step in range(signal.shape[2]):
        padded[..., step + order - 1] = signal[..., step] - (padded[..., step : step + order] * flipped).sum(2)
    return padded


@pytest.fixture(scope="module")
def core_loop():
    if find_spec("torchaudio"):
        __import__("torchaudio")
        yield torch.ops.torchaudio._lfilter_core_loop
        return
    library = torch.library.Library("torchaudio", "FRAGMENT")
    library.define(
        "_lfilter_core_loop(Tensor input_signal_windows, Tensor a_coeff_flipped, Tensor(a!) padded_output_waveform) "
        "-> Tensor(a!)"
    )
    library.impl("_lfilter_core_loop", feedback, "CPU")
    yield torch.ops.torchaudio._lfilter_core_loop


@pytest.mark.parametrize(
    ("denominator", "change", "reach"),
    [
        ([1, -1.2, 0.25], lambda run, x: run(x), "past"),
        ([1, -0.95], lambda run, x: run(F.pad(x, (-1, 1))), "past"),
        ([1.0, 0, 0], lambda run, x: run(x), "local"),
        ([1, -0.95], lambda run, x: run(run(x).flip(-1)).flip(-1), "global"),
    ],
)
def test_a_recursive_filter_agrees_with_brute_force(core_loop, denominator, change, reach):
    def filtered(x):
        padded = x.new_zeros(*x.shape[:2], x.shape[2] + len(denominator) - 1)
        core_loop(x.contiguous(), x.new_tensor(denominator[::-1]).repeat(C, 1), padded)
        return padded[..., len(denominator) - 1 :]

    assert assert_agrees(Apply(lambda x: change(filtered, x)), (1, C, 48))["reach"] == [reach]

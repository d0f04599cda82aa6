"""Fixed zeros in a kernel that goes through an FFT, or in a triangular system, are not counted as read."""

import pytest
import torch
from mistakes import With
from torch import nn
from traced import Apply, C

import rfcli

LENGTH, STEP = 64, 47


def analyzed(model):
    return rfcli.analyze(model, (1, C, LENGTH), layout="NCT")


def masked_fft(taps, kernel=lambda spectrum: spectrum):
    def run(m, x):
        spectrum = kernel(torch.fft.rfft(m.kernel * torch.tensor(taps), 2 * LENGTH))
        return torch.fft.irfft(torch.fft.rfft(x, 2 * LENGTH) * spectrum)[..., :LENGTH]

    return With(run, kernel=nn.Parameter(torch.linspace(1, 2, len(taps)).repeat(C, 1)))


@pytest.mark.parametrize("kernel", [lambda own: own, torch.conj, lambda own: own * own])
@pytest.mark.parametrize("taps", [[1, 1, 1], [1, 0, 0, 0, 1, 0, 0, 0, 1], [0, 1, 0, 1]])
def test_a_dilated_kernel_has_the_holes_that_gradients_show(taps, kernel):
    model = masked_fft(taps, kernel)
    report = analyzed(model)
    x = torch.ones(1, C, LENGTH, dtype=torch.double, requires_grad=True)
    model.double()(x)[0, 0, STEP].backward()
    read = (x.grad[0, 0].abs() > 1e-9).nonzero()[:, 0].tolist()
    width = read[-1] - read[0] + 1
    assert (report.rf, report.holes) == ((width,), (width - len(read),))


def test_taps_that_are_spaced_unevenly_get_no_number():
    assert analyzed(masked_fft([1, 1, 0, 0, 1])).rf == (None,)


@pytest.mark.parametrize("upper", [False, True])
def test_a_system_of_separate_blocks_is_no_recurrence(upper):
    def solve(x):
        block = torch.arange(x.shape[-1]) // 8
        matrix = (x.mT @ x).tanh() * (block[:, None] == block) / 8
        return torch.linalg.solve_triangular(matrix, x.mT, upper=upper, unitriangular=True).mT

    assert analyzed(Apply(solve)).reach == ("unknown",)

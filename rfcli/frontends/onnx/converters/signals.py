"""Fourier transforms. ONNX keeps a complex number as two reals in the last dimension."""

from typing import Any

import torch
from torch import Tensor

from rfcli.frontends.onnx.converters.table import converter


def _complex(x: Tensor) -> Tensor:
    return x.squeeze(-1) if x.shape[-1] == 1 else torch.view_as_complex(x.contiguous())


@converter("DFT")
def fourier(
    x: Tensor, length: Tensor | None = None, axis: Any = None, inverse: int = 0, onesided: int = 0, *, opset: int
) -> Tensor:
    dim, size = (
        int((1 if opset < 20 else -2) if axis is None else axis) % x.dim(),
        None if length is None else int(length),
    )
    if inverse and onesided:
        real: Tensor = torch.fft.irfft(_complex(x), size, dim)
        return real.unsqueeze(-1)
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(_complex(x), size, dim).resolve_conj())


@converter("STFT")
def short_time_fourier(
    signal: Tensor, hop: Tensor, window: Tensor | None = None, length: Tensor | None = None, onesided: int = 1
) -> Tensor:
    window = torch.ones(int(0 if length is None else length), dtype=signal.dtype) if window is None else window
    samples = _complex(signal) if signal.dim() == 3 else signal
    spectra = torch.stft(
        samples, len(window), int(hop), window=window, center=False, onesided=bool(onesided), return_complex=True
    )
    return torch.view_as_real(spectra).transpose(1, 2)

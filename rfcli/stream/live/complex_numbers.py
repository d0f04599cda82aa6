"""Rewrites a program to use pairs of real tensors, since ONNX has no complex numbers. An FFT becomes a product."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.errors import CannotStream
from rfcli.stream.comparison import as_real
from rfcli.stream.live.program import Instruction, Program, run_as_it_is
from rfcli.stream.live.record import instances, replaced

_LINEAR = {
    *("reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "narrow", "slice", "select", "cat"),
    *("transpose", "permute", "movedim", "t", "stack", "flip", "clone", "contiguous", "index_select", "unfold", "take"),
    *("repeat", "sum", "mean", "cumsum", "neg", "pad", "constant_pad_nd", "resolve_conj", "new_zeros", "alias"),
}
"""The operators that treat the real and the imaginary part alike, and apart."""


class Pair(NamedTuple):
    real: Tensor
    imag: Tensor

    @classmethod
    def of(cls, value: "Pair | Tensor | complex") -> "Pair":
        if isinstance(value, Pair):
            return value
        tensor = torch.as_tensor(value)
        return cls(tensor.real, tensor.imag) if tensor.is_complex() else cls(tensor, torch.zeros_like(tensor))

    def joined(self) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*self), -1)


def real_program(program: Program, examples: Sequence[Tensor]) -> Program:
    """Returns the program on real numbers. A complex input or output gains a last dimension of 2."""

    def function(*tensors: Tensor) -> list[Tensor]:
        given = (Pair(*tensor.unbind(-1)) if like.is_complex() else tensor for tensor, like in zip(tensors, examples))
        return [result.joined() if isinstance(result, Pair) else result for result in program(*given, run=_run)]

    return Program.of(function, list(map(as_real, examples)))


def _run(instruction: Instruction, args: dict[str, Any]) -> Any:
    args, name = replaced(args, (Tensor, complex), _split), instruction.name
    if name in _MAKE_COMPLEX:
        return _MAKE_COMPLEX[name](*args.values())
    if name.rstrip("2n") in _TRANSFORMS:
        return _transformed(instruction, args)
    if not instances(args, Pair):
        return run_as_it_is(instruction, args)
    if name in _LINEAR:
        args |= {"tensors": list(map(Pair.of, args["tensors"]))} if "tensors" in args else {}
        return Pair(*(run_as_it_is(instruction, replaced(args, Pair, itemgetter(part))) for part in (0, 1)))
    if name not in _ON_COMPLEX:
        raise CannotStream(f"its {name} of complex numbers cannot be written as ONNX")
    return _ON_COMPLEX[name](*args.values())


def _split(value: Any) -> Any:
    return value if isinstance(value, Tensor) and not value.is_complex() else Pair.of(value)


def _product(multiply: Callable[[Any, Any], Tensor]) -> Callable[..., Pair]:
    def product(left: Any, right: Any) -> Pair:
        if not isinstance(left, Pair):
            return Pair(multiply(left, right.real), multiply(left, right.imag))
        if not isinstance(right, Pair):
            return Pair(multiply(left.real, right), multiply(left.imag, right))
        real = multiply(left.real, right.real) - multiply(left.imag, right.imag)
        return Pair(real, multiply(left.real, right.imag) + multiply(left.imag, right.real))

    return product


_times = _product(torch.mul)


def _sum(left: Any, right: Any, alpha: float = 1) -> Pair:
    return Pair(*(torch.add(first, second, alpha=alpha) for first, second in zip(Pair.of(left), Pair.of(right))))


def _quotient(left: Any, right: Any) -> Pair:
    if isinstance(right, Pair):
        left, right = _times(left, _conjugate(right)), right.real**2 + right.imag**2
    return Pair(left.real / right, left.imag / right)


def _chosen(flags: Tensor, first: Any, second: Any) -> Pair:
    return Pair(*(torch.where(flags, *parts) for parts in zip(Pair.of(first), Pair.of(second), strict=True)))


def _size(number: Pair) -> Tensor:
    return (number.real * number.real + number.imag * number.imag).sqrt()


def _conjugate(number: Pair) -> Pair:
    return Pair(number.real, -number.imag)


def _polar(size: Tensor, angle: Tensor) -> Pair:
    return Pair(size * angle.cos(), size * angle.sin())


def _transformed(instruction: Instruction, args: dict[str, Any]) -> Any:
    """Finds the matrix of an FFT by running it on the rows of an identity matrix."""
    given, is_listed = args["self"], isinstance(args["dim"], list)
    if args["dim"] is None or (is_listed and args["dim"][1:]):
        raise CannotStream("its FFT along several dimensions cannot be written as ONNX")
    dim = args["dim"][0] if is_listed else args["dim"]
    parts = list(given) if isinstance(given, Pair) else [given]
    identity = torch.eye(parts[0].shape[dim], dtype=torch.float64)
    units = [identity + 0j, identity * 1j] if parts[1:] else [identity]
    matrix = torch.cat(
        [run_as_it_is(instruction, args | {"self": unit, "dim": [-1] if is_listed else -1}) for unit in units]
    )
    joined = torch.cat([part.movedim(dim, -1) for part in parts], -1)
    return _multiplied(joined, matrix, dim)


def _multiplied(rows: Tensor, matrix: Tensor, dim: int) -> Any:
    """Multiplies the last dimension by a real or a complex matrix, and moves the result's to `dim`."""
    if not matrix.is_complex():
        return (rows @ matrix.to(rows)).movedim(-1, dim)
    both, count = rows @ torch.cat([matrix.real, matrix.imag], 1).to(rows), matrix.shape[1]
    return Pair(*(both.narrow(-1, start, count).movedim(-1, dim) for start in (0, count)))


def _stft(signal: Tensor, size: int, hop: int | None, width: int | None, window: Tensor | None, *options: Any) -> Any:
    normalized, onesided, returns_complex, *_ = options
    window = torch.ones(width or size) if window is None else window.cpu()
    before = (size - len(window)) // 2
    windowed = F.pad(window.double(), (before, size - len(window) - before)).diag()
    transform = torch.fft.fft if onesided is False else torch.fft.rfft
    frames = signal.unsqueeze(-2) if signal.shape[-1] == size else signal.unfold(-1, size, hop or size // 4)
    spectrum = _multiplied(frames, transform(windowed, norm="ortho" if normalized else None), -2)
    return spectrum if returns_complex else spectrum.joined()


_TRANSFORMS = ("fft_fft", "fft_ifft", "fft_rfft", "fft_irfft")
_MAKE_COMPLEX: dict[str, Callable[..., Any]] = {
    "stft": _stft,
    "complex": lambda real, imag: Pair(*torch.broadcast_tensors(real, imag)),
    "polar": _polar,
    "view_as_complex": lambda pairs: Pair(pairs.select(-1, 0), pairs.select(-1, 1)),
}
_ON_COMPLEX: dict[str, Callable[..., Any]] = {
    "view_as_real": Pair.joined,
    "real": lambda number: number.real,
    "imag": lambda number: number.imag,
    "abs": _size,
    "sgn": lambda number: _quotient(number, _size(number).clamp(min=torch.finfo(number.real.dtype).tiny)),
    "pow": lambda number, power: _polar(_size(number) ** power, torch.atan2(number.imag, number.real) * power),
    "angle": lambda number: torch.atan2(number.imag, number.real),
    "exp": lambda number: _polar(number.real.exp(), number.imag),
    "add": _sum,
    "sub": lambda left, right, alpha: _sum(left, right, -alpha),
    "mul": _times,
    "matmul": _product(torch.matmul),
    "bmm": _product(torch.bmm),
    "div": _quotient,
    "_conj": _conjugate,
    "conj": _conjugate,
    "where": _chosen,
}

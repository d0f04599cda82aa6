"""Convolution through an FFT: a signal's spectrum, times a kernel's, and back.

A spectrum reads the whole axis. But if nothing is done to it that is not linear and bin by bin, the way back gives a
circular convolution, and with enough zeros after the signal that does not wrap around.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch

from rfcli.frontends.pytorch.trace.constants import ConstantPropagation
from rfcli.frontends.pytorch.trace.flow.arrays import along_dim, varying
from rfcli.frontends.pytorch.trace.flow.batch_rows import rows_read
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.dependency_store import DependencyStore
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.labels import Follower
from rfcli.frontends.pytorch.trace.ops import OperatorCall, OperatorRule
from rfcli.network import SAME, Scan, Step, Window

_FORWARD = ("fft_rfft", "fft_fft", "fft_rfftn", "fft_fftn")
TRANSFORMS = (*_FORWARD, "fft_irfft", "fft_ifft", "fft_irfftn", "fft_ifftn")
_MULTIPLY = ("mul", "matmul", "mm", "bmm")
_ADD = ("add", "sub", "sum", "mean", "neg", "cat", "stack")
_COPY = ("clone", "_to_copy", "contiguous", "reshape", "flatten", "repeat", "resolve_conj")


@dataclass(frozen=True, eq=False)
class _Spectrum:
    size: int
    lags: range
    """How far back the kernel's taps lie."""
    signal: DependencyMap | None = None
    """Along its one dimension. None for a kernel alone."""


def _with_taps(size: int, lags: Iterable[int], signal: DependencyMap | None = None) -> _Spectrum | None:
    """Returns the spectrum with these taps, or None if they are spaced unevenly, as those of no window are."""
    taps = sorted(set(lags))
    even = range(taps[0], taps[-1] + 1, taps[1] - taps[0] if len(taps) > 1 else 1)
    return _Spectrum(size, even, signal) if taps == list(even) else None


class Spectra:
    def __init__(self, builder: LayerBuilder, dep_maps: DependencyStore, constants: ConstantPropagation) -> None:
        self._builder, self._positions, self._constants = builder, dep_maps, constants
        self._bins = Follower(allows_noise=False)
        self._sources: dict[int, _Spectrum] = {}

    def has(self, tensor: torch.Tensor) -> bool:
        return bool(self._sources) and self._bins.dep_maps.has(tensor)

    def is_among(self, tensors: Iterable[torch.Tensor]) -> bool:
        return bool(self._sources) and any(map(self._bins.dep_maps.has, tensors))

    def transformed(self, call: OperatorCall, name: str) -> None:
        """Notes a transform that has run. The way back gets the dependency map of a convolution, if it is one."""
        dims = call["dim"] if isinstance(call["dim"], list) else [call["dim"]]
        if len(dims) != 1 or dims[0] is None or not call.results[0].numel():
            return
        dim, given = dims[0] % call.first.dim(), call["n"] if "n" in call else (call["s"] or [None])[0]
        if name in _FORWARD:
            self._begin(call, dim, given or call.first.shape[dim])
        elif (spectrum := self._of(call.first)) and spectrum.signal and spectrum.size == call.shape[dim]:
            bins = rows_read(self._bins.dep_maps.get(call.first))
            in_order = bins is not None and varying(bins) == [dim] and (bins.ravel() == np.arange(bins.size)).all()
            is_whole = call.first.shape[dim] == (spectrum.size // 2 + 1 if "rfft" in name else spectrum.size)
            is_all = self._bins.dep_maps.get(call.first).terms[0].books[0].length == call.first.shape[dim]
            if in_order and is_whole and is_all and spectrum.lags[-1] - spectrum.lags[0] < spectrum.size:
                self._positions.write(call.results[0], self._convolved(call, dim, spectrum))

    def _begin(self, call: OperatorCall, dim: int, size: int) -> None:
        given, dep_map = call.first, call.dep_map(call.first)
        others = [other for other in range(given.dim()) if other != dim]
        if size < given.shape[dim] or any(map(dep_map.varies_along, others)):
            return
        if dep_map.terms:
            spectrum = _with_taps(size, [0], dep_map.reduced(others).reshaped((given.shape[dim],)))
        else:
            zeros = call.constant_where(given, torch.logical_not)
            zeros = np.broadcast_to(False if zeros is None else zeros, given.shape)
            taps = np.flatnonzero(~zeros.all(tuple(others))).tolist() or [0]
            spectrum = _with_taps(size, taps)
        if spectrum is None:
            return
        bins = along_dim(np.arange(call.shape[dim], dtype=np.int32), dim, given.dim())
        source = self._new_source(spectrum, call.shape[dim])
        self._bins.dep_maps.write(call.results[0], DependencyMap(call.shape, (self._bins.term(source, bins),)))

    def _new_source(self, spectrum: _Spectrum, bins: int) -> int:
        source = self._bins.new_source(bins)
        self._sources[source] = spectrum
        return source

    def _of(self, tensor: torch.Tensor) -> _Spectrum | None:
        dep_map = self._bins.get(tensor) if self.has(tensor) and tensor.is_complex() else None
        if dep_map is None or len(dep_map.terms) > 1 or not dep_map.terms[0].present.all():
            return None
        found = self._sources[dep_map.terms[0].layer]
        if not tensor.is_conj():
            return found
        return None if found.signal else _with_taps(found.size, (-lag for lag in found.lags))

    def follow(self, call: OperatorCall, name: str, rule: OperatorRule | None) -> None:
        """Notes what an operator makes of its spectra. Of any work that is not linear, nothing is noted."""
        if call.only_views:
            return
        spectrum = self._combined(call, name)
        dep_maps = self._bins.through(replace(call, operation=replace(call.operation)), rule) if spectrum else None
        bins = rows_read(dep_maps[0]) if dep_maps else None
        if spectrum is None or dep_maps is None or bins is None or bins.min() < 0:
            for tensor in call.written:
                self._bins.dep_maps.forget(tensor)
            return
        source = self._new_source(spectrum, dep_maps[0].terms[0].books[0].length)
        self._bins.keep(call, [DependencyMap(call.shape, (self._bins.term(source, bins),))])

    def _combined(self, call: OperatorCall, name: str) -> _Spectrum | None:
        operands = [value for key, value in call.leading().items() if key in ("self", "other", "mat2")]
        operands = list(call["tensors"]) if "tensors" in call else operands
        plain = [operand for operand in operands if not (isinstance(operand, torch.Tensor) and self.has(operand))]
        found = [self._of(operand) for operand in operands if isinstance(operand, torch.Tensor) and self.has(operand)]
        spectra = [spectrum for spectrum in found if spectrum and found[0] and spectrum.size == found[0].size]
        if len(spectra) < len(found) or not call.results[0].is_complex() or isinstance(call.get("alpha"), complex):
            return None
        signals, size = [spectrum.signal for spectrum in spectra if spectrum.signal], spectra[0].size
        if name in (*_ADD, *_COPY) and not plain and len({id(spectrum.signal) for spectrum in spectra}) == 1:
            return _with_taps(size, (lag for spectrum in spectra for lag in spectrum.lags), spectra[0].signal)
        # A complex factor would turn the phase, which no window does.
        are_gains = all(not (call.is_traced(operand) or torch.as_tensor(operand).is_complex()) for operand in plain)
        is_product = name in _MULTIPLY or (name == "div" and len(plain) == 1 and plain[0] is operands[1])
        if is_product and are_gains and len(signals) <= 1:
            return _with_taps(
                size, map(sum, product(*(spectrum.lags for spectrum in spectra))), next(iter(signals), None)
            )
        return None

    def _convolved(self, call: OperatorCall, dim: int, spectrum: _Spectrum) -> DependencyMap:
        assert spectrum.signal is not None
        (length,), lags, size = spectrum.signal.shape, spectrum.lags, spectrum.size
        shape = tuple(length if other == dim else n for other, n in enumerate(call.shape))
        signal = spectrum.signal.reshaped([length if other == dim else 1 for other in range(len(shape))]).broadcast(
            shape
        )
        call.operation.learned, filled = True, length - self._zeros_at_the_end(spectrum.signal)
        step: Step = Window(len(lags), dilation=lags.step, before=lags[-1], after=size - length - lags[0])
        if lags[0] < 0 or filled + lags[-1] > size:
            signal = (
                call.forked(call.results[0]).along(signal, {dim: Window(after=size - length)})
                if size > length
                else signal
            )
            step = Window(len(lags), dilation=lags.step, before=lags[-1], after=-lags[0], mode="circular")
        elif lags.step == 1 and len(lags) >= filled:
            step = Scan(Window(before=lags[0], after=size - length - lags[0]))
        return call.along(signal, {dim: step})

    def _zeros_at_the_end(self, signal: DependencyMap) -> int:
        """Counts the zeros that a pad has just put after the signal."""
        pending_layer = self._builder.pending.layers[signal.terms[0].layer]
        is_a_pad = (
            signal.is_layer_output and pending_layer.operation is not None and pending_layer.operation.pads_with_zeros
        )
        steps = [step for step in pending_layer.edges[0].steps if step != SAME] if is_a_pad else []
        in_order = any(signal.terms[0].grid_dim(axis) == 0 for axis in range(len(pending_layer.size)))
        return max(0, steps[0].after) if in_order and len(steps) == 1 and isinstance(steps[0], Window) else 0

"""Notices that a model has changed since its stream was made.

A stream uses some weights as they are and others in a rearranged copy, so a change would reach only a part of it.
"""

import torch
from torch import Tensor

from rfcli.errors import RfcliError
from rfcli.model.isolation import isolation
from rfcli.model.memory import has_own_values
from rfcli.stream.comparison import as_real
from rfcli.stream.live.offline import Offline

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLES = 61
_TOLERANCE = 1e-4
"""Of the largest result. Another number of threads changes the last digits."""
_AGAIN = "since its stream was made. Call rfcli.streaming again"


class ModelWatch:
    def __init__(self, offline: Offline, length: int) -> None:
        """`length` is that of a short input which the model takes."""
        self._offline, self._model, self._signal = offline, offline.loaded_model.model, offline.noise(length)
        self._weights, self._attributes = self._current_weights(), self._current_attributes()
        self._results = self._current_results()

    def _current_weights(self) -> list[object]:
        return list(map(_checksum, self._model.parameters()))

    def _current_attributes(self) -> list[object]:
        modules = self._model.modules()
        values = (value for module in modules for value in (*vars(module).values(), *module.buffers(recurse=False)))
        kept = (value for value in values if isinstance(value, Tensor | int | float | str))
        return [_checksum(value) if isinstance(value, Tensor) else value for value in kept]

    def _current_results(self) -> list[Tensor]:
        with isolation(self._offline.loaded_model.name):
            return list(self._offline.results(self._signal).values())

    def require_no_change(self) -> None:
        if self._current_weights() != self._weights:
            raise RfcliError(f"the model's weights have changed {_AGAIN}")
        # A buffer or an attribute may be a cache or a count, which changes no result.
        if (attributes := self._current_attributes()) != self._attributes:
            self.require_same_results()
            self._attributes = attributes

    def require_same_results(self) -> None:
        """Runs the model, and so also notices a change that lies outside its modules."""
        for old, new in zip(self._results, self._current_results()):
            largest = float(old.abs().nan_to_num(0, 0, 0).max()) if old.dtype != torch.bool and old.numel() else 0
            if old.shape != new.shape or not torch.allclose(old, new, 0, _TOLERANCE * largest, equal_nan=True):
                raise RfcliError(f"the model's results have changed {_AGAIN}")


def _checksum(tensor: Tensor) -> object:
    """Returns the sum of a tensor's bits, which is exact, and some of its elements, which show another order."""
    if not has_own_values(tensor) or tensor.is_quantized:
        return None
    real = as_real(tensor.detach())
    bits = real.view(_INTEGERS[real.element_size()]).flatten()
    return tensor.dtype, tensor.device, int(bits.sum()), bits[:: len(bits) // _SAMPLES + 1].tolist()

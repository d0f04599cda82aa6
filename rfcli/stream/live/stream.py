"""The streaming version of a model, as its users call it."""

import ast
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from rfcli.errors import RfcliError
from rfcli.model.operators import without_autograd
from rfcli.model.places import first_line
from rfcli.stream.live.engine import Engine, Generated
from rfcli.stream.live.model_watch import ModelWatch
from rfcli.units import counted

Export = Callable[["Stream", "str | PathLike[str]"], None]


class Stream:
    """Runs a model live. `push` and `flush` keep the state themselves, and `step` leaves that to its caller.

    A model with several outputs gives a tuple or a dict of them, and a tuple for `delay` and for `warm_up`.
    """

    def __init__(self, generated: Generated, export: Export) -> None:
        self.generated, self._export, offline = generated, export, generated.offline
        with without_autograd():
            self.engine = Engine(generated)
            self._function = self.engine.compiled()
        timing, outputs = self.engine.step.timing, generated.graph.outputs
        self.hop = generated.hop
        """The number of samples that `step` takes."""
        self.max_length = generated.max_length
        """The most samples that a stream can take; None if there is no limit."""
        self.outputs_per_hop = [node.type.time.rate * self.hop // offline.period for node in outputs.values()]
        self.delays = [-timing.made[node] for node in outputs.values()]
        self.warm_ups = [timing.warm_up.get(node, 0) for node in outputs.values()]
        self._keys = _keys(list(outputs))
        self._watch = ModelWatch(offline, generated.recorded)
        self._chunks = offline.noise(self.hop)
        self._examples = [given.example for given in offline.inputs]
        self._states = self.engine.step.initial_state()
        self._types = [(tensor.shape, tensor.dtype) for tensor in (*self._chunks, *self._states)]

    @property
    def delay(self) -> Any:
        """The number of zeros that the steps give before the first output."""
        return tuple(self.delays) if self.delays[1:] else self.delays[0]

    @property
    def warm_up(self) -> Any:
        """The number of outputs after the delay in which the steps differ from the offline model."""
        return tuple(self.warm_ups) if self.warm_ups[1:] else self.warm_ups[0]

    def __repr__(self) -> str:
        figures = f"hop={self.hop}, delay={self.delay}, warm_up={self.warm_up}, max_length={self.max_length}"
        return f"<Stream of {self.generated.offline.loaded_model.name}: {figures}>"

    def push(self, *chunks: Tensor) -> Any:
        """Takes any number of samples, and returns the outputs that are ready, which may be none."""
        given = self._completed(chunks)
        count = self._steps_in(given)
        self._require_room(self.engine.length + count)
        if not self.engine.length:
            self._watch.require_no_change()
        try:
            with without_autograd():
                return self._shaped(self.engine.push(given, count))
        except (IndexError, RuntimeError) as error:
            raise _failure(error) from error

    def flush(self) -> Any:
        """Ends the stream, and returns the rest of the offline result. The next push starts a new stream."""
        self._watch.require_no_change()
        if self.engine.runs_the_model_to_end:
            self._watch.require_same_results()
        with torch.no_grad():
            return self._shaped(self.engine.flush())

    def reset(self) -> None:
        """Drops what has been pushed."""
        self.engine.reset()

    def initial_state(self) -> list[Tensor]:
        """Returns the state for the first `step`. It is all zeros."""
        self._watch.require_no_change()
        return self.engine.step.initial_state()

    def step(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Takes `(*inputs, *state)` for one hop, and returns `(*outputs, *state)`. It changes none of them."""
        try:
            is_usual = [(tensor.shape, tensor.dtype) for tensor in tensors] == self._types
        except AttributeError:
            is_usual = False
        if not is_usual:
            tensors = self._checked(tensors)
        if self.max_length:
            self._require_room(self.engine.step.periods_in(tensors[len(self._chunks) :]) * self._period + self.hop)
        try:
            with without_autograd():
                return self._function(*tensors)
        except (IndexError, RuntimeError) as error:
            raise _failure(error) from error

    def export(self, path: "str | PathLike[str]") -> None:
        """Writes `step` as an ONNX file, once onnxruntime has given the offline result with it."""
        if not isinstance(path, str | PathLike):
            raise RfcliError(f"export takes the path of a file, got {path!r}")
        self._watch.require_no_change()
        self._export(self, path)

    @property
    def _period(self) -> int:
        return self.generated.offline.period

    def _shaped(self, outputs: Sequence[Tensor]) -> Any:
        if self._keys:
            return dict(zip(self._keys, outputs))
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def _require_room(self, length: int) -> None:
        if self.max_length and length > self.max_length:
            raise RfcliError(f"this stream ends at max_length, {self.max_length:,} steps. Start a new one")

    def _completed(self, given: Sequence[Tensor]) -> list[Tensor]:
        """Returns all the inputs. Those that are no signal may be left out if they were given as example tensors."""
        dims = self.generated.offline.time_dims
        if len(given) == len(dims):
            return list(given)
        signals = iter(given)
        filled = [example if dim is None else next(signals, None) for dim, example in zip(dims, self._examples)]
        if any(tensor is None for tensor in filled) or next(signals, None) is not None:
            raise RfcliError(f"the stream takes {counted(len(dims), 'input')}, but got {len(given)}")
        return [tensor for tensor in filled if tensor is not None]

    def _steps_in(self, chunks: Sequence[Tensor]) -> int:
        """Returns the number of samples in some inputs, which must be like the model's in all else."""
        dims, counts = self.generated.offline.time_dims, set[int]()
        for number, (chunk, like, dim) in enumerate(zip(chunks, self._chunks, dims), 1):
            _require_alike(chunk, like, dim, f"input {number}" if dims[1:] else "a chunk")
            counts.update(() if dim is None else [chunk.shape[dim]])
        if len(counts) > 1:
            raise RfcliError(f"the signals must be equally long, but have {min(counts)} and {max(counts)} steps")
        return counts.pop()

    def _checked(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        step, first = self.engine.step, len(tensors) - len(self._states)
        if first < 1:
            states = counted(len(self._states), "state")
            raise RfcliError(
                f"step takes a chunk and {states}, as in step(chunk, *state), but got {len(tensors)} values"
            )
        chunks = self._completed(tensors[:first])
        if (count := self._steps_in(chunks)) != self.hop:
            raise RfcliError(
                f"step takes one hop, which is {counted(self.hop, 'step')}, but got {count}. push takes any"
            )
        for number, (state, like) in enumerate(zip(tensors[first:], self._states)):
            dim = step.slots[number].node.type.time.dim if number in step.growing_slots else None
            _require_alike(state, like, dim, f"state {number}")
        return *chunks, *tensors[first:]


def _failure(error: Exception) -> RfcliError:
    """Returns the error for values that an operator refuses, such as a token beyond the vocabulary."""
    return RfcliError(f"the stream fails on these values, with {first_line(error)}")


def _require_alike(given: object, like: Tensor, open_dim: int | None, name: str) -> None:
    if isinstance(given, Tensor) and (given.dtype, given.device, given.dim()) == (like.dtype, like.device, like.dim()):
        sizes = enumerate(zip(given.shape, like.shape))
        if all(size == wanted or dim == open_dim for dim, (size, wanted) in sizes):
            return
    got = _described(given, None) if isinstance(given, Tensor) else f"a {type(given).__name__}"
    raise RfcliError(f"{name} must be {_described(like, open_dim)}, but is {got}")


def _described(tensor: Tensor, open_dim: int | None) -> str:
    shape = ", ".join("any" if dim == open_dim else str(size) for dim, size in enumerate(tensor.shape))
    kind = str(tensor.dtype).removeprefix("torch.")
    return f"a tensor [{shape}] of {kind}" + f" on {tensor.device}" * (not tensor.is_cpu)


def _keys(names: list[str]) -> list[str] | None:
    """Returns the keys of a model's outputs, if there are several and it returns them in one dict.

    >>> _keys(["output['audio']", "output['mask']"]), _keys(["output[0]", "output[1]"])
    (['audio', 'mask'], None)
    """
    keys = [name.removeprefix("output[").removesuffix("]") for name in names]
    is_a_dict = len(keys) > 1 and all(key.startswith("'") and "][" not in key and "]." not in key for key in keys)
    return list(map(ast.literal_eval, keys)) if is_a_dict else None

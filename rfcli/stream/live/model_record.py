"""Records a run of a model, with each write in place turned into an operator that writes to nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from rfcli.model.foreign import Labelled, as_lowered
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import (
    SHAPE_ONLY,
    Invocation,
    after_each_module,
    out_of_place,
    plain_name,
    shares,
    tensors_in,
)
from rfcli.model.places import current_place, current_site
from rfcli.model.runner import run_on
from rfcli.stream.live.record import Call, Origin, Recorder, Value, replaced
from rfcli.stream.live.thresholds import Comparisons, noting_comparisons

aten = torch.ops.aten
DRAWS = {
    *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "randperm", "normal", "uniform"),
    *("bernoulli", "multinomial", "poisson", "exponential", "geometric", "cauchy", "log_normal", "random"),
    "native_dropout",
}
FILLS = {*SHAPE_ONLY, "fill", "zero", "zeros", "ones", "full", "empty", "empty_strided"} - DRAWS
"""The operators whose result holds one number throughout."""
_KEPT_WHOLE = (
    *(
        "linear",
        "matmul",
        "scaled_dot_product_attention",
        "softmax",
        "log_softmax",
        "log_sigmoid",
        "prelu",
        "stft",
        "istft",
        "fft_",
    ),
    *("lstm", "gru", "rnn_", "layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm", "max_pool"),
    *("avg_pool", "adaptive_", "upsample_", "_upsample_", "pad", "repeat_interleave"),
)
"""The starts of the names of composite operators that have a rule, or that run faster whole. Others are decomposed."""
_COPIES = {"clone", "alias", "detach", "lift_fresh", "expand", "view", "_unsafe_view", "slice", "_to_copy"}
"""The operators that change nothing if their result has the shape and the type of their argument."""
_WITHOUT_AN_OPERATOR = ("tolist", "numpy", "__array__")
"""The methods that read a tensor's values and call no operator to do so."""
_RESHAPES = {"reshape", "unsqueeze", "squeeze"}


class _View(NamedTuple):
    """How a tensor was taken from another one, whose memory it shares."""

    parent: Tensor
    func: Any
    args: dict[str, Any]


@dataclass(frozen=True)
class Record:
    """The operators of one run of a model."""

    inputs: list[Value]
    outputs: dict[str, Value]
    calls: list[Call]
    readouts: list[tuple[Value, Origin]]
    """The tensors whose values the model took into Python, as an `if` does. What it did with them is not recorded."""
    comparisons: Comparisons


def record_of(loaded_model: LoadedModel, tensors: Sequence[Tensor], variable: Sequence[int]) -> Record:
    """Runs the model, which may write to `tensors`. Those with the indices `variable` count as variable."""
    recorder = _ModelRecorder(loaded_model.model, [tensors[index] for index in variable])
    outputs = run_on(loaded_model, tensors, recorder.recording)
    values = {name: recorder.value_of(tensor) for name, tensor in outputs.items()}
    return Record(recorder.inputs, values, recorder.calls, recorder.readouts, recorder.comparisons)


class _Readouts(TorchFunctionMode):
    """Being active, it also keeps `nn.MultiheadAttention` off its fused path."""

    def __init__(self, note: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _WITHOUT_AN_OPERATOR and isinstance(args[0], Tensor):
            self._note(args[0])
        return func(*args, **(kwargs or {}))


class _ModelRecorder(Recorder):
    def __init__(self, model: nn.Module, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs)
        self._names = {id(module): name for name, module in model.named_modules()}
        self._running: list[nn.Module] = []
        self.comparisons: Comparisons = {}
        self.readouts: list[tuple[Value, Origin]] = []
        self._tensors = list(inputs)
        """Every tensor that was seen, so that no other takes its id."""
        self._views: dict[int, _View] = {}
        self._writes: Counter[object] = Counter()
        """The number of writes to each storage so far."""
        self._writes_seen: dict[int, int] = {}
        """For each tensor, how many writes to its storage its value reflects."""
        self._constants: defaultdict[object, list[Value]] = defaultdict(list)
        """The constants whose tensors lie in each storage."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            as_lowered(),
            register_module_forward_pre_hook(lambda module, args: self._running.append(module)),
            after_each_module(self._leave),
            _Readouts(self._at_readout),
            noting_comparisons(self.comparisons),
            super().recording(),
        ):
            yield
        for storage in self._writes:  # The isolation undoes a write to the model's own tensors.
            self._set_constants_aside(storage)

    def _at_readout(self, tensor: Tensor) -> None:
        self.readouts.append((self.value_of(tensor), self._origin(aten.item.default)))

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def _origin(self, func: Any) -> Origin:
        module = next((module for module in reversed(self._running) if self._names.get(id(module))), None)
        name = operator = plain_name(func).strip("_")
        if isinstance(module, Labelled):
            return Origin(module.label.name, module.label.place, (), operator)
        if module is not None:
            is_stock = type(module).__module__.startswith("torch.nn")
            name = self._names[id(module)] + ("" if is_stock else f".{name}")
        return Origin(name, current_place(), current_site(), operator)

    def _is_variable(self, call: Call) -> bool:
        return call.name in DRAWS or (call.name not in FILLS and super()._is_variable(call))

    def value_of(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._values:
            self._set(tensor, Value(tensor, tuple(tensor.shape)))
        elif self._writes_seen.get(id(tensor), 0) < self._writes[_storage(tensor)]:
            self._set(tensor, self._after_a_write(tensor))
        return self._values[id(tensor)]

    def _after_a_write(self, tensor: Tensor) -> Value:
        """Returns the value of a tensor whose memory was written to through another."""
        if view := self._views.get(id(tensor)):
            return self._viewed(view, tensor)
        # No rule knows this operator, so a stream that needs the value is refused.
        return self._add(aten.set.default, {"self": self._values[id(tensor)]}, [tensor])[0]

    def _viewed(self, view: _View, tensor: Tensor) -> Value:
        parent = self.value_of(view.parent)
        if view.func is aten.alias.default:
            return parent
        return self._add(view.func, view.args | {next(iter(view.args)): parent}, [tensor])[0]

    def _set(self, tensor: Tensor, value: Value) -> None:
        self._tensors.append(tensor)
        self._values[id(tensor)], self._writes_seen[id(tensor)] = value, self._writes[_storage(tensor)]
        if not value.is_variable and value.tensor is tensor:
            self._constants[_storage(tensor)].append(value)

    def _set_constants_aside(self, storage: object) -> None:
        for value in self._constants.pop(storage, ()):
            value.tensor = value.tensor.clone()

    def _at_operator(self, invoked: Invocation) -> Any:
        if invoked.has_decomposition and not invoked.name.startswith(_KEPT_WHOLE):
            with self._hook:
                return invoked.run_decomposed()
        if invoked.name in ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind"):
            return self._split(invoked)
        if invoked.written:
            return self._written(invoked)
        args, results = replaced(invoked.named, Tensor, self.value_of), tensors_in([invoked.result])
        source = invoked.inputs[0] if invoked.inputs else None
        for tensor in invoked.inputs if isinstance(invoked.result, int | float | complex) else ():
            self._at_readout(tensor)
        if results and results[0] is source:
            return invoked.result
        if "empty" in invoked.name:
            results[0].zero_()  # Otherwise it would differ between the records.
        func = invoked.func
        if source is not None and invoked.name in _COPIES and _is_alike(source, results[0]):
            func = aten.alias.default
            self._set(results[0], self.value_of(source))
        else:
            if invoked.name in ("view", "_unsafe_view") and "size" in args:
                func, args = aten.reshape.default, {"self": args["self"], "shape": args["size"]}
            written = _last_written(args) if invoked.name == "select" else None
            for result, value in zip(results, [written] if written else self._add(func, args, results)):
                self._set(result, value)
        if source is not None and len(results) == 1 and shares(source, results[0]):
            self._views[id(results[0])] = _View(source, func, args)
        return invoked.result

    def _split(self, invoked: Invocation) -> list[Tensor]:
        """Takes each piece by itself, so that the number of a call's results does not depend on the length."""
        whole, dim, pieces, start = invoked.inputs[0], invoked.named["dim"], [], 0
        for index, piece in enumerate(invoked.result):
            with self._hook:
                if invoked.name == "unbind":
                    pieces.append(aten.select(whole, dim, index))
                else:
                    pieces.append(aten.slice(whole, dim, start, start := start + piece.shape[dim]))
        return pieces

    def _written(self, invoked: Invocation) -> Any:
        target, func = invoked.written[0], out_of_place(invoked.func) or invoked.func
        args = {name: value for name, value in invoked.named.items() if name not in invoked.outs}
        copied = None
        if invoked.name in ("copy", "fill") and invoked.inputs[1:]:
            with self._hook:
                copied = invoked.inputs[1].to(target.device, target.dtype).expand(target.shape).clone()
        args = replaced(args, Tensor, self.value_of)
        self._set_constants_aside(_storage(target))
        result = invoked.run()
        value = self._add(func, args, [target])[0] if copied is None else self.value_of(copied)
        if "inplace_view" not in invoked.tags:
            self._writes[_storage(target)] += 1
        self._set(target, value)
        while "inplace_view" not in invoked.tags and (view := self._views.get(id(target))):
            target, value = view.parent, self._scattered(view, value)
            self._set(target, value)
        return result

    def _scattered(self, view: _View, value: Value) -> Value:
        """Returns what a view's parent holds once the view holds `value`."""
        name, args = plain_name(view.func), dict(view.args)
        if name == "alias":
            return value
        if name in _RESHAPES:
            func, args = aten.reshape.default, {"self": value, "shape": list(view.parent.shape)}
        elif name in ("transpose", "t"):
            func, args["self"] = view.func, value
        elif name == "permute":
            dims = [dim % view.parent.dim() for dim in args["dims"]]
            func, args = view.func, {"self": value, "dims": sorted(range(len(dims)), key=dims.__getitem__)}
        else:
            func = {"slice": aten.slice_scatter, "select": aten.select_scatter}.get(name, aten.set).default
            args |= {"self": self._before_the_write(view.parent), "src": value}
        return self._add(func, args, [view.parent])[0]

    def _before_the_write(self, tensor: Tensor) -> Value:
        """Returns what a tensor held before the write that is being recorded."""
        self._writes[_storage(tensor)] -= 1
        value = self.value_of(tensor)
        self._writes[_storage(tensor)] += 1
        return value


def _last_written(select: dict[str, Any]) -> Value | None:
    """Looks through writes to single steps, so that a loop which reads its own results shows what each turn reads.

    Returns what was written at the selected index. Otherwise points `select` at the tensor before those writes.
    """
    while (write := select["self"].call) and write.name == "select_scatter" and write.args["dim"] == select["dim"]:
        length = select["self"].shape[select["dim"]]
        if write.args["index"] % length == select["index"] % length:
            written: Value = write.args["src"]
            return written
        select["self"] = write.args["self"]
    return None


def _storage(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout == torch.strided else id(tensor)


def _is_alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)

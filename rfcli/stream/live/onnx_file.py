"""Writes the step of a stream as an ONNX file, and holds that file against the offline model in onnxruntime."""

import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

import rfcli
from rfcli.errors import CannotStream
from rfcli.frontends.onnx.metadata import OfflineLength, StreamMetadata
from rfcli.model.isolation import isolation
from rfcli.model.operators import without_autograd, without_onnx_log
from rfcli.model.places import first_line
from rfcli.model.sandbox import quietly
from rfcli.stream.comparison import as_real
from rfcli.stream.live.complex_numbers import real_program
from rfcli.stream.live.onnx_rewrites import FOR_ONNX
from rfcli.stream.live.operation import refusal
from rfcli.stream.live.program import Program
from rfcli.stream.live.record import replaced
from rfcli.stream.live.rewrites import optimised
from rfcli.stream.live.stream import Stream
from rfcli.stream.live.validation import Validation

_OPSET = 18


def step_graph(stream: Stream) -> bytes:
    """Returns the content of the file. Raises `CannotStream` unless it gives the offline result."""
    names = _Names(stream)
    model = _exported(stream, names)
    model.producer_name, model.producer_version = "rfcli", rfcli.__version__
    onnx.helper.set_model_props(model, names.metadata().as_properties())
    content: bytes = model.SerializeToString()
    _require_same_results(stream, content, names)
    return content


class _Names:
    """The names of the file's inputs and outputs."""

    def __init__(self, stream: Stream) -> None:
        self._stream, step, given = stream, stream.engine.step, stream.generated.offline.inputs
        self.inputs = ["chunk"] if len(given) == 1 else [each.name or f"input_{n}" for n, each in enumerate(given)]
        count = len(stream.delays)
        self.outputs = ["output"] if count == 1 else [f"output_{n}" for n in range(count)]
        self.states = [f"state_{n}" for n in range(len(step.slots))] + ["counter"] * step.has_counter
        self.next_states = [f"next_{name}" for name in self.states]

    def metadata(self) -> StreamMetadata:
        stream, generated = self._stream, self._stream.generated
        # A complex tensor is given as pairs of real numbers.
        layouts = (each.layout + "C" * bool(each.dtype and each.dtype.is_complex) for each in generated.offline.inputs)
        return StreamMetadata(
            hop=stream.hop,
            layouts=dict(zip(self.inputs, layouts)),
            states=dict(zip(self.states, self.next_states)),
            time_dims=dict(zip(self.outputs, (node.type.time.dim for node in generated.graph.outputs.values()))),
            delay=dict(zip(self.outputs, stream.delays)),
            warm_up=dict(zip(self.outputs, stream.warm_ups)),
            lengths=dict(zip(self.outputs, map(OfflineLength.of, generated.length_fns))),
            max_length=stream.max_length,
        )


class _Limit(nn.Module):
    """Makes a step fail once its stream is too long. onnxruntime's error has this module's name in it."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most, self._has_room = most, torch.ones(1, dtype=torch.bool)

    def forward(self, so_far: Any, output: Tensor) -> Tensor:
        has_room = self._has_room.to(output.device)[so_far // (self._most + 1)]
        return output & has_room if output.dtype == torch.bool else torch.where(has_room, output, output.new_zeros(()))


class _Module(nn.Module):
    def __init__(self, program: Program, stream: Stream) -> None:
        super().__init__()
        instructions = [each._replace(args=replaced(each.args, Tensor, Tensor.detach)) for each in program.instructions]
        self._program, self._step = Program(program.inputs, instructions, program.outputs), stream.engine.step
        self._first_state, self._has_limit = len(stream.generated.graph.inputs), bool(stream.max_length)
        periods = ((stream.max_length or stream.hop) - stream.hop) // stream.generated.offline.period
        rate = self._step.timing.growing[0].type.time.rate if self._step.timing.growing else 1
        self.the_stream_ends_at_max_length = _Limit(periods * rate)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        (first, *others), step = self._program(*tensors), self._step
        if not self._has_limit:
            return first, *others
        so_far: Tensor | int = tensors[-1]
        if step.timing.growing:
            so_far = tensors[self._first_state + step.growing_slots[0]].shape[step.timing.growing[0].type.time.dim]
        return self.the_stream_ends_at_max_length(so_far, first), *others


def _exported(stream: Stream, names: _Names) -> onnx.ModelProto:
    step, file = stream.engine.step, io.BytesIO()
    with without_autograd():
        examples = [list(map(as_real, example)) for example in step.examples]
        program = optimised(real_program(step.program, step.examples[0]), examples, FOR_ONNX)
    growing: dict[str, dict[int, str]] = {}
    for number in step.growing_slots:
        dim = step.slots[number].node.type.time.dim
        growing |= {names.states[number]: {dim: f"past_{number}"}, names.next_states[number]: {dim: f"all_{number}"}}
    try:
        with quietly(), warnings.catch_warnings(action="ignore"), torch.no_grad(), without_onnx_log():
            torch.onnx.export(
                _Module(program, stream),
                tuple(examples[-1]),
                file,  # type: ignore[arg-type]
                input_names=[*names.inputs, *names.states],
                output_names=[*names.outputs, *names.next_states],
                dynamic_axes=growing,
                opset_version=_OPSET,
                dynamo=False,  # The newer exporter takes seconds to start.
            )
    except RuntimeError as error:
        problem = f"PyTorch cannot write it as ONNX: {first_line(error)}"
        origins = (node.origin for node in stream.generated.graph.nodes if node.origin.operator)
        origin = next((origin for origin in origins if re.search(rf"::_?{origin.operator}\b", problem)), None)
        raise (refusal(origin, f"streams, but {problem}") if origin else CannotStream(problem)) from None
    return onnx.load_model_from_string(file.getvalue())


def _require_same_results(stream: Stream, content: bytes, names: _Names) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    types = [node.type for node in stream.generated.graph.outputs.values()]

    def step(*tensors: Tensor) -> Sequence[Tensor]:
        feeds = {name: as_real(tensor).numpy(force=True) for name, tensor in zip(names.inputs + names.states, tensors)}
        results = list(map(torch.from_numpy, session.run(None, feeds)))
        for number, type in enumerate(types):
            results[number] = (torch.view_as_complex(results[number]) if type.dtype.is_complex else results[number]).to(
                type.device
            )
        return results

    with isolation(stream.generated.offline.loaded_model.name):
        try:
            session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
            validation = Validation(stream.engine)
            mismatch = validation.step_by_step(step, "in onnxruntime") or validation.overflows(step)
        except Exception as error:  # onnxruntime's errors share no other base.
            raise CannotStream(f"onnxruntime cannot run its step: {first_line(error)}") from None
    if mismatch:
        origin = stream.generated.graph.outputs[mismatch.output].origin
        raise refusal(origin, f"streams, but its step graph {mismatch.text}")

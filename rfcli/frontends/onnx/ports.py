"""The inputs that a graph declares, the values of the constant ones, and trial values for the rest."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import torch
from onnx import ValueInfoProto
from torch import Tensor

from rfcli.errors import Place, RfcliError, listing, suggest
from rfcli.frontends.onnx.converters.table import DTYPES
from rfcli.frontends.onnx.file import OnnxFile, all_nodes
from rfcli.frontends.onnx.sizes import require_input_size

_SAMPLE_RATE_NAME = re.compile(r"sr|fs|(sampl\w+_?)?rate", re.IGNORECASE)
_BATCH_NAME = re.compile(r"batch|^(b|bs|n)$", re.IGNORECASE)
_TIME_NAME = re.compile(r"time|seq|step|frame|len|^t$", re.IGNORECASE)
_WAVEFORM, _FRAMES, _SIDE, _VOXELS = (1920, 16000, 512), (128, 1920), (224, 256), (32,)
"""The sizes to try for a dynamic dimension."""


@dataclass(frozen=True)
class Port:
    """An input that a graph declares."""

    name: str
    dtype: torch.dtype
    dims: tuple[int | str, ...] | None
    """The declared shape, with a string for each dynamic dimension; None if not even the rank is declared."""
    batch_dim: int | None = 0

    def takes(self, shape: Sequence[int]) -> bool:
        """Whether a tensor of this shape fits the declared shape."""
        if self.dims is None:
            return True
        return len(shape) == len(self.dims) and all(
            isinstance(dim, str) or dim == size for dim, size in zip(self.dims, shape)
        )

    @property
    def open_dims(self) -> list[int]:
        """The indices of the dynamic dimensions."""
        return [dim for dim, size in enumerate(self.dims or ()) if isinstance(size, str)]

    @property
    def open_lengths(self) -> list[int]:
        """The indices of the dynamic dimensions other than the batch."""
        return [dim for dim in self.open_dims if dim != self.batch_dim]

    @property
    def signal_lengths(self) -> list[int]:
        """The dynamic lengths of this input as the signal, which has no batch if it is a vector."""
        return self.open_dims if len(self.dims or ()) == 1 else self.open_lengths

    @property
    def tells_a_length(self) -> bool:
        """Whether the input's name, dtype and rank suggest that it holds sequence lengths."""
        return "len" in self.name and not self.dtype.is_floating_point and len(self.dims or "?") == 1

    @property
    def shows_time_first(self) -> bool:
        """Whether its first dimension is named as time, or its second is a batch: by its name, or by its size of 1."""
        first, second = map(str, (*(self.dims or ()), "", "")[:2])
        if _BATCH_NAME.search(first) or _TIME_NAME.search(second):
            return False
        return bool(_TIME_NAME.search(first) or _BATCH_NAME.search(second) or second == "1")

    @property
    def is_encoded(self) -> bool:
        """Whether the input's name says that it comes from an encoder."""
        return self.name.startswith("encoder_")

    def __str__(self) -> str:
        return (
            f"{self.name} [{', '.join(str(size or '?') for size in self.dims)}]" if self.dims is not None else self.name
        )


def ports_of(file: OnnxFile) -> list[Port]:
    """Returns the graph's inputs, with integer scalars and vectors last. Skips weights, which old files list too."""
    stored = {stored.name for stored in file.model.graph.initializer}
    ports = [_port(value, file) for value in file.model.graph.input if value.name not in stored]
    if not ports:
        raise RfcliError("its graph has no input", Place(file.name))
    return sorted(
        ports, key=lambda port: port.dims is not None and len(port.dims) < 2 and not port.dtype.is_floating_point
    )


def _port(value: ValueInfoProto, file: OnnxFile) -> Port:
    tensor = value.type.tensor_type
    if tensor.elem_type not in DTYPES:
        raise RfcliError(f"its input {value.name} is no tensor of numbers that rfcli can make", Place(file.name))
    dims = tuple(declared.dim_value if declared.dim_value > 0 else declared.dim_param for declared in tensor.shape.dim)
    require_input_size(value.name, [size for size in dims if isinstance(size, int)], file.name)
    return Port(value.name, DTYPES[tensor.elem_type], dims if tensor.HasField("shape") else None)


def with_batch_dims(ports: Sequence[Port], signal: int, layouts: Mapping[str, str]) -> list[Port]:
    """Places each input's batch by its layout. An input that is declared like the signal has the signal's layout."""
    main = ports[signal]

    def placed(port: Port) -> Port:
        is_alike = len(port.dims or ()) == len(main.dims or ()) and port.open_dims == main.open_dims
        layout = layouts.get(port.name, layouts.get(main.name) if is_alike else None)
        return replace(port, batch_dim=layout.index("N") if "N" in layout else None) if layout else port

    return list(map(placed, ports))


def given_values(
    file: OnnxFile, ports: Sequence[Port], asked: Mapping[str, object]
) -> tuple[dict[str, Tensor], list[str]]:
    """Returns the values of the constant inputs, and notes on them.

    These are the inputs that --call-arg sets, and a sample rate that the graph compares with a constant.
    """
    known, given, notes = {port.name: port for port in ports}, {}, []
    for name, value in asked.items():
        if name not in known:
            raise RfcliError(
                f"it has no input {name!r}.{suggest(name, known, 1) or f' It has {listing(known)}.'}", Place(file.name)
            )
        try:
            tensor = torch.tensor(value, dtype=known[name].dtype)
            given[name] = (
                tensor.expand([1 if isinstance(size, str) else size for size in known[name].dims or ()])
                if not tensor.dim()
                else tensor
            )
        except (TypeError, ValueError, RuntimeError):
            raise RfcliError(f"--call-arg {name}: expected numbers, got {value!r}", Place(file.name)) from None
    for port in (port for port in ports[1:] if port.name not in given and _SAMPLE_RATE_NAME.fullmatch(port.name)):
        if (rate := _compared_with(file, port.name)) is not None and port.dims in ((), (1,)):
            given[port.name] = rate.reshape((1,) * len(port.dims)).to(port.dtype)
            notes.append(f"Only {port.name}={rate.item()} is checked; --call-arg gives that input another value.")
    if len(given) == len(ports):
        raise RfcliError("--call-arg leaves no input for the signal", Place(file.name))
    return given, notes


def _compared_with(file: OnnxFile, name: str) -> Tensor | None:
    """Returns the scalar constant that an Equal node compares this input with; None if there is none."""
    nodes = list(all_nodes(file.model.graph))
    stored = {stored.name: stored for stored in file.model.graph.initializer}
    stored |= {
        node.output[0]: node.attribute[0].t
        for node in nodes
        if node.op_type == "Constant" and node.attribute[0].name == "value"
    }
    others = (
        other
        for node in nodes
        if node.op_type == "Equal" and name in node.input
        for other in node.input
        if other in stored
    )
    return next((value for other in others if (value := file.tensor(stored[other])).numel() == 1), None)


def trial_inputs(
    ports: Sequence[Port], signal: int, shapes: dict[str, tuple[int, ...]], file: OnnxFile
) -> Iterator[list[Tensor]]:
    """Yields inputs to try, with each usual size for the dynamic dimensions of the signal and of the other inputs."""
    name = file.name
    # This operator also runs on a past that does not fit its mask, and then takes it for an empty buffer.
    starts_empty = any(node.op_type == "GroupQueryAttention" for node in all_nodes(file.model.graph))
    for port in ports:
        shape = shapes.get(port.name)
        if shape is None and port.dims is None:
            raise RfcliError(
                f"it declares no shape for its input; give one, as in --shape {port.name}=1,4,128", Place(name)
            )
        if shape and not port.takes(shape):
            raise RfcliError(f"--shape {','.join(map(str, shape))} does not fit its input {port}", Place(name))
    main = ports[signal]
    dims, dynamic_dims = main.dims or (), main.signal_lengths
    features = prod(size for size in dims if isinstance(size, int))
    is_waveform = main.dtype.is_floating_point and features <= 2 and len(dims) <= 3
    sizes = {1: _WAVEFORM if is_waveform else _FRAMES, 2: _SIDE}.get(len(dynamic_dims), _VOXELS)
    for size in (*sizes, 1) if dynamic_dims and main.name not in shapes else sizes[:1]:
        shape = shapes.get(main.name) or tuple(
            declared if isinstance(declared, int) else size if dim in dynamic_dims else 1
            for dim, declared in enumerate(dims)
        )
        symbols = {dim: length for dim, length in zip(dims, shape) if dim and isinstance(dim, str)}
        longest = max((shape[dim] for dim in dynamic_dims), default=1)
        for port in ports if main.name == "decoder_input_ids" else (port for port in ports if port.is_encoded):
            lengths = (port.dims[dim] for dim in port.open_lengths if port.dims and len(port.dims) <= 3)
            symbols = {name: longest for name in lengths if name and isinstance(name, str)} | symbols
        for rest in dict.fromkeys([0, 1, longest] if starts_empty else [1, longest, 0]):
            port_shapes = [
                shape if port is main else shapes.get(port.name) or _trial_shape(port, symbols, longest, rest)
                for port in ports
            ]
            for port, filled in zip(ports, port_shapes):
                require_input_size(port.name, filled, name)
            yield [noise_for(port, filled, longest) for port, filled in zip(ports, port_shapes)]


def _trial_shape(port: Port, symbols: dict[str, int], longest: int, rest: int) -> tuple[int, ...]:
    """Returns a further input's shape. A dynamic dimension is as the signal's of the same name, or else `rest` long."""

    def size(dim: int, declared: int | str) -> int:
        is_a_length = rest == 0 and not port.dtype.is_floating_point  # A mask spans the signal and an empty past.
        return (
            declared
            if isinstance(declared, int)
            else symbols.get(declared) or (1 if dim == port.batch_dim else longest if is_a_length else rest)
        )

    return tuple(size(*dim_and_size) for dim_and_size in enumerate(port.dims or ()))


def noise_for(port: Port, shape: Sequence[int], length: int) -> Tensor:
    """Returns seeded noise for a float input, `length` for an input of lengths, and ones for any other."""
    generator = torch.Generator().manual_seed(0)
    if port.dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(port.dtype)
    return torch.full(shape, length if port.tells_a_length else 1).to(port.dtype)

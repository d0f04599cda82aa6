"""The inputs that a graph declares, and the values of those that are no part of the signal."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from onnx import ValueInfoProto
from torch import Tensor

from rfcli.errors import Place, RfcliError, listing, suggest
from rfcli.frontends.onnx.file import OnnxFile, all_nodes
from rfcli.frontends.onnx.rows.table import DTYPES

_A_RATE = re.compile(r"sr|fs|(sampl\w+_?)?rate", re.IGNORECASE)


@dataclass(frozen=True)
class Port:
    name: str
    dtype: torch.dtype
    dims: tuple[int | str, ...] | None
    """A text for an open dimension. None if not even their number is declared."""

    def takes(self, shape: Sequence[int]) -> bool:
        if self.dims is None:
            return True
        return len(shape) == len(self.dims) and all(
            isinstance(dim, str) or dim == size for dim, size in zip(self.dims, shape)
        )

    @property
    def open_dims(self) -> list[int]:
        return [dim for dim, size in enumerate(self.dims or ()) if isinstance(size, str)]

    @property
    def tells_a_length(self) -> bool:
        return "len" in self.name and not self.dtype.is_floating_point and len(self.dims or "?") == 1

    def __str__(self) -> str:
        return (
            f"{self.name} [{', '.join(str(dim or '?') for dim in self.dims)}]" if self.dims is not None else self.name
        )


def ports_of(file: OnnxFile) -> list[Port]:
    """Gives the inputs, the signal first. Old files also list their weights as inputs."""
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
    return Port(value.name, DTYPES[tensor.elem_type], dims if tensor.HasField("shape") else None)


def given_values(
    file: OnnxFile, ports: Sequence[Port], asked: Mapping[str, object]
) -> tuple[dict[str, Tensor], list[str]]:
    """Gives the inputs that --call-arg fixes, and a sample rate that the graph asks about; and notes on them."""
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
    for port in (port for port in ports[1:] if port.name not in given and _A_RATE.fullmatch(port.name)):
        if (rate := _compared_with(file, port.name)) is not None and port.dims in ((), (1,)):
            given[port.name] = rate.reshape((1,) * len(port.dims)).to(port.dtype)
            notes.append(f"Only {port.name}={rate.item()} is checked; --call-arg gives that input another value.")
    if len(given) == len(ports):
        raise RfcliError("--call-arg leaves no input for the signal", Place(file.name))
    return given, notes


def _compared_with(file: OnnxFile, name: str) -> Tensor | None:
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

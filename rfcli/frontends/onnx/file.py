"""Reads an ONNX file and its tensors."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, external_data_helper, numpy_helper

from rfcli.errors import Place, RfcliError

OLDEST_OPSET = 7
STANDARD = ("", "ai.onnx")
"""The domain names of the standard ONNX operators."""
READ_ONLY_A_SHAPE = {"Shape", "Size", "EyeLike", "SequenceLength", "RandomNormalLike", "RandomUniformLike"}
RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class OnnxFile:
    name: str
    model: onnx.ModelProto
    """The model with its local functions inlined. External tensors stay in their files."""
    opset: int
    folder: str = ""
    """The folder that holds the external tensors."""

    def tensor(self, stored: TensorProto) -> torch.Tensor:
        copy = TensorProto()
        copy.CopyFrom(stored)  # Reading external data would put it into the model.
        try:
            return as_tensor(numpy_helper.to_array(copy, self.folder))
        except (ValueError, TypeError, OSError, onnx.checker.ValidationError) as error:
            raise RfcliError(f"the tensor {stored.name} cannot be read: {error}", Place(self.name)) from None

    def attribute(self, attribute: AttributeProto) -> Any:
        def plain(value: Any) -> Any:
            return (
                value.decode(errors="replace")
                if isinstance(value, bytes)
                else self.tensor(value)
                if isinstance(value, TensorProto)
                else value
            )

        value = onnx.helper.get_attribute_value(attribute)
        return list(map(plain, value)) if isinstance(value, list) else plain(value)


def as_tensor(array: Any) -> torch.Tensor:
    """Copies an array to a tensor. A dtype that PyTorch cannot compute with becomes int64 or float32."""
    array = np.array(array, order="C")
    if array.dtype.isbuiltin != 1 or array.dtype.name in ("uint32", "uint64"):
        array = array.astype(np.int64 if "int" in array.dtype.name else np.float32)
    return torch.tensor(array)


def read_onnx(name: str) -> OnnxFile:
    place = Place(name)
    try:
        content = Path(name).read_bytes()
    except OSError as error:
        raise RfcliError(
            "no such file" if isinstance(error, FileNotFoundError) else f"cannot read it: {error.strerror}", place
        ) from None
    _refuse_lfs_pointer(content, place)
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    opset = next((imported.version for imported in model.opset_import if imported.domain in STANDARD), None)
    if not (model.graph.output and model.opset_import):
        raise RfcliError("it is no whole ONNX model. Was it cut short when it was copied or downloaded?", place)
    if opset is not None and opset < OLDEST_OPSET:
        raise RfcliError(f"its opset is {opset}, and the oldest that rfcli reads is {OLDEST_OPSET}", place)
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    external = list(filter(external_data_helper.uses_external_data, _tensors(model.graph)))
    return OnnxFile(name, model, opset or OLDEST_OPSET, str(_follow_links(external, Path(name))))


def _refuse_lfs_pointer(start: bytes, place: Place) -> None:
    if start.startswith(_LFS_POINTER):
        raise RfcliError("it is a Git LFS pointer, not the file itself; run `git lfs pull`", place)


def _follow_links(external: list[TensorProto], model: Path) -> Path:
    """Points each external tensor to its real file, since onnx reads through no link. Returns the folder of those.

    That is the model's folder or, if the model is a link too, the folder that it leads to, as in Hugging Face's cache.
    """
    paths = [_external_file(stored, model) for stored in external]
    for folder in (model.parent.resolve(), model.resolve().parent):
        if all(path.is_relative_to(folder) for path in paths):
            break
    else:
        raise RfcliError("some of its weights are links and some are not; copy them beside it", Place(str(model)))
    for stored, path in zip(external, paths):
        for entry in (entry for entry in stored.external_data if entry.key == "location"):
            entry.value = path.relative_to(folder).as_posix()
    return folder


def _external_file(stored: TensorProto, model: Path) -> Path:
    """Returns the real path of a tensor's file. Raises unless it is whole, and belongs to the model."""
    entries = {entry.key: entry.value for entry in stored.external_data}
    location, place = entries.get("location", ""), Place(str(model))
    path = model.parent / location
    real = Path(os.path.realpath(path))
    is_named_inside = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not (real.is_relative_to(model.parent.resolve()) or (is_named_inside and real.parent == model.resolve().parent)):
        raise RfcliError(f"its weights are in {location}, outside its own folder, and are not read from there", place)
    if not path.is_file():
        raise RfcliError(f"its weights are in {location}, which is missing; keep that file beside it", place)
    with path.open("rb") as file:
        _refuse_lfs_pointer(file.read(len(_LFS_POINTER)), Place(str(path)))
    if path.stat().st_size < sum(
        int(amount) for key in ("offset", "length") if (amount := entries.get(key, "")).isdigit()
    ):
        raise RfcliError(f"its weights are in {location}, which is cut short", place)
    return real


def full_name(node: NodeProto) -> str:
    """Returns the name of a node's operator, with its domain unless that is the standard one."""
    return str(node.op_type) if node.domain in STANDARD else f"{node.domain}.{node.op_type}"


def subgraphs(node: NodeProto) -> dict[str, GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH}


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Yields the nodes of a graph and of its subgraphs."""
    for node in graph.node:
        yield node
        for inner in subgraphs(node).values():
            yield from all_nodes(inner)


def reads_of(node: NodeProto) -> list[str]:
    """Returns the names of a node's inputs, and of the values that its subgraphs take from the enclosing scope."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node).values():
        local = {value.name for value in (*graph.input, *graph.initializer)}
        local.update(name for inner in graph.node for name in inner.output)
        read = [*(name for inner in graph.node for name in reads_of(inner)), *(value.name for value in graph.output)]
        names += [name for name in read if name not in local]
    return list(dict.fromkeys(names))


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.type == AttributeProto.TENSOR)
        for inner in subgraphs(node).values():
            yield from _tensors(inner)

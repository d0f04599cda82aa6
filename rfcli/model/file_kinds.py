"""Tells what a model's file holds, from its first bytes or the names in its archive. Nothing in it is loaded."""

import os
import re
from enum import Enum

from rfcli.errors import Place, RfcliError

_NAME_THE_CODE = "Name the code that builds the model, as in model.py:Net; a check needs no trained weights"
_FOR_WEIGHTS = f"{_NAME_THE_CODE}, and `rfcli erf` takes them with --weights"
_FOR_TRANSFORMERS = "For a model of transformers, name its folder, as in hf:FOLDER"
_CONVERT = "Convert it to ONNX, as with tf2onnx, and name the .onnx file"


class FileKind(Enum):
    """Each value says what such a file is, and what to do where it cannot be loaded."""

    TORCHSCRIPT = "it is a TorchScript file"
    EXPORTED = "it is what torch.export.save wrote. Give it the ending .pt2"
    CHECKPOINT = f"it is a checkpoint that torch.save wrote, which holds no code to run. {_FOR_WEIGHTS}"
    PICKLE = f"it is a Python pickle, and rfcli unpickles none. {_NAME_THE_CODE}"
    SAFETENSORS = f"it is a safetensors checkpoint, which holds only weights. {_FOR_WEIGHTS}. {_FOR_TRANSFORMERS}"
    ORT = "it is in onnxruntime's own ORT format. Name the .onnx file that it was converted from"
    PROTOBUF = f"by its name, it is a TensorFlow graph. {_CONVERT}. If it is ONNX already, give it that ending"
    TFLITE = f"it is a TensorFlow Lite model. {_CONVERT}"
    HDF5 = f"it is an HDF5 file, such as a Keras model. {_CONVERT}"
    GGUF = "it is a GGUF checkpoint. Name the model that it was converted from, as in hf:NAME"
    ARCHIVE = f"it is a zip archive, but holds neither TorchScript nor an exported program. {_NAME_THE_CODE}"
    DAMAGED = "it is a zip archive that is damaged or cut short. Save or copy it again"
    LFS_POINTER = "it is only a Git LFS pointer. Run `git lfs pull`, or give actions/checkout `lfs: true`"


_BY_FIRST_BYTES = {
    rb"PK\x03\x04": FileKind.ARCHIVE,
    rb".{4}\0{4}\{": FileKind.SAFETENSORS,
    rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19": FileKind.CHECKPOINT,  # Before PyTorch 1.6.
    rb".{4}ORTM": FileKind.ORT,
    rb".{4}TFL3": FileKind.TFLITE,
    rb"\x80[\x02-\x05]": FileKind.PICKLE,
    rb"\x89HDF": FileKind.HDF5,
    rb"GGUF": FileKind.GGUF,
    rb"version https://git-lfs": FileKind.LFS_POINTER,
}
_BY_MEMBER = {
    "constants.pkl": FileKind.TORCHSCRIPT,
    "archive_format": FileKind.EXPORTED,
    "serialized_exported_program.json": FileKind.EXPORTED,
    "data.pkl": FileKind.CHECKPOINT,
}
"""The first of these that an archive has decides. TorchScript has a `data.pkl` as well."""


def kind_of(target: object) -> FileKind | None:
    """Returns the kind of the file that a target names. None for any other target, a spec or ONNX included."""
    # A pipe is left alone, since it can be read only once.
    if not (isinstance(target, str) and os.path.isfile(target) and os.access(target, os.R_OK)):
        return None
    with open(target, "rb") as file:
        start = file.read(32)
    kind = next((kind for pattern, kind in _BY_FIRST_BYTES.items() if re.match(pattern, start, re.DOTALL)), None)
    if kind is FileKind.ARCHIVE:
        return _kind_of_archive(target)
    return kind or (FileKind.PROTOBUF if target.lower().endswith((".pb", ".pbtxt")) else None)


def _kind_of_archive(file: str) -> FileKind:
    from zipfile import BadZipFile, ZipFile

    try:
        with ZipFile(file) as archive:
            members = {name.split("/", 1)[-1] for name in archive.namelist()}  # PyTorch puts them all in one folder.
    except (BadZipFile, NotImplementedError, ValueError):
        return FileKind.DAMAGED
    return next((kind for member, kind in _BY_MEMBER.items() if member in members), FileKind.ARCHIVE)


def require_loadable(target: object) -> None:
    """Raises if the target is a file of a known kind that rfcli does not load, or not under this name."""
    kind = kind_of(target)
    is_exported = kind is FileKind.EXPORTED and str(target).endswith(".pt2")
    if kind and not (is_exported or kind is FileKind.TORCHSCRIPT):
        raise RfcliError(kind.value, Place(str(target)))

"""Loads a target as a PyTorch model, a TorchScript file or an ONNX file."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from rfcli.errors import Place, RfcliError
from rfcli.model.built import exported_file
from rfcli.model.file_kinds import FileKind, kind_of, require_loadable
from rfcli.model.isolation import isolation, restored
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.loader import building, built_model, loaded_model_of
from rfcli.model.options import TraceOptions, is_onnx
from rfcli.model.torchscript import require_followable


@contextmanager
def load_model(
    target: object, options: TraceOptions, *, weightless: bool, segments: Sequence[int] = ()
) -> Iterator[LoadedModel]:
    """Loads a model in isolation. In the context, its code can import its siblings, and prints to standard error."""
    name = target if isinstance(target, str) else type(target).__name__
    require_loadable(target)
    with isolation(name), ExitStack() as scope:
        if kind_of(target) is FileKind.TORCHSCRIPT:
            with building(name):
                built = exported_file(name, options.arg)
        elif is_onnx(target):
            require_onnx(name)
            from rfcli.frontends.onnx.loader import onnx_model

            built, options = onnx_model(name, options)
        else:
            built = scope.enter_context(built_model(target, options, weightless, segments))
        require_followable(built.model, name, options.method or "forward")
        loaded_model = loaded_model_of(built, name, options, segments)
        if loaded_model.is_weightless and not weightless:
            raise RfcliError(f"{name} has no weights in memory, so it cannot be measured; `analyze` needs none")
        with restored(loaded_model.model):
            yield loaded_model


def require_onnx(file: str) -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise RfcliError('reading ONNX needs the extra: pip install ".[onnx]" in your clone of rfcli', Place(file))

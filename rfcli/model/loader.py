"""Loads a PyTorch target: builds the model that it names, and works out the model's inputs."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from rfcli.errors import ModelRaised, Place, RfcliError
from rfcli.model.built import Built, exported_file, is_model
from rfcli.model.gpu_code import GpuCode
from rfcli.model.hugging_face import transformers_model
from rfcli.model.imports import importable, imported, made_by
from rfcli.model.input_specs import described, guessed_input
from rfcli.model.inputs import Input
from rfcli.model.isolation import protect_arguments, running
from rfcli.model.lightning import with_lightning_example
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.methods import method_of
from rfcli.model.options import TraceOptions, is_onnx
from rfcli.model.packing import packed
from rfcli.model.places import call_user, noting_where_modules_are_built, place_of
from rfcli.model.process import seeded
from rfcli.model.runner import run_whole
from rfcli.model.zoo import timm_model, torchvision_model
from rfcli.network import TIME

NO_SIGNAL = "taken for no part of the signal"
T = TypeVar("T")
_GPU_CODE: ContextVar[GpuCode | None] = ContextVar("gpu_code", default=None)
"""That of the model whose `built_model` is open."""


def loaded_model_of(built: Built, name: str, options: TraceOptions, segments: Sequence[int]) -> LoadedModel:
    """Makes a built model ready to run: describes its inputs, initialises lazy layers, and applies the segments."""
    if is_onnx(name) and (options.method or options.stand_ins):
        raise RfcliError(f"{'--method' if options.method else '--stand-in'} is for PyTorch code", Place(name))
    method_of(built.model, options.method)
    loaded_model = replace(_loaded_model(built, name, options, sum(segments)), gpu=_GPU_CODE.get() or GpuCode())
    loaded_model.gpu.serve(built.model)
    protect_arguments(*loaded_model.arguments.args, *loaded_model.arguments.kwargs.values())
    loaded_model = _with_lazy_layers_initialised(loaded_model)
    loaded_model = packed(loaded_model, segments) if segments else loaded_model
    return _with_a_model_that_runs(loaded_model, built) if loaded_model.is_weightless else loaded_model


def _with_a_model_that_runs(loaded_model: LoadedModel, built: Built) -> LoadedModel:
    """Attaches a narrowed copy to a model without weights. Uses real weights, if it may, when either fails to run."""
    with building(loaded_model.name):
        copies = (replace(loaded_model, narrowed=copy) for copy in built.narrowed)
        with_copy = next((copy for copy in copies if _runs(copy.runnable)), None)
        if built.in_full and not (with_copy and _runs(loaded_model)):
            return replace(loaded_model, model=built.in_full())
    return with_copy or loaded_model


def _runs(loaded_model: LoadedModel) -> bool:
    try:
        run_whole(loaded_model)
    except ModelRaised:
        return False
    return True


@contextmanager
def built_model(target: object, options: TraceOptions, weightless: bool, segments: Sequence[int]) -> Iterator[Built]:
    """Builds the model that a target names. The user's sibling modules stay importable until the context ends."""
    gpu, known = GpuCode(options.stand_ins), set(sys.modules)
    with ExitStack() as scope:
        scope.callback(gpu.unload, known)
        scope.callback(_GPU_CODE.reset, _GPU_CODE.set(gpu))
        yield _built(target, options, weightless, segments, gpu, scope)


def _built(
    target: object, options: TraceOptions, weightless: bool, segments: Sequence[int], gpu: GpuCode, scope: ExitStack
) -> Built:
    if is_model(target):
        if options.arg:
            raise RfcliError("the model is built already, so it takes no arguments")
        if options.stand_ins:
            with building("the stand-ins"), gpu.emulated():
                gpu.find_kernels()
        return Built.of(target)
    if not isinstance(target, str):
        raise RfcliError(f"expected a torch.nn.Module, a target's name or a spec, got {target!r}")
    source, _, name = target.partition(":") if target.startswith("hf:") else target.rpartition(":")
    if target.endswith(".py") and source != "hf":
        raise RfcliError(f"name the model in it, as in {target}:MyModel", Place(target))
    args = dict(options.arg)
    if source not in ("", "timm", "hf") and not target.endswith(".pt2"):

        def build() -> Built:
            found = imported(source, name)
            gpu.find_kernels()
            return Built.of(made_by(found, target, args))

        return scope.enter_context(built_from_code(target, options, gpu, build))
    if options.stand_ins:
        raise RfcliError(f"--stand-in is for a model in your own code, as in file.py:NAME, and not for {target}")
    with building(target):
        if source == "hf":
            return call_user(  # type: ignore[no-any-return]
                transformers_model,
                name,
                args,
                options.project,
                is_packed=bool(segments),
                padded=options.padded,
                weightless=weightless,
            )
        if target.endswith(".pt2"):
            return exported_file(target, args)
        if source:
            return call_user(timm_model, name, args)  # type: ignore[no-any-return]
        return call_user(torchvision_model, name, args, weightless=weightless)  # type: ignore[no-any-return]


@contextmanager
def built_from_code(target: str, options: TraceOptions, gpu: GpuCode, build: Callable[[], T]) -> Iterator[T]:
    """Calls `build`, which imports the target. Code that fails for lack of CUDA is built again, on the CPU."""
    while True:
        with importable(target.rpartition(":")[0], options.project):
            was_redirected = gpu.cuda.is_seen
            try:
                with building(target), gpu.emulated():
                    made = build()
            except RfcliError:
                if was_redirected or not gpu.cuda.has_failed:
                    raise
                continue
            yield made
            return


@contextmanager
def building(target: str) -> Iterator[None]:
    """Seeds a model's construction, records the line that builds each module, and turns errors into `RfcliError`."""
    users_seed = torch.initial_seed()
    try:
        with noting_where_modules_are_built(), seeded(0):
            try:
                torch.manual_seed(0)
                yield
            finally:
                torch.manual_seed(users_seed)  # A GPU that is not yet in use will take the last seed that was set.
    except RfcliError:
        raise
    except (Exception, SystemExit) as error:
        raise RfcliError(f"loading {target} raised {type(error).__name__}: {error}", place_of(error)) from None


def _loaded_model(built: Built, name: str, options: TraceOptions, length: int) -> LoadedModel:
    """Works out the model's inputs. `length`, unless 0, is the length of time where no option sets it."""
    call_args = {**built.call_args, **options.call_arg}
    options = replace(options, examples=options.examples or built.examples, call_arg=call_args)
    defaults, guessed_from = built.inputs, None
    described_by = options if options.shape or options.examples else with_lightning_example(built.model, options)
    if not (defaults or options.shape or described_by.examples):
        guess = guessed_input(built.model, next((letters for _, letters in options.layout), None))
        if guess is None:
            problem = "its first layer does not tell the input's shape; give it, such as --shape 1,4,128"
            raise RfcliError(f"{name}: {problem}")
        defaults, guessed_from = guess[:1], guess[1]
    defaults = tuple(default.resized({TIME: length} if length else {}) for default in defaults)
    inputs, arguments = described(built.model, described_by, defaults)
    notes = [*built.notes, *_role_notes(inputs, options, bool(length))]
    if guessed_from:
        notes.append(f"The input's shape, {inputs[0]}, is a guess from {guessed_from}; --shape sets it.")
    guesses_layout = not (built.inputs or any(input_name in (None, inputs[0].name) for input_name, _ in options.layout))
    guesses_layout = guesses_layout if built.layout_is_guessed is None else built.layout_is_guessed
    loaded_model = LoadedModel(
        name, built.model, inputs, arguments, tuple(notes), guessed_from, guesses_layout, options.pick
    )
    return replace(loaded_model, method=options.method, guessed_frame=built.guessed_frame, left_out=built.left_out)


def _role_notes(inputs: Sequence[Input], options: TraceOptions, is_packed: bool) -> Iterator[str]:
    """Yields a note for each assumption about an input other than the signal."""
    for number, given in enumerate(inputs[1:], 2):
        which = f"Input {number}" + (f" ({given.name})" if given.name else "")
        if given.is_given_mask:
            yield f"{which} is taken for a fixed mask."
        elif given.counts_steps and not is_packed:
            yield f"{which} holds 0, 1, 2 and so on, and counts as fixed."
        elif given.example is not None and not (given.axes or given.is_length or options.layout[1:]):
            yield f"{which} is {NO_SIGNAL}; --layout sets that."


def _with_lazy_layers_initialised(loaded_model: LoadedModel) -> LoadedModel:
    """If the model has lazy layers, replaces it with a copy that has run once, so that they have their shapes."""
    if not any(map(nn.parameter.is_lazy, (*loaded_model.model.parameters(), *loaded_model.model.buffers()))):
        return loaded_model
    original = loaded_model.model
    # PyTorch can copy a lazy parameter, but no lazy buffer.
    lazy_buffers = filter(nn.parameter.is_lazy, original.buffers())
    lazy_kind: Any = nn.UninitializedBuffer
    copies = {id(buffer): lazy_kind(device=buffer.device, dtype=buffer.dtype) for buffer in lazy_buffers}
    loaded_model = replace(loaded_model, model=deepcopy(original, copies))
    try:
        with running(original), torch.no_grad():
            loaded_model.model.eval()
            loaded_model.run([torch.zeros(given.shape, dtype=given.dtype) for given in loaded_model.inputs])
    except Exception as error:
        message = (
            f"{loaded_model.name} raised {type(error).__name__} on an input of shape {loaded_model.inputs[0]}: {error}"
        )
        raise RfcliError(message, place_of(error)) from None
    return loaded_model

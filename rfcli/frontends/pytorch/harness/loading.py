"""From a target's name to a model with its inputs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from copy import deepcopy
from dataclasses import replace

import torch
from torch import nn

from rfcli.errors import Place, RfcliError
from rfcli.frontends.pytorch.harness.importing import import_model, importable
from rfcli.frontends.pytorch.harness.inputs import Input, guessed_input, inputs_from
from rfcli.frontends.pytorch.harness.places import noting_where_modules_are_built, place_of
from rfcli.frontends.pytorch.harness.subject import Subject
from rfcli.frontends.pytorch.harness.zoo import timm_model, torchvision_model
from rfcli.frontends.pytorch.options import TraceOptions


@contextmanager
def loaded(target: object, options: TraceOptions, *, weightless: bool) -> Iterator[Subject]:
    """Loads a model. Meanwhile its code can import its neighbours, and what it prints goes to standard error."""
    if isinstance(target, nn.Module):
        if options.arg:
            raise RfcliError("the model is built already, so it takes no arguments")
        yield subject_of(target, type(target).__name__, options)
        return
    if not isinstance(target, str):
        raise RfcliError(f"expected a torch.nn.Module, a target's name or a spec, got {target!r}")
    if target.endswith(".py"):
        raise RfcliError(f"name the model in it, as in {target}:MyModel", Place(target))
    source, _, name = target.rpartition(":")
    own_code = source not in ("", "timm")
    with redirect_stdout(sys.stderr), importable(source, options.project) if own_code else nullcontext():
        default: Input | None = None
        notes: tuple[str, ...] = ()
        try:
            with noting_where_modules_are_built(), torch.random.fork_rng([]):
                torch.manual_seed(0)
                if own_code:
                    model = import_model(source, name, dict(options.arg))
                elif source:
                    model, default = timm_model(name, dict(options.arg))
                else:
                    model, default, notes = torchvision_model(name, dict(options.arg), weightless=weightless)
        except RfcliError:
            raise
        except (Exception, SystemExit) as error:
            raise RfcliError(f"loading {target} raised {type(error).__name__}: {error}", place_of(error)) from None
        subject = subject_of(model, target, options, default)
        yield replace(subject, notes=notes + subject.notes)


def subject_of(model: nn.Module, name: str, options: TraceOptions, default: Input | None = None) -> Subject:
    guesses_layout = not (default or options.layout)
    if default or options.shape:
        return _ready(Subject(name, model, tuple(inputs_from(options, default)), layout_is_guessed=guesses_layout))
    guess = guessed_input(model, next(iter(options.layout), None))
    if guess is None:
        raise RfcliError(f"{name}: its first layer does not tell the input's shape; give it, such as --shape 1,4,128")
    inputs = tuple(inputs_from(options, guess[0]))
    note = f"The input's shape, {inputs[0]}, is a guess from {guess[1]}; --shape sets it."
    return _ready(Subject(name, model, inputs, (note,), guess[1], guesses_layout))


def _ready(subject: Subject) -> Subject:
    """Runs a copy of a model with lazy layers once, so that they take their shapes."""
    if not any(map(nn.parameter.is_lazy, (*subject.model.parameters(), *subject.model.buffers()))):
        return subject
    model = deepcopy(subject.model).eval()
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            model(*(torch.zeros(given.shape, dtype=given.dtype) for given in subject.inputs))
    except Exception as error:
        message = f"{subject.name} raised {type(error).__name__} on an input of shape {subject.inputs[0]}: {error}"
        raise RfcliError(message, place_of(error)) from None
    return replace(subject, model=model)

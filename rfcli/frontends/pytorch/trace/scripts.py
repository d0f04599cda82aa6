"""Follows calls into TorchScript, whose code has no Python frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rfcli.frontends.pytorch.trace import graph_breaks
from rfcli.frontends.pytorch.trace.recorder import Recorder
from rfcli.model.sandbox.stand_ins import patched
from rfcli.model.torchscript import hidden_action_of


@contextmanager
def watching_scripted_functions(recorder: Recorder) -> Iterator[None]:
    """Tells the recorder while a scripted function runs. One that hides its work is a graph break."""
    call = torch.jit.ScriptFunction.__call__

    def watched(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not recorder.pauses and (action := hidden_action_of(function)):
            graph_breaks.give_up(recorder, function.name, f"its TorchScript code {action}")
        recorder.open_scripts += 1
        try:
            return call(function, *args, **kwargs)
        finally:
            recorder.open_scripts -= 1

    with patched(torch.jit.ScriptFunction, "__call__", watched):
        yield

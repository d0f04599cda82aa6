"""Follows calls into TorchScript, whose code has no Python frames."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from rfcli.frontends.pytorch.trace import graph_breaks
from rfcli.frontends.pytorch.trace.recorder import Recorder
from rfcli.model.sandbox.stand_ins import patched
from rfcli.model.torchscript import hidden_action_of


@contextmanager
def watching_scripts(recorder: Recorder) -> Iterator[None]:
    """Tells the recorder while a scripted function or method runs. One that hides its work is a graph break."""
    action_of = cache(hidden_action_of)  # A loop calls one function at every step.

    def watched(call: Callable[..., Any]) -> Callable[..., Any]:
        def run(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not recorder.pauses and (action := action_of(compiled)):
                graph_breaks.give_up(recorder, compiled.name, f"its TorchScript code {action}")
            recorder.open_scripts += 1
            try:
                return call(compiled, *args, **kwargs)
            finally:
                recorder.open_scripts -= 1

        return run

    function, method = torch.jit.ScriptFunction, torch.ScriptMethod
    with (
        patched(function, "__call__", watched(function.__call__)),
        patched(method, "__call__", watched(method.__call__)),
    ):
        yield

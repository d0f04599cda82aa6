"""Keeps a running model from the world outside its process. It guards against accidents, not against malice.

In goes a run of a model. Out comes its result, or `Stopped`.

While a model runs, the functions that lead outside have stand-ins. These act only in the model's threads. An
audit hook stops what gets past them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from rfcli.model.sandbox import files, handles, system, threads
from rfcli.model.sandbox.audit import start_auditing
from rfcli.model.sandbox.console import printing_anew, printing_to_stderr, quietly
from rfcli.model.sandbox.context import Sandbox, Stopped, current_sandbox, inside
from rfcli.model.sandbox.native_calls import NativeCalls
from rfcli.model.sandbox.stand_ins import patched, standing_in


@contextmanager
def sandboxed(sandbox: Sandbox) -> Iterator[None]:
    start_auditing()
    reachable = sandbox.reachable
    with standing_in(reachable.variables.values()), handles.guarding(reachable.handles), printing_anew(), sandbox:  # noqa: SIM117
        with inside(sandbox):
            yield

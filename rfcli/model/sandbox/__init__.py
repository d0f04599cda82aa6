"""Keeps a running model from files, processes and the network. It guards against accidents, not against malice.

Input: a run of a model. Output: the run's result, or the exception `Stopped`.

While a model runs, each function with an outside effect is patched with a *stand-in*, which contains that effect.
Stand-ins act only in the model's threads. An audit hook stops what gets past them.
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
    """Runs the body inside the sandbox, with the stand-ins installed, and undoes its effects on exit."""
    start_auditing()
    reachable = sandbox.reachable
    with standing_in(reachable.variables.values()), handles.guarding(reachable.handles), printing_anew(), sandbox:  # noqa: SIM117
        with inside(sandbox):
            yield

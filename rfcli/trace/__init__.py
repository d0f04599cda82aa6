"""The PyTorch front end: runs a model under hooks and gives its layer list."""

from dataclasses import replace

from rfcli.harness.loading import loaded
from rfcli.harness.subject import Subject
from rfcli.network import Network
from rfcli.trace.lengths import with_true_lengths
from rfcli.trace.outgrown import without_outgrown_windows
from rfcli.trace.running import Trace, trace_once
from rfcli.tracing_options import TraceOptions


def full_trace(subject: Subject) -> Trace:
    first = trace_once(subject)
    return replace(first, network=without_outgrown_windows(with_true_lengths(first)))


def trace_model(model: object, options: TraceOptions) -> Network:
    """`model` is a module, or a target that names one."""
    with loaded(model, options, weightless=True) as subject:
        return full_trace(subject).network


__all__ = ["Subject", "full_trace", "loaded", "trace_model"]

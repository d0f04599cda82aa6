"""The PyTorch front end: runs a model under hooks and gives its layer list."""

from rfcli.network import Network
from rfcli.trace.lengths import with_true_lengths
from rfcli.trace.loading import loaded, subject_of
from rfcli.trace.outgrown import without_outgrown_windows
from rfcli.trace.running import trace_once
from rfcli.trace.subject import Subject
from rfcli.tracing_options import TraceOptions


def trace(subject: Subject) -> Network:
    return without_outgrown_windows(with_true_lengths(trace_once(subject)))


def trace_target(target: str, options: TraceOptions) -> Network:
    with loaded(target, options, weightless=True) as subject:
        return trace(subject)


__all__ = ["Subject", "loaded", "subject_of", "trace", "trace_target"]

"""The PyTorch front end: runs a model under hooks, and follows what each element depends on."""

from rfcli.trace.batch import RowTrace, trace_rows
from rfcli.trace.layers import Trace, trace_layers
from rfcli.trace.settings import Settings

__all__ = ["RowTrace", "Settings", "Trace", "trace_layers", "trace_rows"]

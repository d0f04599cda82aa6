"""The PyTorch front end: runs a model under hooks, and follows what each element depends on."""

from rfcli.frontends.pytorch.trace.batch import RowTrace, trace_rows
from rfcli.frontends.pytorch.trace.layers import Trace, trace_layers
from rfcli.frontends.pytorch.trace.settings import Settings

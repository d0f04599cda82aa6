"""The PyTorch front end: runs a model under hooks, and follows what each element depends on.

In goes a loaded model. Out comes a `Trace`: its layer list, and where each layer can be watched. Start at `layers.py`;
`dispatch.py` handles one operator.
"""

from rfcli.frontends.pytorch.trace.batch import RowTrace, trace_rows
from rfcli.frontends.pytorch.trace.layer_names import layer_at
from rfcli.frontends.pytorch.trace.layers import Trace, trace_layers
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.frontends.pytorch.trace.taints import TaintTrace, trace_taints

"""A step function and its states in, the layers of the whole stream out.

`one_call.py` traces a single call. `solver.py` follows each state back into the calls before. `stream_layers.py` turns
the result into ordinary layers.
"""

from rfcli.frontends.pytorch.trace.stateful.stream_layers import record_stream

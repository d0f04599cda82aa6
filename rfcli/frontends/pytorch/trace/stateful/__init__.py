"""Turns a step function and its states into the layers of the whole stream.

`one_call.py` traces a single call. `solver.py` follows each state back into the calls before. `stream_layers.py` turns
the result into ordinary layers. `start_up.py` traces the first calls, if they differ from the rest.
"""

from rfcli.frontends.pytorch.trace.stateful.stream_layers import record_stream

"""Traces rows that are sorted or selected by their values, processed, and put back, as in a mixture of experts.

The input is the operator calls that route rows. The output is the rows' dependency maps once they are back in place, or
else the call sites at which the routing may change the result.

The run pretends that a sort leaves the order as it is, and that a selection picks every row. If each row is then
processed by itself and put back by the same index, no other order or selection has more dependencies than this one.
"""

from rfcli.frontends.pytorch.trace.moe_routing.router import PRETENDED, Routing

"""Rows that are sorted or picked by the input's values, worked on, and put back, as in a mixture of experts.

In go the operators that route rows. Out come their dependency maps once the rows are back, or the sites that matter.

The run pretends that a sort leaves the order as it is, and that a selection picks every row. If each row is then
worked on by itself and goes back by the same index, any other order or selection reads no more than this one.
"""

from rfcli.frontends.pytorch.trace.moe_routing.router import PRETENDED, Routing

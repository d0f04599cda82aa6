"""Tells which values are constant: the same for any weights, input and random draw. Only those may shape a result.

In goes each operator's call. Out come its results' origins, their constant elements, and bounds on whole numbers.
"""

from rfcli.frontends.pytorch.trace.constants.parts import ConstantPart, is_soft, masked
from rfcli.frontends.pytorch.trace.constants.propagation import ConstantPropagation

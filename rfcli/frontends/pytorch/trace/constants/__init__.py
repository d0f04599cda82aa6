"""Constant propagation: finds the values that are the same for any weights, input and random draw.

Only constant values, such as a causal mask, may remove a dependency. The input is each operator call. The output is the
origin of its results, their constant elements, and bounds on their integer values.
"""

from rfcli.frontends.pytorch.trace.constants.parts import ConstantPart, is_soft, masked
from rfcli.frontends.pytorch.trace.constants.propagation import ConstantPropagation

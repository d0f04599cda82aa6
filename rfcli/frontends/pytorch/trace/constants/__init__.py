"""Tells which values are constant: the same for any weights, input and random draw. Only those may shape a result."""

from rfcli.frontends.pytorch.trace.constants.parts import ConstantPart, is_soft, masked
from rfcli.frontends.pytorch.trace.constants.propagation import ConstantPropagation

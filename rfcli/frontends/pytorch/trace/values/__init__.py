"""Tells which values are fixed: the same for any weights, input and random draw. Only those may shape a result."""

from rfcli.frontends.pytorch.trace.values.ledger import Ledger
from rfcli.frontends.pytorch.trace.values.parts import FixedPart, is_soft, masked

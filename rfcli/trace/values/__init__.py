"""Tells which values are fixed: the same for any weights, input and random draw. Only those may shape a result."""

from rfcli.trace.values.ledger import Ledger
from rfcli.trace.values.parts import FixedPart, is_soft, masked

__all__ = ["FixedPart", "Ledger", "is_soft", "masked"]

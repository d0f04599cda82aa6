"""The recurrence over a layer list: taps, reach and lookahead. Pure functions, no torch."""

from rfcli.analysis.field import Field, Reach
from rfcli.analysis.heads import Reported
from rfcli.analysis.run import Analysis, analyse

__all__ = ["Analysis", "Field", "Reach", "Reported", "analyse"]

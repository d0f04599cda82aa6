"""The receptive field recurrence over a layer list: taps, reach and lookahead. Pure functions, no torch.

Takes a `Network` and returns an `Analysis`, with a `Field` for each layer and axis. Start at `field.py`.
"""

from rfcli.analysis.answers import Answer, Breach, SignalFigures
from rfcli.analysis.evidence import (
    NO_EVIDENCE,
    Counterexample,
    CrossCheck,
    End,
    Evidence,
    Mismatch,
    Remark,
    ScenarioResult,
    SoftMask,
    StreamCheck,
    StreamRun,
    Variant,
)
from rfcli.analysis.field import MAX_STORED_BITS, Field, field_of
from rfcli.analysis.heads import Reported
from rfcli.analysis.latency import Latency
from rfcli.analysis.run import Analysis, analyse

"""The layer list: what every front end produces, and all that the analysis knows about a network.

This package defines the types that the other packages pass to each other. Start at `steps.py`.
"""

from rfcli.network.changes import Change, edited
from rfcli.network.counts import aligned, ceil_div, product, total
from rfcli.network.layers import INPUT, TIME, Boxes, Bypass, Edge, Layer, Network, NetworkInput, Output, Role, Start
from rfcli.network.length_function import LengthFunction, can_agree, length_fns_after, slowest
from rfcli.network.steps import (
    SAME,
    Contradicted,
    Gather,
    Global,
    Kernel,
    Listed,
    LocalStep,
    NoPattern,
    PaddingMode,
    Reach,
    Resample,
    ResampleMode,
    Scan,
    Step,
    Transposed,
    Unknown,
    Window,
)

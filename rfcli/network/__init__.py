"""The layer list: what every front end makes, and all that the analysis knows of a network."""

from rfcli.network.clock import Clock, can_agree, clocks_after, slowest
from rfcli.network.counts import product, total
from rfcli.network.editing import Change, edited
from rfcli.network.layers import INPUT, TIME, Boxes, Edge, Layer, Network, Output, Role
from rfcli.network.steps import (
    SAME,
    Gather,
    Global,
    Kernel,
    Listed,
    LocalStep,
    PaddingMode,
    Reach,
    Resample,
    ResampleMode,
    Scan,
    Step,
    Transposed,
    Unknown,
    Window,
    ceil_div,
)

"""The layer list: what both front ends make, and all that the analysis knows of a network."""

from rfcli.network.layers import INPUT, TIME, Edge, Layer, Network, Output
from rfcli.network.steps import (
    SAME,
    Gather,
    Global,
    LocalStep,
    PaddingMode,
    Resample,
    Scan,
    Step,
    Transposed,
    Unknown,
    Window,
    local_part,
)

__all__ = [
    "INPUT",
    "SAME",
    "TIME",
    "Edge",
    "Gather",
    "Global",
    "Layer",
    "LocalStep",
    "Network",
    "Output",
    "PaddingMode",
    "Resample",
    "Scan",
    "Step",
    "Transposed",
    "Unknown",
    "Window",
    "local_part",
]

"""Tells what each layer of a neural network sees, and whether it reads the future."""

from rfcli.api import analyze, assert_causal, check
from rfcli.errors import RfcliError
from rfcli.network import Global, Resample, Scan, Transposed, Window
from rfcli.registry import rule_for
from rfcli.report import Report
from rfcli.rules import Finding

DISTRIBUTION = "rfcli-inspector"
"""The name `rfcli` on PyPI belongs to an unrelated project."""

__all__ = [
    "Finding",
    "Global",
    "Report",
    "Resample",
    "RfcliError",
    "Scan",
    "Transposed",
    "Window",
    "analyze",
    "assert_causal",
    "check",
    "rule_for",
]

"""Tells what each layer of a neural network sees, and whether it reads the future."""

from rfcli.network import Global, Resample, Scan, Transposed, Window
from rfcli.registry import rule_for

__all__ = ["Global", "Resample", "Scan", "Transposed", "Window", "rule_for"]

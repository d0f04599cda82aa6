"""A converter for each ONNX operator: a function that computes it with PyTorch. One file per family.

Input: a node's inputs and attributes. Output: the node's results, or the exception `Unsupported`.
"""

from importlib import import_module

from rfcli.frontends.onnx.converters.table import CONVERTERS, Converter, Unsupported

for family in (
    "arithmetic",
    "attention",
    "blocked_channels",
    "fused",
    "fused_attention",
    "indices",
    "packed_weights",
    "quantization",
    "quantized_operators",
    "random_draws",
    "recurrent",
    "reductions",
    "interpolation",
    "shapes",
    "signals",
    "windows",
):
    import_module(f"{__name__}.{family}")  # Each registers its converters.

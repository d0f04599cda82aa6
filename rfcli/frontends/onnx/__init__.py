"""The ONNX front end: runs a graph with PyTorch operations, so that the tracer can follow it.

Input: an ONNX file. Output: a model that onnxruntime runs, with a *lowered model*, the same graph as PyTorch modules,
for the tracer. Start at `loader.py`.
"""

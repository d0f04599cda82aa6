"""The ONNX front end: runs a graph with PyTorch operations, so that the tracer can follow it.

In goes a file. Out comes a loaded model that onnxruntime runs, with a lowered model to trace. Start at `loader.py`.
"""

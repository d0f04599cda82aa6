"""Loads a PyTorch model, builds its inputs, and runs it without harm.

In go a target and its options. Out comes a `LoadedModel`, and its results on the inputs that are asked for.
"""

"""Loads a PyTorch model, builds its inputs, and runs it in isolation, so that a run has no side effects.

Input: a target and its options. Output: a `LoadedModel`, and its results on the requested inputs.
"""

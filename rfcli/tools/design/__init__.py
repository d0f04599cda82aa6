"""Searches for the cheapest stacks of convolutions that reach a target with no holes.

Takes a target receptive field and limits, and returns stacks, or the limit that rules them all out.
"""

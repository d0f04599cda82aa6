"""Searches for the cheapest stacks of convolutions that reach a target with no holes.

In goes a target width with its limits. Out come stacks, or the limit that binds.
"""

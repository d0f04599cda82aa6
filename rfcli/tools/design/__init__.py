"""Searches for the cheapest stacks of convolutions that reach a target with no holes."""

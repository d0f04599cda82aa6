"""Branch conditions that depend on the input.

In goes a run with its conditions. Out comes one path whose result all others share, or the conditions that matter. A
condition does not matter if one branch raises, or if both do the same work.
"""

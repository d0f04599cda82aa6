"""Follows, for every element of every tensor, which positions of which layers it depends on.

In go the dependency maps of tensors. Out come pending layers, and maps that count their positions.

Reshapes, permutes and indexing need no rules of their own about axes: they move those positions
exactly as they move the data. Once the positions form a repeating pattern again, they become a layer.
"""

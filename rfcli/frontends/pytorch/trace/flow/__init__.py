"""Tracks, for every element of every tensor, which positions of which layers it depends on.

The input is the dependency maps of tensors. The output is pending layers, and new maps in terms of those layers.

Reshapes, permutes and indexing need no rules about axes: they move the positions exactly as they move the data. Once
the positions form a repeating pattern again, they become a layer.

An *axis* is one of the model's signal axes, such as time or height. A *dimension* is a tensor's.
"""

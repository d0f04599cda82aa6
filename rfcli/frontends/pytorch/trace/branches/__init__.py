"""Truth values that depend on the input. Both ways are run: if one raises, or both do the same work, neither counts."""

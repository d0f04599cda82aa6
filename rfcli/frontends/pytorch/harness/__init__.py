"""Loads a PyTorch model and calls it. The tracer and the cross-check share this, and nothing else."""

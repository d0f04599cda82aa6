"""Loads a PyTorch model, builds its inputs, and runs it without harm."""

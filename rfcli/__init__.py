"""Tells what each layer of a neural network sees, and whether it reads the future."""

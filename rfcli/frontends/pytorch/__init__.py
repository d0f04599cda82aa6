"""The PyTorch front end. Only its subpackages import torch."""

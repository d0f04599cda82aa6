import torch

# The tensors here are tiny; more threads only wait for each other, and stall on a busy machine.
torch.set_num_threads(1)

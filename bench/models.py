"""Causal models of the kinds that users gate."""

import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, dilation):
        super().__init__()
        self.conv, self.mix = nn.Conv1d(32, 64, 2, dilation=dilation), nn.Conv1d(32, 32, 1)

    def forward(self, x):
        return x + self.mix(F.glu(self.conv(F.pad(x, (self.conv.dilation[0], 0))), 1))


class Stack(nn.Sequential):
    def __init__(self, blocks):
        super().__init__(*(Block(2 ** (index % 10)) for index in range(blocks)))


class Transformer(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(layers))

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return x

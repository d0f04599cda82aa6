"""Causal models of the kinds that users gate."""

import torch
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


class CachedStack(Stack):
    """One step of the stack, with a cache for each block."""

    def forward(self, x, *caches):
        kept = []
        for block, cache in zip(self, caches):
            both = torch.cat([cache, x], 2)
            kept.append(both[..., x.shape[2] :])
            x = x + block.mix(F.glu(block.conv(both), 1))
        return x, *kept


def export_stacks(folder, blocks):
    """Writes the stack as offline.onnx, and one step of it as step.onnx."""
    torch.onnx.export(Stack(blocks), torch.randn(1, 32, 128), f"{folder}/offline.onnx", dynamo=False)
    step = CachedStack(blocks)
    caches = {f"cache_{index}": torch.zeros(1, 32, block.conv.dilation[0]) for index, block in enumerate(step)}
    names = {"input_names": ["x", *caches], "output_names": ["y", *(f"new_{name}" for name in caches)]}
    torch.onnx.export(step, (torch.randn(1, 32, 1), *caches.values()), f"{folder}/step.onnx", dynamo=False, **names)


class Transformer(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(layers))

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return x


class EagerAttention(nn.Linear):
    def __init__(self):
        super().__init__(64, 192)

    def forward(self, x):
        query, key, value = super().forward(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return (query @ key.mT / 4).masked_fill(later, -torch.inf).softmax(-1) @ value


def mamba2():
    """Two layers of the 2.7B model, with their weights."""
    from transformers import Mamba2Config, Mamba2Model

    return Mamba2Model(Mamba2Config(hidden_size=2560, num_heads=80, n_groups=1, num_hidden_layers=2, use_cache=False))


def gpt2():
    from transformers import AutoConfig, GPT2LMHeadModel

    return GPT2LMHeadModel(AutoConfig.from_pretrained("openai-community/gpt2"))


def wan(width):
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(base_dim=width)


class Loop(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        state, states = x.new_zeros(len(x), 8), []
        for step in range(x.shape[1]):
            state = torch.tanh(super().forward(state) + x[:, step])
            states.append(state)
        return torch.stack(states, 1)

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


class Logits(nn.Module):
    """A language model of transformers, from tokens to logits."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(input_ids=tokens, use_cache=False).logits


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


def dilated():
    """Ten dilated causal convolutions of 8 channels."""
    layers = ([nn.ConstantPad1d((2 << level, 0), 0), nn.Conv1d(8, 8, 3, dilation=1 << level)] for level in range(10))
    return nn.Sequential(*(layer for pair in layers for layer in (*pair, nn.ReLU())))


class UNet3d(nn.Module):
    def __init__(self, widths=(1, 8, 16, 32)):
        super().__init__()
        given, width, *deeper = widths
        self.down = self.double(given, width)
        if deeper:
            self.inner, self.up = UNet3d(widths[1:]), nn.ConvTranspose3d(deeper[0], width, 2, 2)
            self.merge = self.double(2 * width, width)

    @staticmethod
    def double(given, width):
        first, second = nn.Conv3d(given, width, 3, padding=1), nn.Conv3d(width, width, 3, padding=1)
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

    def forward(self, x):
        x = self.down(x)
        return self.merge(torch.cat([x, self.up(self.inner(F.max_pool3d(x, 2)))], 1)) if hasattr(self, "up") else x


class SelectiveScan(nn.Module):
    """Mamba's block, with its scan as a Python loop."""

    def __init__(self, width=32, states=8):
        super().__init__()
        self.conv, self.project = nn.Conv1d(width, width, 4, groups=width), nn.Linear(width, width + 2 * states)
        self.decay, self.sizes = nn.Parameter(torch.rand(width, states)), (width, states, states)

    def forward(self, x):
        x = F.silu(self.conv(F.pad(x.mT, (3, 0)))).mT
        delta, entry, exit = self.project(x).split(self.sizes, -1)
        delta = F.softplus(delta)[..., None]
        kept, added = (-delta * self.decay).exp(), delta * entry[:, :, None] * x[..., None]
        state, outputs = torch.zeros_like(kept[:, 0]), []
        for step in range(x.shape[1]):
            state = kept[:, step] * state + added[:, step]
            outputs.append((state * exit[:, step, None]).sum(-1))
        return torch.stack(outputs, 1)

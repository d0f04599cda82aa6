"""Models with shifted windows, with and without a mask on the wrap of their roll."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.swin_transformer import SwinTransformer


class Shifted(nn.Module):
    """Attention in windows of 4×4, shifted by 2. `masked` has the dimensions on which the wrap gets the fill.

    The mask also cuts each axis at `cut`, which is harmless between two windows. With `size`, it lies where it would
    on an image of that size.
    """

    def __init__(self, fill=-100.0, masked=(2, 3), how="add", gain=1.0, cut=-4, size=None):
        super().__init__()
        self.cut, self.size = cut, size
        self.fill, self.masked, self.how, self.gain = float(fill), masked, how, gain
        self.norm, self.qkv = nn.LayerNorm(4), nn.Linear(4, 12)

    def forward(self, x):
        shifted = x.roll((-2, -2), (2, 3))
        query, key, value = self.qkv(self.norm(windows(shifted))).chunk(3, -1)
        side = torch.zeros(1, 1, *x.shape[2:])
        for dim in self.masked:
            size = self.size or x.shape[dim]
            side.movedim(dim, 0)[size - 2 : size].add_(dim)
            side.movedim(dim, 0)[size + self.cut : size].add_(10 * dim)
        apart = windows(side) != windows(side).mT
        mask, query = torch.zeros(apart.shape, dtype=x.dtype).masked_fill(apart, self.fill), query * self.gain
        if self.how == "fused":
            mixed = F.scaled_dot_product_attention(query, key, value, mask)
        else:
            scores = query @ key.mT
            mixed = (scores + mask if self.how == "add" else scores.masked_fill(apart, self.fill)).softmax(-1) @ value
        rows, columns = (size // 4 for size in x.shape[2:])
        image = mixed.reshape(-1, rows, columns, 4, 4, 4).permute(0, 5, 1, 3, 2, 4).reshape(x.shape)
        return x + image.roll((2, 2), (2, 3))


def windows(image):
    return image.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 2, 3, 4, 5, 1).flatten(3, 4).flatten(1, 2)


def stack(depth=2, **options):
    blocks = (layer for _ in range(depth) for layer in (Shifted(**options), nn.Conv2d(4, 4, 3, padding=1)))
    return nn.Sequential(nn.Conv2d(3, 4, 1), *blocks)


def last_unmasked():
    """Its window is wider than the input, so only the turns around the axis show the wrap."""
    return nn.Sequential(stack(depth=6), Shifted(masked=()))


class Rolled(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 3, padding=1)

    def forward(self, x):
        return super().forward(x.roll((-2, -2), (2, 3))).roll((2, 2), (2, 3))


class Swin(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = SwinTransformer([1, 1], 4, [2, 2], [1, 2], [4, 4], stochastic_depth_prob=0).features

    def forward(self, x):
        return self.stages(x).permute(0, 3, 1, 2)


class Swin2SR(nn.Module):
    def __init__(self):
        super().__init__()
        import transformers

        config = transformers.Swin2SRConfig(embed_dim=4, depths=[2], num_heads=[1], window_size=4, image_size=32)
        self.model = transformers.Swin2SRForImageSuperResolution(config)

    def forward(self, x):
        return self.model(x).reconstruction

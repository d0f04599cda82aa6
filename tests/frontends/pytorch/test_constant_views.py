"""The constant part of a view, against the same view of the expanded part."""

import random

import torch

from rfcli.frontends.pytorch.trace.constants.parts import ConstantPart
from rfcli.frontends.pytorch.trace.constants.views import seen_through


def layout(tensor):
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def random_view(tensor, rng):
    dim = rng.randrange(tensor.dim())
    size, start = tensor.shape[dim], rng.randrange(tensor.shape[dim])
    views = [
        lambda: tensor.select(dim, start)[None],
        lambda: tensor.movedim(dim, 0)[start :: rng.randint(1, 3)],
        lambda: tensor.unfold(dim, size - start, 1),
        lambda: tensor[None].expand(2, *tensor.shape),
        lambda: tensor[None].diagonal(0, 0, dim + 1),
        lambda: tensor.flatten(dim) if tensor.is_contiguous() else tensor,
        lambda: tensor.as_strided((3,), (rng.randint(1, 9),), rng.randrange(30)),
    ]
    return rng.choice(views)()


def test_a_view_gets_the_values_that_lie_at_its_places():
    rng, answered = random.Random(0), 0
    for _ in range(500):
        storage = torch.arange(400)
        shape = [rng.randint(1, 4) for _ in range(3)]
        base = storage[5:][: shape[0] * shape[1] * shape[2]].view(shape).permute(rng.sample(range(3), 3))
        base = base[:, :: rng.choice([1, 1, 1, 2])]
        compact = [rng.choice([1, size]) for size in base.shape]
        value = torch.arange(float(torch.Size(compact).numel())).view(compact)
        view = random_view(random_view(base, rng), rng)
        if part := seen_through(ConstantPart(tuple(base.shape), value, value[:1] % 2 == 0), layout(base), layout(view)):
            values, flags = torch.full((400,), -1.0), torch.ones(400, dtype=torch.bool)
            values[base], flags[base] = value, value[:1] % 2 == 0
            assert torch.equal(part.value.expand(view.shape), values[view])
            assert torch.equal(part.variable.expand(view.shape), flags[view])
            answered += 1
    assert answered > 200


def test_a_mask_that_all_heads_share_stays_one_mask():
    scores, mask = torch.empty(8, 2, 4, 4), torch.ones(4, 4, dtype=torch.bool).triu()
    part = ConstantPart(tuple(scores.shape), torch.zeros(()), mask)
    assert seen_through(part, layout(scores), layout(scores[:, 1].mT)).variable.shape == (1, 4, 4)

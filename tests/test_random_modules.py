import random

import pytest
import torch
import torch.nn.functional as F
from operations import OPERATIONS
from torch import nn
from traced import Apply, C, Left, assert_agrees, module, seeded

# Left out: rows that brute force cannot see through once they are stacked, since they saturate, cancel or
# overwrite; rows whose outputs lose the four channels; and loops, which take too long to measure.
HARD_TO_MEASURE = (
    *("max", "sort", "where", "pool, ", "lp pool", "normalize", "norm per step", "softmax over", "activations"),
    *("less the", "diff", "cat a d", "a large offset", "local response", "stft", "fft", "weak", "loop", "cell"),
    *("chunks", "pad circular", "conv circular", "roll forward", "shifted channels", "write a channel", "by index"),
)


def keeps_the_channels(operation):
    with torch.no_grad():
        return module(operation)(torch.ones(1, C, 48)).shape[:2] == (1, C)


def pool_of_operations():
    rows = [(key, row) for key, row in OPERATIONS.items() if not any(word in key[1] for word in HARD_TO_MEASURE)]
    return [(key, row) for key, row in rows if keeps_the_channels(row)]


POOL = pool_of_operations()


def random_module(rng):
    """Returns the names of the operations too, for the failure message."""
    names, parts = [], []
    for _ in range(rng.randint(2, 3)):
        reach = rng.choices(["local", "past", "global"], [16, 3, 1])[0]
        (_, name), operation = rng.choice([row for row in POOL if row[0][0] == reach])
        part = module(operation)
        with torch.no_grad():
            keeps_length = all(part(torch.ones(1, C, size)).shape[-1] == size for size in (48, 49))
        if keeps_length and rng.random() < 0.3:
            name, part = f"residual {name}", Apply(lambda x, body: x + 0.5 * body(x), part)
        names.append(name)
        parts += [part, seeded(lambda: Left(rng.randint(1, 2), rng.randint(1, 2))), Apply(F.softsign)]
    return names, nn.Sequential(*parts)


@pytest.mark.parametrize("seed", range(60))
def test_random_module_is_right_or_unknown(seed):
    names, model = random_module(random.Random(seed))
    print(names)
    assert_agrees(model, shape=(1, C, 144), period=48)

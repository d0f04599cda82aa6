import random

import pytest
import torch
from torch import nn
from traced import Apply, C, assert_agrees, check_model, seeded

LENGTH = 48


def shuffled(rng, letters, tensor):
    order = rng.sample(range(len(letters)), len(letters))
    return "".join(letters[dim] for dim in order), tensor.permute(order)


def product(rng, left, right, result):
    """Calls einsum with every operand's dimensions, and the result's, in a random order."""
    (first, one), (second, other) = shuffled(rng, *left), shuffled(rng, *right)
    out = "".join(rng.sample(result, len(result)))
    operands = [(first, one), (second, other)][:: rng.choice([1, -1])]
    found = torch.einsum(f"{operands[0][0]}, {operands[1][0]} -> {out}", operands[0][1], operands[1][1])
    return found.permute([out.index(letter) for letter in result])


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_attention_by_einsum_reads_what_its_mask_leaves(seed):
    ahead, behind, by_a_fill = [0, 0, 1, 3][seed % 4], [4, 10**9][seed // 4 % 2], seed // 8

    def attend(x):
        rng, heads = random.Random(seed), x.unflatten(1, (2, 2))
        allowed = torch.ones(x.shape[-1], x.shape[-1], dtype=x.dtype).tril(ahead).triu(-behind)
        scores = product(rng, ("bhdi", heads), ("bhdj", heads), "bhij")
        if by_a_fill == 2:
            return product(rng, ("ij", allowed), ("bcj", x), "bci")
        weights = scores.masked_fill(allowed == 0, -torch.inf).softmax(-1) if by_a_fill else scores * allowed
        return product(rng, ("bhij", weights), ("bhdj", heads), "bhdi").flatten(1, 2)

    assert assert_agrees(Apply(attend), (1, C, LENGTH))["lookahead"] == ahead


def test_an_einsum_with_a_weight_costs_what_the_linear_layer_does():
    linear = seeded(lambda: nn.Linear(C, 6, bias=False))
    plain = check_model(Apply(lambda x, own: own(x.mT).mT, linear))
    lettered = check_model(Apply(lambda x, own: torch.einsum("bct,dc->bdt", x, own.weight), linear))
    assert (lettered["params"], lettered["macs"]) == (plain["params"], plain["macs"]) == (6 * C, 6 * C * 64)

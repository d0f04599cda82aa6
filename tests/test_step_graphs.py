import os
import random

import pytest
import torch
from step_graphs import BLOCKS, Cached, Chain, exported_chain, measured

import rfcli

pytestmark = pytest.mark.usefixtures("project")


def assert_as_measured(chain, chunk, hop=None):
    report = rfcli.check(exported_chain(chain, chunk), layout="NCT", hop=hop)
    truth = measured(chain, chunk, hop)
    found = {key: value[0] if isinstance(value := getattr(report, key), tuple) else value for key in truth}
    assert found == truth
    assert report.passed == (truth["lookahead"] == 0)
    assert not report.passed or report.to_dict()["cross_check"]["obstacle"] is None


@pytest.mark.parametrize("chunk", [1, 6])
@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_gets_the_figures_that_brute_force_gives(name, chunk):
    torch.manual_seed(0)
    block = BLOCKS[name]()
    assert_as_measured(Chain([Cached(), block, Cached(2)]), chunk * block.rate.denominator)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RFCLI_FUZZ", 24))))
def test_random_chains_get_the_figures_that_brute_force_gives(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    blocks = [
        BLOCKS[name]() for name in (rng.choice(list(BLOCKS)[:6]), *rng.choices(list(BLOCKS), k=rng.randint(1, 3)))
    ]
    rng.shuffle(blocks)
    chunk = rng.choice([1, 2, 3]) * 2 ** sum(block.rate < 1 for block in blocks)
    assert_as_measured(Chain(blocks, is_flat=seed % 3 == 0), chunk)

"""Packed inputs whose borders come from a separator token, or from flags as floats."""

import pytest
import torch
import torch.nn.functional as F
from helpers import errors
from torch import nn
from traced import Apply, C, seeded

import rfcli

SEGMENTS, END = [8, 6, 10], 2
LASTS, FIRSTS = [7, 13, 23], [0, 8, 14]


def tokens(separators):
    ordinary = torch.randint(3, 40, (1, 24), generator=torch.Generator().manual_seed(0))
    return ordinary.index_fill(1, torch.tensor(separators), END)


def by_document(number, position=lambda ids: 0):
    def attended(ids, table):
        document, x = number(ids), table(ids) + torch.as_tensor(position(ids))[..., None]
        return F.scaled_dot_product_attention(x, x, x, (document[:, :, None] == document[:, None]).tril())

    return Apply(attended, seeded(lambda: nn.Embedding(40, C)))


def after_each_end(ids):
    return F.pad(ids == END, (1, -1)).cumsum(1)


def found(model, examples, **options):
    return {rule for rule, _ in errors(rfcli.check(model, examples, segments=SEGMENTS, **options).to_dict())}


@pytest.mark.parametrize(
    ("number", "separators"),
    [
        (after_each_end, LASTS),
        (after_each_end, LASTS[:2]),
        (lambda ids: (F.pad(ids, (1, -1)) == END).cumsum(1), LASTS),
        (lambda ids: (ids == END).cumsum(1), FIRSTS),
        (lambda ids: (~(ids != torch.tensor(END))).cumsum(1), FIRSTS[1:]),
        (lambda ids: torch.isin(ids, torch.tensor([END])).cumsum(1), FIRSTS),
    ],
)
def test_documents_that_a_separator_keeps_apart(number, separators):
    assert found(by_document(number), tokens(separators)) == set()


@pytest.mark.parametrize(
    ("number", "separators"),
    [
        (lambda ids: (ids == END).cumsum(1), LASTS),
        (after_each_end, FIRSTS),
        (lambda ids: F.pad(ids == END + 1, (1, -1)).cumsum(1), LASTS),
        (lambda ids: F.pad(ids + 1 == END, (1, -1)).cumsum(1), LASTS),
        (after_each_end, [3, *LASTS]),
    ],
    ids=["the end joins the next", "the start joins the last", "another token", "other values", "other borders"],
)
def test_documents_that_do_not_stay_apart(number, separators):
    assert "segment-leak" in found(by_document(number), tokens(separators))


@pytest.mark.parametrize("needs_one", [False, True])
def test_a_model_may_not_know_where_the_next_separator_is(needs_one):
    def position(ids):
        assert not needs_one or (ids == END).any()
        return F.pad(ids == END, (-1, 1)).float()

    model = by_document(after_each_end, position)
    assert found(model, tokens(LASTS)) == {"future-padding"}


class Agent(nn.Module):
    def __init__(self, keeps, hint=lambda flags: 0):
        super().__init__()
        self.keeps, self.hint = keeps, hint

    def forward(self, x, flags):
        state, states, keeps = torch.zeros_like(x[:, 0]), [], self.keeps(flags)
        for step in range(x.shape[1]):
            states.append(state := state * keeps[:, step, None] + x[:, step])
        return torch.stack(states, 1) + torch.as_tensor(self.hint(flags))[..., None]


def flags_at(steps):
    return torch.zeros(1, 24).index_fill(1, torch.tensor(steps), 1)


@pytest.mark.parametrize(
    ("agent", "flags", "expected"),
    [
        (Agent(lambda starts: 1 - starts), flags_at(FIRSTS), set()),
        (Agent(lambda dones: 1 - F.pad(dones, (1, -1))), flags_at(LASTS), set()),
        (Agent(lambda masks: masks), 1 - flags_at(FIRSTS), set()),
        (Agent(lambda dones: 1 - dones), flags_at(LASTS), {"segment-leak"}),
        (Agent(lambda starts: 1 - 0.9 * starts), flags_at(FIRSTS), {"segment-leak"}),
        (Agent(lambda rewards: 1 - rewards), flags_at([3, *FIRSTS]), {"segment-leak"}),
        (Agent(lambda starts: 1 - starts, lambda starts: F.pad(starts, (-1, 1))), flags_at(FIRSTS), {"future-padding"}),
    ],
)
def test_episodes_that_float_flags_mark(agent, flags, expected):
    assert found(agent, (torch.randn(1, 24, C), flags), layout=["NTC", "NT"]) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
@pytest.mark.parametrize("crosses", [False, True])
def test_a_sparse_reward_is_not_taken_for_the_borders(dtype, crosses):
    class Rewarded(Agent):
        def forward(self, x, rewards, dones):
            keeps = 1 - F.pad(dones.float(), (1, -1))
            earlier = F.pad(rewards, (1, -1)) * (1 if crosses else keeps)
            return super().forward(x + earlier[..., None], keeps)

    examples = torch.randn(1, 24, C), flags_at(LASTS), flags_at(LASTS).to(dtype)
    assert found(Rewarded(torch.clone), examples, layout=["NTC", "NT", "NT"]) == (
        {"segment-leak"} if crosses else set()
    )


@pytest.mark.parametrize("delay", [0, 1])
def test_a_question_also_covers_the_separators(delay):
    def run(ids, table):
        earlier, ends = F.pad(ids, (1, -1)), F.pad(ids == END, (delay, -delay))
        return table(earlier) * (earlier != END)[..., None] + ends[..., None]

    model = Apply(run, seeded(lambda: nn.Embedding(40, C)))
    assert found(model, tokens(LASTS), max_lookahead=-1, ignore={"segment-leak": "*"}) == (
        set() if delay else {"own-step"}
    )

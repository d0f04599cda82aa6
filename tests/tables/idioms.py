"""Ways of writing a causal model that need more than one run's values to judge, each beside a twin that leaks.

Each takes [batch, 4, time], as the cases in mistakes.py do.
"""

import math
import warnings

import torch
import torch.nn.functional as F
from mistakes import Case, With, attend, centered, later, scores
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from traced import Apply, C, Left, over_steps, seeded

E, K = 3, 2
MIXES, AHEAD, UNKNOWN = "global-mixing", "future-padding", "unknown-op"


def mixture(combine, expert=lambda: nn.Linear(C, C)):
    """Runs `combine(experts, rows, weights, chosen)` on all the tokens of the batch, each with its K best experts."""

    def run(m, x):
        rows = x.mT.flatten(0, 1)
        best = m.router(rows.tanh()).softmax(-1).topk(K)
        return combine(m.experts, rows, best.values, best.indices).view(len(x), -1, C).mT

    return With(run, router=nn.Linear(C, E), experts=nn.ModuleList(expert() for _ in range(E)))


def expert_by_expert(skips=lambda chosen, e: False, keeps=lambda token, weight: slice(None), scale=lambda token: 1):
    def combine(experts, rows, weights, chosen):
        result = torch.zeros_like(rows)
        for e, expert in enumerate(experts):
            if skips(chosen, e):
                continue
            token, slot = torch.where(chosen == e)
            kept = keeps(token, weights[token, slot])
            token, slot = token[kept], slot[kept]
            result.index_add_(0, token, expert(rows[token]) * weights[token, slot, None] * scale(token))
        return result

    return combine


def by_boolean_mask(experts, rows, weights, chosen):
    result = rows.clone()
    for e, expert in enumerate(experts):
        mask = chosen[:, 0] == e
        if mask.any():
            result[mask] += expert(rows[mask]) * weights[mask, :1]
    return result


def by_any_slot(experts, rows, weights, chosen):
    assert not (chosen < 0).any()
    result = torch.zeros_like(rows)
    for e, expert in enumerate(experts):
        if (mask := (chosen == e).any(-1)).any():
            result[mask] += expert(rows[mask])
    return result


def slot_by_slot(experts, rows, weights, chosen):
    result = torch.zeros_like(rows)
    for e, expert in enumerate(experts):
        for slot in range(K) if (chosen == e).any() else ():
            mask = chosen[:, slot] == e
            result[mask] += expert(rows[mask]) * weights[mask, slot, None]
    return result


def by_multi_hot(experts, rows, weights, chosen):
    wanted, result = F.one_hot(chosen, E).sum(1) > 0, torch.zeros_like(rows)
    for e, expert in enumerate(experts):
        token = wanted[:, e].nonzero().squeeze(-1)
        result.scatter_add_(0, token[:, None].expand(-1, C), expert(rows.index_select(0, token)))
    return result


def by_sorted_stretches(experts, rows, weights, chosen):
    order, result = chosen.flatten().argsort(), torch.zeros_like(rows)
    ends = chosen.flatten().bincount(minlength=E).cumsum(0).tolist()
    for expert, start, stop in zip(experts, [0, *ends], ends):
        if start < stop:
            token = (order // K)[start:stop]
            result.index_add_(0, token, expert(rows[token]) * weights.view(-1, 1)[order[start:stop]])
    return result


def until_one_is_empty(experts, rows, weights, chosen):
    result = rows.clone()
    for e, expert in enumerate(experts):
        if not (mask := chosen[:, 0] == e).any():
            break
        result[mask] = expert(rows[mask])
    return result


def over_those_hit(hit, work=lambda result, token, output: result.index_add(0, token, output[token])):
    def combine(experts, rows, weights, chosen):
        result = torch.zeros_like(rows)
        for e in hit(chosen):
            result = work(result, (chosen == e).nonzero()[:, 0], experts[e](rows))
        return result

    return combine


def hit_by_count(chosen):
    return (F.one_hot(chosen, E + 1).sum((0, 1)) > 0).nonzero()[:, 0]


def inverse_by_scatter(order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order))
    return inverse


def split_by_counts(rows, chosen):
    return rows.split(torch.bincount(chosen.flatten(), minlength=E).tolist())


def sorted_by_expert(
    back=lambda rows, order: rows[order.argsort()], weigh=lambda weights, order: weights[order], split=split_by_counts
):
    def combine(experts, rows, weights, chosen):
        order = chosen.flatten().argsort(stable=True)
        outputs = torch.cat([expert(own) for expert, own in zip(experts, split(rows[order // K], chosen))])
        return back(outputs * weigh(weights.flatten(), order)[:, None], order).view(-1, K, C).sum(1)

    return combine


def grouped(ends):
    def combine(experts, rows, weights, chosen):
        keys, order = chosen.flatten().sort()
        matrices = torch.stack([expert.weight for expert in experts]).mT.float()
        outputs = torch._grouped_mm(rows[order // K].float(), matrices, ends(keys).int()).to(rows.dtype)
        return torch.empty_like(outputs).index_copy_(0, order, outputs).view(-1, K, C).sum(1)

    return combine


def experts_choose(experts, rows, weights, chosen):
    token = weights[:, 0].topk(len(rows) // 4).indices
    return rows.index_add(0, token, experts[0](rows[token]))


def best_first(token, weight):
    return weight.topk(min(len(token), 20)).indices


def shuffled(work, back=torch.argsort):
    def run(x):
        order = x[:, 0].argsort(-1)
        moved = work(x.gather(2, order[:, None].expand_as(x)))
        return moved.gather(2, back(order)[:, None].expand_as(x))

    return run


def _routing():
    def with_a_loss(experts, rows, weights, chosen):
        experts.balance = sum(weights[chosen == e].mean() for e in range(E))
        return expert_by_expert()(experts, rows, weights, chosen)

    def on_overflow(token, weight):
        return weight.topk(100).indices if len(token) > 100 else slice(None)

    return {
        "experts in turn": Case(mixture(expert_by_expert())),
        "experts by boolean mask": Case(mixture(by_boolean_mask)),
        **{
            f"experts {own.__name__}": Case(mixture(own))
            for own in (by_any_slot, slot_by_slot, by_multi_hot, by_sorted_stretches)
        },
        "experts with a balance loss": Case(mixture(with_a_loss)),
        "empty experts skipped": Case(mixture(expert_by_expert(lambda chosen, e: (chosen == e).sum().item() == 0))),
        "empty experts skipped by their counts": Case(
            mixture(expert_by_expert(lambda chosen, e: chosen.flatten().bincount(minlength=E).tolist()[e] == 0))
        ),
        "experts that were hit": Case(mixture(over_those_hit(hit_by_count))),
        "experts that occur": Case(mixture(over_those_hit(torch.unique))),
        "tokens sorted by expert": Case(mixture(sorted_by_expert())),
        "sorted, and put back by an inverse": Case(
            mixture(sorted_by_expert(back=lambda rows, order: rows[inverse_by_scatter(order)]))
        ),
        "one grouped product": Case(mixture(grouped(lambda keys: keys.float().histc(E, 0, E - 1).cumsum(0)))),
        "each row shuffled and put back": Case(shuffled(torch.tanh)),
        "experts choose their tokens": Case(mixture(experts_choose), MIXES),
        "a capacity filled by score": Case(mixture(expert_by_expert(keeps=best_first)), MIXES),
        "a capacity that only a skewed router fills": Case(
            mixture(expert_by_expert(keeps=on_overflow)), UNKNOWN, shows={"length": 200}
        ),
        "scaled by the count of tokens": Case(
            mixture(expert_by_expert(scale=lambda token: 1 / max(len(token), 1))), UNKNOWN
        ),
        "experts with few tokens skipped": Case(
            mixture(expert_by_expert(lambda chosen, e: (chosen == e).sum() < 2)), UNKNOWN, shows=None
        ),
        "experts with few tokens skipped by their length": Case(
            mixture(expert_by_expert(lambda chosen, e: len((chosen == e).nonzero()) < 2)), UNKNOWN, shows=None
        ),
        "experts with few tokens skipped by their counts": Case(
            mixture(expert_by_expert(lambda chosen, e: chosen.flatten().bincount(minlength=E).tolist()[e] < 2)),
            UNKNOWN,
            shows=None,
        ),
        "empty experts skipped by their length": Case(
            mixture(expert_by_expert(lambda chosen, e: len((chosen == e).nonzero()) == 0))
        ),
        "an expert skipped by its neighbour's count": Case(
            mixture(expert_by_expert(lambda chosen, e: not (chosen == (e + 1) % E).any())), UNKNOWN, shows=None
        ),
        "a break at the first empty expert": Case(mixture(until_one_is_empty), UNKNOWN, shows=None),
        "one mixture after another": Case(
            nn.Sequential(
                mixture(expert_by_expert(lambda chosen, e: not (chosen == e).any())),
                guarded(refuses_nan),
                mixture(sorted_by_expert()),
                mixture(sorted_by_expert()),
            )
        ),
        "a hit expert runs on every token": Case(
            mixture(over_those_hit(hit_by_count, lambda result, token, output: result + output)), UNKNOWN, shows=None
        ),
        "a batch norm in an expert": Case(
            mixture(expert_by_expert(), lambda: nn.BatchNorm1d(C, track_running_stats=False)), MIXES
        ),
        "sorted, and never put back": Case(mixture(sorted_by_expert(back=lambda rows, order: rows)), UNKNOWN),
        "sorted twice": Case(mixture(sorted_by_expert(back=lambda rows, order: rows[order])), UNKNOWN),
        "sorted, but not the weights": Case(mixture(sorted_by_expert(weigh=lambda weights, order: weights)), UNKNOWN),
        "sorted, and cut into even groups": Case(mixture(sorted_by_expert(split=lambda rows, _: rows.chunk(E))), MIXES),
        "one grouped product on even groups": Case(
            mixture(grouped(lambda keys: torch.arange(1, E + 1) * len(keys) // E)), MIXES
        ),
        "shuffled twice": Case(shuffled(torch.tanh, back=lambda order: order), MIXES),
        "a place code on shuffled steps": Case(shuffled(lambda x: x + torch.arange(x.shape[-1])), MIXES),
        "a window on shuffled steps": Case(shuffled(lambda x: x + F.pad(x, (1, -1))), MIXES),
        "shuffled steps set to zero by rank": Case(
            shuffled(lambda x: x * (torch.arange(x.shape[-1]) < x.shape[-1] // 2)), MIXES
        ),
        "divided by the count of a selection": Case(lambda x: x / len(x[x > 0]), UNKNOWN),
    }


def sparse_attention(hidden, read):
    def run(x):
        best = scores(x).masked_fill(hidden(x), -torch.inf).topk(4)
        return read(x, best.values, best.indices)

    return run


def gathered(x, best, indices):
    values = x.mT[torch.arange(len(x))[:, None, None], indices]
    return (best.softmax(-1)[..., None] * values).sum(2).mT


def as_a_mask(x, best, indices):
    length = x.shape[-1]
    indices = indices.masked_fill(best == -torch.inf, length)
    allowed = torch.zeros(len(x), length, length + 1, dtype=torch.bool).scatter(-1, indices, True)[..., :length]
    return F.scaled_dot_product_attention(x.mT, x.mT, x.mT, allowed.contiguous()).mT


def unweighted(x, best, indices):
    return gathered(x, torch.zeros_like(best), indices)


def guarded(guard):
    return Apply(lambda x, conv: conv(guard(x)), Left())


def refuses_nan(x):
    if x.isnan().any():
        raise ValueError(f"{x.isnan().sum().item()} values are NaN")
    return x


def asserts_a_range(x):
    assert -1e9 < x.min().item() <= x.max().item() < 1e9, "out of range"
    torch._check(bool(x.isfinite().all()))
    return x


def warns(x):
    if x.abs().max() > 1e9 or torch.equal(x, x.flip(-1)):
        warnings.warn(f"odd input: {x[x.abs() > 1e9]}", stacklevel=1)
    return x


def logs(m, x):
    m.history = [x.mean().item(), f"{x.std().item():.2f}"]
    return x + 1


def rescales_if_loud_and_lopsided(x):
    is_loud, is_lopsided = bool(x.abs().max() > 20), bool(x[:, 0].max() > x[:, 1].max() + 20)
    return x / 2 if is_loud and is_lopsided else x


def recovers(x):
    try:
        assert x.abs().max() < 50
    except AssertionError:
        return x / 2
    return x


def scales_by_its_outliers(x):
    if (x > 50).any():
        return x / x.flatten()[torch.arange(x.numel())[x.flatten() > 50].max()]
    return x


def halves_until_quiet(x):
    while x.abs().max() > 50:
        x = x / 2
    return x


def _truth_values():
    loud = {"shows": {"scale": 10}}
    return {
        "a NaN guard": Case(guarded(refuses_nan)),
        "range asserts": Case(guarded(asserts_a_range)),
        "a warning": Case(guarded(warns)),
        "numbers kept for a log": Case(With(logs)),
        "the same work either way": Case(guarded(lambda x: x * 2 if x.mean() > 0 else x.mul(2))),
        "a distribution that checks its arguments": Case(
            lambda x: torch.distributions.Normal(x, x.abs() + 1).log_prob(x / 2)
        ),
        "a factor of -1 or of -2": Case(guarded(lambda x: x * -1 if x.max() < 50 else x * -2), UNKNOWN, **loud),
        "one constant or another": Case(
            guarded(lambda x: x * torch.tensor(1.0 if x.max() < 50 else 2.0)), UNKNOWN, **loud
        ),
        "two conditions together": Case(guarded(rescales_if_loud_and_lopsided), UNKNOWN, **loud),
        "an assertion that is caught": Case(guarded(recovers), UNKNOWN, **loud),
        "a way that cannot run on quiet input": Case(guarded(scales_by_its_outliers), UNKNOWN, **loud),
        "a loop until it is quiet": Case(guarded(halves_until_quiet), UNKNOWN, **loud),
        "a number that is compared": Case(guarded(lambda x: x / 2 if x.max().item() > 50 else x), UNKNOWN, **loud),
        "a number in a table": Case(guarded(lambda x: x * {2: 2, 3: 3}.get(x.max().long().item(), 1)), UNKNOWN),
        "a number in math": Case(guarded(lambda x: x * math.tanh(x.mean().item())), UNKNOWN),
        "a number as an argument": Case(guarded(lambda x: x.clamp(max=x.mean().item())), UNKNOWN),
    }


def flex(score=None, keep=None):
    def run(x):
        heads, length = x.mT[:, None].float(), x.shape[-1]
        blocks = keep and create_block_mask(keep, None, None, length, length, "cpu", BLOCK_SIZE=16)
        with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
            return flex_attention(heads, heads, heads, score, blocks)[:, 0].mT.to(x.dtype)

    return run


def with_bias(bias, keys=lambda x: x):
    return over_steps(lambda x: F.scaled_dot_product_attention(x, keys(x), keys(x), bias(x.shape[1], keys(x).shape[1])))


def within_documents(x, also=lambda x: later(x)):
    document = torch.bucketize(torch.arange(x.shape[-1]), torch.tensor([11, 18, 41]), right=True)
    return attend(x, scores(x).masked_fill((document[:, None] != document) | also(x), -torch.inf).softmax(-1))


def solved(upper):
    return over_steps(
        lambda x: torch.linalg.solve_triangular((x @ x.mT).tanh() / 64, x, upper=upper, unitriangular=True)
    )


def by_fft(size, change=lambda spectrum: spectrum, kernel=lambda spectrum: spectrum, taps=9):
    def run(m, x):
        n = size(x.shape[-1])
        product = torch.einsum(
            "bcf,dcf->bdf", torch.fft.rfft(x, n), kernel(torch.fft.rfft(m.kernel[..., : x.shape[-1]], n))
        )
        return torch.fft.irfft(change(product), n)[..., : x.shape[-1]]

    return With(run, kernel=nn.Parameter(torch.randn(C, C, taps) / taps))


def packed(rnn):
    def run(x, rnn):
        sequence = pack_padded_sequence(x, [x.shape[1]] * len(x), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(rnn(sequence)[0], batch_first=True)[0]

    return over_steps(run, rnn)


def _attention_and_scans():
    def beyond_the_next(x):
        return later(x).triu(2)

    def twice(length):
        return 2 * length

    return {
        "the best of the past, gathered": Case(sparse_attention(later, gathered)),
        "the best of the past, as a mask": Case(sparse_attention(later, as_a_mask)),
        "the best up to the next step": Case(sparse_attention(beyond_the_next, as_a_mask), AHEAD),
        "the best of the past, where early rows have too few": Case(sparse_attention(later, unweighted), "edge-leak"),
        "flex with a score mask": Case(flex(score=lambda s, b, h, i, j: torch.where(i >= j, s + j - i, -torch.inf))),
        "flex with a block mask": Case(flex(keep=lambda b, h, i, j: (i >= j) & (i - j < 20))),
        "flex that is off by one": Case(flex(keep=lambda b, h, i, j: i + 1 >= j), AHEAD),
        "flex with a bias alone": Case(flex(score=lambda s, b, h, i, j: s - (i - j).abs() / 9), MIXES),
        "a causal bias object": Case(with_bias(causal_upper_left)),
        "a causal bias object over a prefix": Case(with_bias(causal_lower_right, lambda x: F.pad(x, (0, 0, 3, 0)))),
        "a causal bias object aligned to padding": Case(
            with_bias(causal_lower_right, lambda x: F.pad(x, (0, 0, 0, 3))), AHEAD
        ),
        "documents of uneven lengths": Case(within_documents),
        "documents that are open within": Case(lambda x: within_documents(x, lambda x: False), MIXES),
        "a fill of -1000 on bounded scores": Case(
            lambda x: attend(x, scores(x).tanh().masked_fill(later(x), -1000).softmax(-1))
        ),
        "a ramp past -1000, which is no fill": Case(
            lambda x: attend(x, (scores(x) - 4 * later(x).T.cumsum(0)).masked_fill(later(x), -torch.inf).softmax(-1))
        ),
        "a system for each step": Case(
            over_steps(lambda x: torch.linalg.solve((x[..., None] * x[..., None, :]).cumsum(1) + torch.eye(C), x))
        ),
        "a lower triangular system": Case(solved(upper=False)),
        "an upper triangular system": Case(solved(upper=True), MIXES),
        "an FFT with room": Case(by_fft(twice)),
        "an FFT with just enough room": Case(by_fft(lambda length: length + 8)),
        "an FFT with a kernel as long as the input": Case(by_fft(twice, taps=256)),
        "an FFT one sample short": Case(by_fft(lambda length: length + 7), "edge-leak"),
        "an FFT that correlates": Case(by_fft(twice, kernel=torch.conj), AHEAD),
        "an FFT with a gain per bin": Case(by_fft(twice, lambda own: own * torch.linspace(1, 0, own.shape[-1])), MIXES),
        "an FFT with random gains": Case(by_fft(twice, lambda own: own * torch.rand(own.shape[-1])), MIXES),
        "an FFT with its phase turned": Case(by_fft(twice, lambda own: own * 1j), MIXES),
        "an FFT with a gate on its bins": Case(by_fft(twice, lambda own: own * own.abs().tanh()), MIXES),
        "an FFT of a kernel's magnitude": Case(by_fft(twice, kernel=lambda own: own.abs() + 0j), MIXES),
        "a packed sequence": Case(packed(nn.LSTM(C, C))),
        "a packed sequence, both ways": Case(packed(nn.GRU(C, 2, bidirectional=True)), MIXES),
    }


def rolled(zeroed, blank):
    def run(x, conv):
        return conv(blank(x.roll(2, -1), zeroed))

    return Apply(run, Left())


def written_to_zero(x, count):
    x[..., :count] = 0
    return x


def times_a_mask(x, count):
    return x * (torch.arange(x.shape[-1]) >= count)


def with_taps(mask, function):
    return With(lambda m, x: function(x, m.weight, m.mask), weight=nn.Parameter(torch.randn(C, C, 5)), mask=mask)


def overlap_add(delay):
    def run(x):
        frames = F.pad(x, (3, 0)).unfold(-1, 4, 2)
        places = (2 * torch.arange(frames.shape[-2])[:, None] + torch.arange(4)).flatten()
        added = x.new_zeros(*x.shape[:2], x.shape[-1] + 6).index_add(-1, places, frames.cumsum(-1).flip(-1).flatten(-2))
        return added[..., 3 - delay :][..., : x.shape[-1]]

    return run


def looked_up(tied):
    def run(m, x):
        found = m.table((x[:, 0].tanh() * 49 + 50).long())
        return (found @ m.table.weight.T if tied else found).mT

    return With(run, table=nn.Embedding(100, C, max_norm=0.1))


def _masks():
    past, too_wide = torch.tensor([1.0, 1, 1, 0, 0]), torch.tensor([1.0, 1, 1, 1, 0])
    uses = {
        "a division": lambda x, w, mask: F.conv1d(x, w * mask / (w * mask).norm(), padding=2),
        "addcmul": lambda x, w, mask: F.conv1d(x, torch.addcmul(torch.zeros_like(w), w, mask), padding=2),
        "a softmax": lambda x, w, mask: F.conv1d(x, w.masked_fill(mask == 0, -torch.inf).softmax(-1), padding=2),
        "a weight norm": lambda x, w, mask: F.conv1d(x, torch._weight_norm(w * mask, w[:, :1, :1]), padding=2),
        "a transposed convolution": lambda x, w, mask: F.conv_transpose1d(x, w * mask.flip(0), padding=2),
        "unfold": lambda x, w, mask: (F.pad(x, (2, 2)).unfold(-1, 5, 1) * mask * w[0, :, None]).sum(-1),
        "unfold and addcmul": lambda x, w, mask: x[..., None].addcmul(F.pad(x, (2, 2)).unfold(-1, 5, 1), mask).sum(-1),
    }
    return {
        **{f"a mask through {name}": Case(with_taps(past, use)) for name, use in uses.items()},
        **{f"too wide a mask through {name}": Case(with_taps(too_wide, use), AHEAD) for name, use in uses.items()},
        **{f"a roll, {own.__name__}": Case(rolled(2, own)) for own in (written_to_zero, times_a_mask)},
        **{
            f"a roll, half {own.__name__}": Case(rolled(1, own), "edge-leak") for own in (written_to_zero, times_a_mask)
        },
        "an overlap-add that waits": Case(overlap_add(3)),
        "an overlap-add that does not wait": Case(overlap_add(0), AHEAD),
        "an embedding with a largest norm": Case(looked_up(tied=False)),
        "an embedding with a largest norm, tied to the output": Case(looked_up(tied=True), MIXES, shows=None),
    }


def in_pieces(inner=lambda piece: piece):
    """Runs a first step alone and then pieces of four, each after the end of the one before."""

    def run(x, first, second):
        kept, done = {first: x.new_zeros(len(x), C, 2), second: x.new_zeros(len(x), C, 2)}, []
        for piece in (x[..., :1], *x[..., 1:].split(4, -1)):
            for conv in (first, second):
                joined = torch.cat([kept[conv], inner(piece)], -1)
                piece, kept[conv] = conv(joined), joined[..., -2:]
            done.append(piece)
        return torch.cat(done, -1)

    return Apply(run, nn.Conv1d(C, C, 3), nn.Conv1d(C, C, 3))


def in_chunks(state_first):
    """Linear attention, a chunk of 16 at a time, with a state for the chunks before."""

    def run(x):
        chunks = F.pad(x.tanh(), (0, -x.shape[-1] % 16)).mT.unflatten(1, (-1, 16))
        state, result = x.new_zeros(len(x), C, C), torch.zeros_like(chunks)
        for index, own in enumerate(chunks.unbind(1)):
            updated = state / 2 + own.mT @ own
            result[:, index] = own @ (updated if state_first else state) + (own @ own.mT).tril() @ own
            state = updated
        return result.flatten(1, 2)[:, : x.shape[-1]].mT

    return run


def _loops_and_wrappers():
    return {
        "pieces with a cache": Case(in_pieces(), length=65),
        "pieces that are centered one by one": Case(
            in_pieces(lambda piece: piece - piece.mean(-1, keepdim=True) / 2), AHEAD, length=65
        ),
        **{f"a scan in chunks over {n} steps": Case(in_chunks(state_first=False), length=n) for n in (32, 70, 128)},
        "a scan in chunks that updates its state too early": Case(in_chunks(state_first=True), AHEAD, length=128),
        "under vmap": Case(Apply(lambda x, conv: torch.vmap(conv)(x), Left())),
        "centered under vmap": Case(Apply(lambda x, conv: torch.vmap(conv)(x), centered()), AHEAD),
        "into out": Case(lambda x: torch.max(x, F.pad(x, (1, -1)), out=torch.empty_like(x))),
        "the next step into out": Case(lambda x: torch.max(x, F.pad(x, (-1, 1)), out=torch.empty_like(x)), AHEAD),
        "divided by a loss": Case(lambda x: x / F.mse_loss(x, x.tanh()), MIXES),
    }


IDIOMS = {
    name: case
    for table in (_routing, _truth_values, _attention_and_scans, _masks, _loops_and_wrappers)
    for name, case in seeded(table).items()
}

"""The list of scenarios: what it finds, what it leaves alone, and what the verdict says of it."""

import dataclasses
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import errors, run
from oracle import reads_ahead, reads_by_nudging, with_weights
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from traced import Apply, C, Left, check_model, seeded
from triggered_leaks import later

import rfcli

STEPS = (1, 40, C)


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def with_input(name):
    """A kind of `Net` whose second input has this name."""
    names = {}
    exec(f"def forward(self, x, {name}): return self.function(self, x, {name})", names)
    return type("Net", (Net,), {"forward": names["forward"]})


def check(model, shape=STEPS, **options):
    return rfcli.check(model, shape, **{"layout": "NTC"} | options)


def line(report):
    return " ".join(str(report).split())


def causal(x, on=True):
    return F.scaled_dot_product_attention(x, x, x, is_causal=on)


def with_a_fill(x, hidden):
    return (x @ x.mT).masked_fill(later(x) | hidden, -1e9).softmax(-1) @ x


def test_json_lists_each_scenario_with_its_end():
    scenarios = check_model(nn.Conv1d(C, C, 3))["scenarios"]
    plain = [own for own in scenarios if (own["rows"], own["padding"], own["training"]) == (1, "none", False)]
    ends = {own["length"]: own["end"] for own in plain}
    assert {length for length, end in ends.items() if end != "held"} == {1, 2}  # Shorter than its kernel.
    assert {3, 4, 5, 63, 64, 65, 1023, 1024, 1025} <= ends.keys()
    assert {(own["rows"], own["training"]) for own in scenarios} == {(1, False), (2, False), (1, True), (2, True)}
    assert all(own["traced"] and own["cross_checked"] for own in plain if own["length"] > 4)


def test_the_options_set_the_ends_of_the_ladder(project):
    def beyond(x):
        return x.flip(-1) if not 5 <= x.shape[-1] <= 70 * 70 else x

    assert not check_model(beyond, min_length=5, max_length=5000)["passed"]
    assert not check_model(beyond, max_length=100)["passed"]
    assert "lengths 5 to 100;" in line(
        rfcli.check(Apply(beyond), (1, C, 64), layout="NCT", min_length=5, max_length=100)
    )
    with pytest.raises(rfcli.RfcliError, match="none is left"):
        check_model(beyond, min_length=9, max_length=8)
    with pytest.raises(rfcli.RfcliError, match="longer than the input"):
        check_model(beyond, min_length=65)
    project("pyproject.toml", '[[tool.rfcli.targets]]\nmodel = "torch.nn:ReLU"\nshape = [1, 2, 16]\nmax-length = 40')
    ran = run("check", "-v")
    assert "lengths 1 to 40;" in ran.words and "in training mode: held, traced, cross-checked" in ran.err


def test_an_fft_of_twice_the_length_wraps_below_its_kernel():
    def filtered(x, taps):
        size = 2 * x.shape[-1]
        return torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(taps.weight[0], size), size)[..., : x.shape[-1]]

    model = Apply(filtered, seeded(lambda: nn.Conv1d(C, C, 8)))
    leaking = [length for length in range(2, 12) if reads_ahead(with_weights(model), (1, C, length), int)]
    assert leaking == [2, 3, 4, 5, 6]
    assert "--min-length" in line(rfcli.check(model, (1, C, 64)))
    assert [check_model(model, min_length=least)["passed"] for least in (6, 7)] == [False, True]


def chunked_scan(size, *, slip=False):
    """The scan of Mamba-2. With the slip it sums over the wrong chunk, which shows from the second one on."""

    def run(m, x):
        u = F.pad(x, (0, 0, 0, -x.shape[1] % size)).unflatten(1, (-1, size))
        total = (-F.softplus(m.rate(u)) / size).cumsum(2)
        inner = (total - total.mT).masked_fill(later(u[:, 0]), -torch.inf).exp() @ u
        ends = F.pad(((total[:, :, -1:] - total).exp() * u).sum(2), (0, 0, 1, 0))
        along = F.pad(total[:, :, -1, 0], (1, 0)).cumsum(1)
        decay = (along[:, None] - along[:, :, None]).masked_fill(later(along).T, -torch.inf).exp()
        carried = torch.einsum("bst,bsc->bsc" if slip else "bst,bsc->btc", decay, ends)
        return (inner + total.exp() * carried[:, :-1, None]).flatten(1, 2)[:, : x.shape[1]]

    return Net(run, rate=nn.Linear(C, 1))


@pytest.mark.parametrize("slip", [False, True])
@pytest.mark.parametrize("has_weights", [True, False])
def test_a_scan_is_judged_past_its_first_chunk(slip, has_weights):
    model = seeded(lambda: chunked_scan(96, slip=slip))
    found = [reads_ahead(with_weights(model), (1, n, C), int, dim=1, out_dim=1, cuts=[n - 5]) for n in (40, 150)]
    assert found == [False, slip]
    assert check(model if has_weights else model.to("meta")).passed != slip


@pytest.mark.slow
def test_a_window_longer_than_the_input_gets_its_true_width():
    def attend(x):
        lag = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        return F.scaled_dot_product_attention(x, x, x, (lag >= 0) & (lag < 150))

    assert reads_by_nudging(Apply(attend), (1, 200, C), 1, 1)[-1].sum() == 150
    report = rfcli.analyze(Apply(attend), STEPS, layout="NTC")
    assert (report.reach, report.rf) == (("local",), (150,))


@pytest.mark.parametrize("share", [1, 4])
def test_a_window_that_grows_with_the_input_is_past(share):
    def smoothed(x):
        width = max(1, x.shape[-1] // share)
        return F.avg_pool1d(F.pad(x, (width - 1, 0)), width, 1)

    report = rfcli.check(Apply(smoothed), (1, C, 64), layout="NCT", max_rf=100)
    assert (report.reach, report.passed, report.causal) == (("past",), False, True)


def test_a_window_that_the_ladder_does_not_pass_is_named():
    model = Net(lambda m, x: causal(x), window_size=10**6)
    assert "short of three times its window_size 1,000,000 (--max-length)" in line(check(model))


@pytest.mark.parametrize(
    ("name", "real"), [("attention_mask", 1), ("padding_mask", 0), ("padding_mask", 1), ("keep", 1)]
)
@pytest.mark.parametrize("zeroed", [False, True])
def test_left_padding_with_a_finite_fill_leaks_only_if_a_real_step_reads_it(name, real, zeroed):
    def run(m, x, mask):
        is_real = mask == real
        y = with_a_fill(x, ~is_real[:, None])
        return m.conv((y * is_real[..., None] if zeroed else y).mT).mT

    model = with_input(name)(run, conv=seeded(Left))
    mask = (torch.arange(40) >= 5)[None] == bool(real)
    wide = with_weights(model)
    assert reads_ahead(lambda x: wide(x, mask)[:, 5:], STEPS, lambda n: n + 5, dim=1, out_dim=1) != zeroed
    report = check(model, {"x": STEPS, name: (1, 40)}, layout={"x": "NTC"}, dtype={name: "bool"})
    assert report.passed == zeroed
    assert zeroed or "with padding on the left" in line(report)


@pytest.mark.parametrize("then_a_conv", [False, True])
def test_padding_is_also_written_as_its_token(then_a_conv):
    def run(m, ids):
        y = with_a_fill(m.embed(ids), ids[:, None] == m.embed.padding_idx)
        return m.conv(y.mT).mT if then_a_conv else y

    model = Net(run, embed=nn.Embedding(50, C, padding_idx=49), conv=Left())
    assert rfcli.check(model, (1, 40), dtype="int64").passed != then_a_conv


@pytest.mark.parametrize("put_back", [False, True])
@pytest.mark.slow
def test_rows_of_unsorted_lengths(put_back):
    def run(m, x, lengths):
        lengths, order = lengths.sort(descending=True)
        packed = m.rnn(pack_padded_sequence(x[order], lengths, batch_first=True))[0]
        y = pad_packed_sequence(packed, batch_first=True, total_length=x.shape[1])[0]
        return y[order.argsort()] if put_back else y

    model = with_input("lengths")(run, rnn=nn.GRU(C, C, batch_first=True))
    report = check(model, {"x": STEPS, "lengths": (1,)}, layout={"x": "NTC"}).to_dict()
    assert [rule for rule, _ in errors(report)] == ["batch-mixing"] * (not put_back)


def test_a_branch_on_flags_that_are_no_mask_is_unknown():
    model = with_input("done")(lambda m, x, done: x * 2 if done.any() else x)
    assert check(model, {"x": STEPS, "done": (1, 40)}, layout={"x": "NTC"}, dtype={"done": "bool"}).causal is None


def test_time_is_judged_at_one_row_too():
    assert not check(Net(lambda m, x: F.normalize(x.squeeze(0), dim=-2 if len(x) == 1 else -1)), (3, 40, C))


@pytest.mark.parametrize("with_its_mask", [False, True])
def test_training_runs_with_gradients(with_its_mask):
    def run(m, x):
        if m.training and torch.is_grad_enabled():
            return checkpoint(m.block, x, later(x) if with_its_mask else None, use_reentrant=False)
        return m.block(x, later(x))

    assert check(Net(run, block=nn.TransformerEncoderLayer(C, 2, 8, batch_first=True))).passed == with_its_mask


def test_an_unknown_step_in_training_hides_no_leak():
    report = check(Net(lambda m, x: x / x.max().item() if m.training else x + 1))
    assert [rule for rule, _ in errors(report.to_dict())] == ["training-leak"]


def test_training_that_neither_witness_can_judge_is_unknown():
    def run(m, x):
        return m.dense(untraceable(x) if m.training else x)

    model = Net(run, dense=nn.Linear(C, C))
    assert "training mode only cross-checked" in line(check(model))
    assert check(model.to("meta")).causal is None


def untraceable(x):
    return torch.linalg.qr(x[..., None] * x[..., None, :] + torch.eye(C))[1][..., 0, :]


@pytest.mark.parametrize("leaks", [False, True])
def test_a_perturbation_that_the_model_refuses_is_scaled_down(leaks):
    def run(m, x):
        if not m.training:
            return m.dense(x)
        assert x[:, :-1].abs().max() < 4.5  # Noise passes, and so does a louder last step, which no output reads early.
        y = m.dense(untraceable(x))
        return torch.cat([y[:, 1:-1], y[:, -2:]], 1) if leaks else y

    model = Net(run, dense=nn.Linear(C, C))
    assert reads_ahead(with_weights(model).train(), STEPS, lambda n: n, scale=0.1, dim=1, out_dim=1) == leaks
    assert [rule for rule, _ in errors(check(model).to_dict())] == ["training-leak"] * leaks


def test_a_cut_that_the_model_refuses_clears_nothing():
    def run(m, x):
        if not m.training:
            return m.dense(x)
        # Like a checksum, this refuses any change but one of the last step.
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        if not torch.equal(x[0, :-1], noise[0, :-1]):
            raise ValueError("the input is damaged")
        y = m.dense(untraceable(x))
        return torch.cat([y[:, 1:-1], y[:, -2:]], 1)

    assert not check(Net(run, dense=nn.Linear(C, C)))


def test_an_output_whose_length_depends_on_values_is_not_cleared_by_the_cross_check():
    def run(m, x):
        y = m.dense(x)
        if not m.training:
            return y
        y = torch.cat([y[:, 1:-1], y[:, -2:]], 1)
        return y[:, : -1 if x[:, :-1].abs().max().tolist() > 4.5 else None]

    assert not check(Net(run, dense=nn.Linear(C, C)))


@pytest.mark.parametrize(("is_tracked", "is_read"), [(True, True), (True, False), (False, True)])
def test_a_statistic_is_a_note_only_if_eval_mode_reads_it_from_a_buffer(is_tracked, is_read):
    def run(m, x):
        if not m.training:
            return x - m.level if is_read else x + 1
        m.level.mul_(0.9).add_(0.1 * x.mean((0, 1)) if is_tracked else 0.1)
        return x - x.mean((0, 1))

    model = Net(run)
    model.register_buffer("level", torch.zeros(C))
    severities = [finding.severity for finding in check(model).findings if finding.rule == "training-leak"]
    assert severities == ["note" if is_tracked and is_read else "error"]


def test_a_branch_for_a_gpu_that_cannot_run_is_named():
    def run(m, x):
        if x.is_cuda:
            import a_missing_kernel  # noqa: F401
        return causal(x) + torch.zeros(C, device=x.device).to(x.device)

    report = check(Net(run))
    assert report.passed and "its branch for a GPU cannot run here" in line(report)


def test_a_list_of_steps_is_one_output():
    assert check(Net(lambda m, x: list(causal(x).unbind(1))))
    assert not check(Net(lambda m, x: [step - x.mean(1) for step in causal(x).unbind(1)]))


def test_the_name_of_a_class_takes_no_output_out():
    cache = dataclasses.make_dataclass("FeatureCache", ["smooth"])
    assert not check(Net(lambda m, x: (x + 1, cache(causal(x, on=False)))))


def test_an_input_that_is_taken_for_no_signal_is_named_or_refused():
    examples = torch.randn(1, C, 64), torch.randn(1, 8)
    speaker = with_input("who")(lambda m, x, who: x + m.dense(who)[..., None], dense=nn.Linear(8, C))
    assert "`who` taken for no signal" in line(rfcli.check(speaker, examples, layout={"x": "NCT"}))
    pitch = with_input("f0")(lambda m, x, f0: x + f0[:, None].repeat_interleave(8, -1))
    with pytest.raises(rfcli.RfcliError, match="`f0` was taken for no part of the signal, but its dimension 1"):
        rfcli.check(pitch, examples, layout={"x": "NCT"})


def test_segments_are_judged_with_two_rows():
    def run(m, x, position_ids):
        document = (position_ids == 0).cumsum(-1)
        allowed = ~later(x) & (document[0, :, None] == document[0]) if len(x) == 1 else ~later(x)
        return F.scaled_dot_product_attention(x, x, x, allowed)

    shapes = {"x": STEPS, "position_ids": (1, 40)}
    report = check(with_input("position_ids")(run), shapes, layout={"x": "NTC"}, segments=[14, 10, 16])
    assert [rule for rule, _ in errors(report.to_dict())] == ["segment-leak"]


def test_segments_invent_no_lookahead_in_a_loop():
    def run(m, x):
        state, states = torch.zeros_like(x[:, 0]), []
        for step in x.unbind(1):
            states.append(state := state * step.sigmoid() + step)
        return torch.stack(states, 1)

    assert check(Net(run), segments=[14, 10, 16], ignore={"segment-leak": "*"}).causal


def test_a_stream_is_compared_with_two_rows():
    class Live(nn.Conv1d):
        def forward(self, x, past):
            x = torch.cat([past, x], -1)
            return super().forward(x), x[:1, :, -2:].expand_as(past)

    with pytest.raises(AssertionError, match="with 2 rows in the batch"):
        rfcli.assert_streams(Left(), Live(C, C, 3), (1, C, 64), state=[torch.zeros(1, C, 2)])


def test_min_length_drops_no_other_scenario_of_a_dear_model():
    wide = nn.Sequential(nn.Linear(C, 512), nn.Linear(512, 512), nn.Linear(512, C))
    model = Net(lambda m, x: m.rnn(m.wide(x))[0], wide=wide, rnn=nn.GRU(C, C))
    report = check(model, (1, 4000, C), min_length=400).to_dict()
    assert [rule for rule, _ in errors(report)] == ["batch-mixing"]
    assert min(own["length"] for own in report["scenarios"]) == 400


@pytest.mark.parametrize("update", ["in place", "through data", "by a sum"])
@pytest.mark.parametrize("shift", [0, -1])
def test_a_written_out_norm_hides_nothing_else_in_training(update, shift):
    def run(m, x):
        if not m.training:
            return x - m.level
        mean = x.sum((0, 1)) / x[..., 0].numel() if update == "by a sum" else x.mean((0, 1))
        if update == "through data":
            m.level.data = m.level.lerp(mean.detach(), 0.1)
        else:
            m.level.lerp_(mean.detach(), 0.1)
        return (x - mean).roll(shift * torch.randint(1, 4, ()).item(), 1)

    model = Net(run)
    model.register_buffer("level", torch.zeros(C))
    assert check(model).passed == (shift == 0)


def test_a_scripted_batch_norm_is_a_note_too():
    model = nn.Sequential(nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(C, C, 3), nn.BatchNorm1d(C))
    assert check_model(torch.jit.script(model))["passed"]


@pytest.mark.parametrize("example", [torch.ones(1, 40), torch.zeros(1, 40)], ids=["of ones", "added"])
@pytest.mark.parametrize("then_a_conv", [False, True])
def test_a_padding_mask_of_floats(example, then_a_conv):
    def run(m, x, mask):
        y = with_a_fill(x, (mask != example[0, 0])[:, None])
        return m.conv(y.mT).mT if then_a_conv else y

    model = with_input("attention_mask")(run, conv=Left())
    assert check(model, (torch.randn(STEPS), example), layout=["NTC", "NT"]).passed != then_a_conv


def test_the_token_that_pads_the_example_is_tried():
    model = Net(
        lambda m, ids: m.conv(with_a_fill(m.embed(ids), ids[:, None] == 7).mT), embed=nn.Embedding(50, C), conv=Left()
    )
    assert not rfcli.check(model, torch.tensor([[7] * 5 + list(range(10, 45))]), layout="NT")


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_of_the_models_own_gets_other_seeds(make):
    model = Net(lambda m, x: causal(x, not (m.training and m.rng.random() < 0.1)), rng=make(0))
    assert not check(model)
    assert model.rng.random() == make(0).random()


def test_a_draw_that_only_a_long_input_makes():
    assert not check(Net(lambda m, x: causal(x, not (m.training and x.shape[1] > 50 and random.random() < 0.5))))


def test_a_second_call_after_a_cache_has_grown():
    def run(m, x):
        length = x.shape[1]
        m.hidden = later(x) if length > len(m.hidden) else m.hidden
        start = max(128 - length, 0)
        return F.scaled_dot_product_attention(x, x, x, ~m.hidden[-length:, start : start + length])

    assert "in a second call" in line(check(Net(run, hidden=later(torch.zeros(1, 128)))))


@pytest.mark.parametrize("ahead", [0, 8])
def test_an_output_that_only_training_has(ahead):
    def run(m, x):
        if not m.training:
            return {"y": x + 1}
        x = x * torch.randint(1, 3, ()).item()
        return {"y": x + 1, "aux": m.head(F.pad(x.mT, (1 - ahead, ahead)))}

    report = check(Net(run, head=nn.Conv1d(C, 40, 2, 2)))
    assert report.passed == (not ahead) and ("of output['aux'] moves" in line(report)) == bool(ahead)


class AsksForItsDevice(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=x.get_device() < 0 and not x.is_cuda)


def test_other_ways_to_ask_for_the_device():
    assert not check(Net(lambda m, x: causal(x, x.get_device() < 0)))
    assert "its scripted branch for another device is not run" in line(check(torch.jit.script(AsksForItsDevice())))


def reversed_on_a_gpu(x: torch.Tensor) -> torch.Tensor:
    return x.flip(1) if x.is_cuda else x


def doubled(x: torch.Tensor, function: int = 0) -> torch.Tensor:
    return 2 * x


@pytest.mark.parametrize(("function", "is_named"), [(reversed_on_a_gpu, True), (doubled, False)])
def test_a_scripted_function_that_asks_for_the_device_is_named(function, is_named):
    scripted, call = torch.jit.script(function), vars(torch.jit.ScriptFunction)["__call__"]
    assert ("its scripted branch" in line(check(Net(lambda m, x: scripted(x))))) == is_named
    assert vars(torch.jit.ScriptFunction)["__call__"] is call


def test_a_scripted_function_gets_any_keyword():
    scripted = torch.jit.script(doubled)
    assert check(Net(lambda m, x: scripted(x, function=1))).passed


def test_a_refused_second_row_is_named():
    assert "it refuses two rows" in line(check(Net(lambda m, x: causal(x).view(1, x.shape[1], C))))


def test_a_note_in_eval_mode_hides_no_error_in_training():
    model = Net(lambda m, x: m.conv(F.pad(x, (0, 4) if m.training else (3, 1))), conv=nn.Conv1d(C, C, 5))
    assert errors(check_model(model, max_lookahead=2)) == [("training-leak", "pad")]


def test_a_last_chunk_of_one_step_is_no_leak():
    def run(m, x):
        state, done = x.new_zeros(len(x), C, C), []
        for chunk in x.split(64, 1):
            done.append(chunk @ state + (chunk @ chunk.mT).tril() @ chunk)
            state = state + chunk.mT @ chunk
        return torch.cat(done, 1)

    assert check(Net(run))


class CostlyScan(nn.Module):
    """Pads to chunks whose size no attribute shows. It costs too much for the usual ladder to reach a second one."""

    def __init__(self, slip):
        super().__init__()
        self.slip, self.up, self.down = slip, nn.Linear(C, 1 << 16), nn.Linear(1 << 16, C)

    def forward(self, x):
        chunks = self.down(self.up(F.pad(x, (0, 0, 0, -x.shape[1] % 64))).tanh()).unflatten(1, (-1, 64))
        totals = chunks.sum(2, keepdim=True)
        carried = totals[:, 1:] if self.slip else totals[:, :-1]
        return (chunks.cumsum(2) + F.pad(carried, (0, 0, 0, 0, 1, 0))).flatten(1, 2)[:, : x.shape[1]]


@pytest.mark.slow
@pytest.mark.parametrize("slip", [False, True])
def test_a_chunk_that_the_input_nearly_fills_is_passed(slip):
    model = seeded(lambda: CostlyScan(slip))
    assert reads_ahead(with_weights(model), (1, 70, C), lambda n: n, dim=1, out_dim=1, cuts=[68]) == slip
    assert check(model, (1, 60, C)).passed != slip


def test_a_note_costs_no_second_trace(caplog):
    def run(m, x):
        state, done = x.new_zeros(len(x), C, C), []
        for chunk in x.split(16, 1):
            done.append(chunk @ state + (chunk @ chunk.mT).tril() @ chunk)
            state = state + chunk.mT @ chunk
        return torch.cat(done, 1)

    with caplog.at_level("INFO", "rfcli"):
        report = check(Net(run), (1, 64, C), max_length=200)
    assert report.passed and "In a loop over pieces" in line(report)
    assert sum(message.endswith("a long input") for message in caplog.messages) == 1


def test_a_branch_in_a_library_is_a_new_path_although_the_users_line_is_the_same(tmp_path):
    source = tmp_path / "site-packages" / "shifting.py"
    library = {"F": F, "__file__": str(source)}
    code = """
def shifted(x):
    if x.shape[1] == 5:
        return F.pad(x, (0, 0, -1, 1))
    return F.pad(x, (0, 0, 1, -1))
"""
    exec(compile(code, source, "exec"), library)
    model = Net(lambda m, x: m.dense(library["shifted"](x)), dense=nn.Linear(C, C))
    assert reads_ahead(with_weights(model), (1, 5, C), int, dim=1, out_dim=1)
    assert not check(model.to("meta"))


class WithItsModeInTheClass(nn.Module):
    """Only its own `eval()` takes it out of training."""

    learns = False

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(C)

    def train(self, mode=True):
        WithItsModeInTheClass.learns = mode
        return super().train(mode)

    def forward(self, x):
        return F.batch_norm(x.mT, self.norm.running_mean, self.norm.running_var, training=self.learns).mT


def test_a_run_after_training_is_in_eval_mode_again():
    model = WithItsModeInTheClass()
    assert not reads_ahead(with_weights(model).eval(), STEPS, lambda n: n, dim=1, out_dim=1)
    assert check(model).passed


def test_a_faint_leak_is_found_in_a_model_that_refuses_negative_input():
    def run(m, x):
        assert x.min() >= 0
        return m.dense(x) + x.mean(1, keepdim=True) / 1000

    model = Net(run, dense=nn.Linear(C, C))
    double = with_weights(model)
    assert reads_ahead(lambda x: double(x.relu()), STEPS, lambda n: n, dim=1, out_dim=1)
    assert check(model, seeded(lambda: torch.randn(STEPS)).relu()).causal is False


def test_a_long_shortest_input_is_not_taken_for_one_chunk():
    model = Net(lambda m, x: F.pad(x, (0, 0, 0, -x.shape[1] % 8)).cumsum(1)[:, : x.shape[1]])
    assert "short of three times" not in line(check(model, (1, 100, C), min_length=97, max_length=120))


@pytest.mark.parametrize("leaks", [False, True])
def test_random_slopes_are_no_leak_in_training(leaks):
    def run(m, x):
        y = m.slopes(m.dense(x).mT.contiguous()).mT
        return y.roll(-1, 1) if leaks and m.training else y

    assert check(Net(run, dense=nn.Linear(C, C), slopes=nn.RReLU())).passed != leaks


def test_a_lazy_norm_is_judged_and_stays_lazy():
    model = nn.Sequential(nn.Conv1d(C, C, 1), nn.LazyBatchNorm1d())
    assert rfcli.check(model, (1, C, 40), layout="NCT").passed
    assert model[1].has_uninitialized_params()

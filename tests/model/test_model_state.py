"""Whatever a model does while it runs, and whatever fails, it comes back as it was."""

import _thread
import argparse
import functools
import importlib
import itertools
import logging
import os
import random
import signal
import sys
import threading
import tracemalloc
import warnings
import weakref
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from traced import Apply, C, Left

import rfcli

SHAPE = (1, C, 64)


class Frozen(OrderedDict):
    """As the configs of diffusers are."""

    def refuse(self, *args, **kwargs):
        raise TypeError("read-only")

    update = pop = __delitem__ = __copy__ = refuse


class Cache:
    def __init__(self):
        self.frames, self.count = deque([0]), 0


class Restless(nn.Module):
    def __init__(self, fails=False):
        super().__init__()
        self.norm, self.dropout, self.conv = nn.BatchNorm1d(C), nn.Dropout().eval(), Left()
        self.gain = nn.Parameter(torch.zeros(C, 1))
        self.register_buffer("calls", torch.zeros(1))
        self.config, self.cache, self.seen, self.kinds = Frozen(width=C, depth=2), Cache(), {"inputs": []}, set()
        self.fails = fails

    def forward(self, x):
        self.calls += 1 + random.random() + np.random.rand()
        self.conv.weight.data *= 2
        self.seen["inputs"].append(x)
        self.kinds.add(x.dtype)
        self.cache.frames.append(1)
        self.cache.count += 1
        self.last = x
        if self.fails:
            raise ValueError("no")
        return self.conv(self.dropout(self.norm(x))) * self.gain + torch.randn_like(x)


def state(model):
    return {
        "tensors": {key: value.tolist() for key, value in model.state_dict().items()},
        "modules": [(module.training, len(module._forward_hooks), list(vars(module))) for module in model.modules()],
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "held": repr([getattr(model, name, None) for name in ("config", "seen", "kinds")]),
        "cache": repr(vars(model.cache)) if hasattr(model, "cache") else None,
    }


def test_a_model_that_changes_itself():
    model = Restless()
    model.norm.register_forward_hook(lambda *_: None)
    before = state(model)
    assert rfcli.check(model, SHAPE).passed
    assert state(model) == before
    assert not torch.nn.modules.module._global_forward_hooks


def test_a_model_that_raises():
    model = Restless(fails=True)
    before = state(model)
    with pytest.raises(rfcli.RfcliError, match="ValueError"):
        rfcli.check(model, SHAPE)
    assert state(model) == before


def test_a_model_that_merges_an_adapter_for_eval_mode():
    class Adapted(Left):
        merged = False

        def train(self, mode=True):
            if self.merged == mode:
                self.weight.data += -1 if mode else 1
                self.merged = not mode
            return super().train(mode)

    model = Adapted()
    before = state(model)
    assert rfcli.check(model, SHAPE).passed
    assert (state(model), model.merged) == (before, False)


@pytest.mark.parametrize("length", [64, 1 << 20])
def test_the_count_of_threads_is_put_back(length):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        rfcli.analyze(nn.Conv1d(4, 1, 3), (1, 4, length))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def guarded(effect, *parts):
    """Has the effect in a forced branch, in training, and at lengths that only the untraced model is given."""

    def forward(x, conv, *others):
        if x.isnan().any():
            effect()
            raise ValueError
        if conv.training or x.shape[-1] > SHAPE[-1]:
            effect()
        return conv(x)

    return Apply(forward, *parts)


def test_a_train_method_that_freezes():
    class Freezes(Left):
        def train(self, mode=True):
            return super().train(mode).requires_grad_(mode)

    model = Freezes()
    assert rfcli.check(model, SHAPE).passed
    assert model.weight.requires_grad


@pytest.mark.parametrize("to_none", [True, False])
def test_gradients_stay(to_none):
    conv = Left()
    conv(torch.randn(SHAPE)).sum().backward()
    gradient, values = conv.weight.grad, conv.weight.grad.tolist()
    assert rfcli.check(guarded(lambda: conv.zero_grad(to_none), conv), SHAPE).passed
    assert conv.weight.grad is gradient
    assert gradient.tolist() == values


def loaded_from(path, **options):
    torch.save(torch.ones(3), path)
    return torch.load(path, **options)


MEMORY = {
    "PyTorch's": lambda path: torch.ones(3),
    "numpy's": lambda path: torch.from_numpy(np.ones(3, np.float32)),
    "loaded": loaded_from,
    "mapped": functools.partial(loaded_from, mmap=True),
    "shared": lambda path: torch.ones(3).share_memory_(),
    "of inference mode": lambda path: torch.inference_mode()(torch.ones)(3),
}
WRITES = {
    "an operator": lambda weight: weight.data.zero_(),
    "numpy": lambda weight: weight.detach().numpy().fill(0),
    "new data": lambda weight: setattr(weight, "data", weight.data.double().repeat(2)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("memory", MEMORY)
def test_a_weight_keeps_its_values_and_its_address(memory, write, tmp_path):
    conv = Left()
    weight = conv.extra = nn.Parameter(MEMORY[memory](tmp_path / "weight.pt"), requires_grad=False)
    addresses = weight.data_ptr(), conv.weight.data_ptr()
    rfcli.check(guarded(lambda: WRITES[write](weight), conv), SHAPE)
    assert (weight.tolist(), weight.dtype) == ([1, 1, 1], torch.float32)
    assert (weight.data_ptr(), conv.weight.data_ptr()) == addresses


def test_a_tensor_and_its_array_stay_one_so_that_a_leak_through_them_shows():
    buffer = torch.zeros(SHAPE)
    array = buffer.numpy()

    def forward(x):
        buffer.copy_(x)
        return x + torch.tensor(array[..., ::-1].copy())

    assert not rfcli.check(Apply(forward), SHAPE, layout="NCT").passed
    assert not array.any()


def test_a_backward_pass_that_was_pending_still_works():
    model = nn.Sequential(Left(), nn.BatchNorm1d(C))
    loss = model(torch.randn(SHAPE).requires_grad_()).square().sum()
    rfcli.check(guarded(lambda: model[0].weight.mul_(2), model), SHAPE)
    loss.backward()
    assert model[0].weight.grad.any()


class Slotted:
    __slots__ = ("count", "unset")


def test_arrays_generators_and_deep_state():
    conv, slotted, closed_over = Left(), Slotted(), 0
    slotted.count = 0
    conv.array, conv.bytes, conv.deep = np.zeros(3), bytearray(2), [[[[[[{"seen": []}]]]]]]
    conv.draws = torch.Generator(), random.Random(0), np.random.default_rng(0), np.random.RandomState(0)

    def effect(default=[]):  # noqa: B006
        nonlocal closed_over
        conv.array += 1
        conv.bytes[0] = slotted.count = slotted.unset = closed_over = 1
        conv.deep[0][0][0][0][0][0]["seen"].append(default.append(1))
        torch.rand(1, generator=conv.draws[0]), [own.random() for own in conv.draws[1:]]

    assert rfcli.check(guarded(effect, conv), SHAPE).passed
    assert (conv.array.any(), conv.bytes, conv.deep) == (False, bytearray(2), [[[[[[{"seen": []}]]]]]])
    assert (slotted.count, hasattr(slotted, "unset"), closed_over, effect.__defaults__) == (0, False, 0, ([],))
    assert torch.equal(conv.draws[0].get_state(), torch.Generator().get_state())
    fresh = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
    assert [own.random() for own in conv.draws[1:]] == [own.random() for own in fresh]


@pytest.mark.slow
def test_a_large_array_and_a_mapped_one_stay(tmp_path):
    conv = Left()
    conv.table, conv.mapped = np.zeros(1 << 22), np.memmap(tmp_path / "table", np.uint8, "w+", shape=4)
    assert rfcli.check(guarded(lambda: conv.table[:2].fill(1), conv), SHAPE).passed
    assert not rfcli.check(guarded(lambda: conv.mapped.fill(1), conv), SHAPE).passed
    assert (conv.table[0], (tmp_path / "table").read_bytes(), conv.mapped.flags.writeable) == (0, bytes(4), True)


@pytest.mark.slow
def test_a_data_set_behind_the_model_is_not_copied(warmed_up):
    conv, data = Left(), np.zeros(1 << 25)
    conv.trainer = argparse.Namespace(loaders=[argparse.Namespace(data=data)])
    tracemalloc.start()
    try:
        assert rfcli.check(conv, SHAPE).passed
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("refer", [lambda flags: flags, weakref.proxy])
def test_a_flag_that_a_guard_sets_for_the_trainer_stays(refer):
    conv, flags = Left(), argparse.Namespace(should_stop=False)
    conv.trainer = refer(flags)
    assert rfcli.check(guarded(lambda: setattr(conv.trainer, "should_stop", True), conv), SHAPE).passed
    assert not flags.should_stop


def test_the_hooks_of_a_weight_stay():
    conv, calls = Left(), []
    mine = conv.weight.register_hook(calls.append)
    model = guarded(lambda: (mine.remove(), conv.weight.register_hook(torch.zeros_like)), conv)
    assert rfcli.check(model, SHAPE).passed
    conv(torch.randn(SHAPE)).sum().backward()
    assert (len(calls), bool(conv.weight.grad.any())) == (1, True)


def test_a_check_inside_autocast_leaves_the_next_step_its_gradients():
    model = Left()
    with torch.autocast("cpu"):
        rfcli.check(model, SHAPE)
        loss = model(torch.randn(SHAPE)).sum()
    loss.backward()
    assert model.weight.grad.any()


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_model_keeps_its_mode_and_its_attributes():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x + 1

    model = torch.jit.script(Counts())
    rfcli.analyze(model, SHAPE)
    assert (model.training, model.calls) == (True, 0)


def test_an_argument_of_the_call_stays():
    class Appends(Left):
        def forward(self, x, cache):
            cache.count += 1
            return super().forward(x)

    cache = Cache()
    assert rfcli.check(Appends(), SHAPE, call_args={"cache": cache}).passed
    assert cache.count == 0


def test_a_librarys_kernel_keeps_what_it_has_compiled(project, monkeypatch):
    """Numba's crashes if that is taken from it."""
    library = """
        class Kernel:
            def __init__(self):
                self.compiled = []

            def __call__(self):
                self.compiled[:] = [1]
    """
    monkeypatch.syspath_prepend(project("site-packages/kernel_maker.py", library).parent)
    conv = Left()
    conv.kernel = importlib.import_module("kernel_maker").Kernel()
    assert rfcli.check(guarded(conv.kernel, conv), SHAPE).passed
    assert conv.kernel.compiled == [1]


RAMPS = {}


@functools.lru_cache
def memoized_ramp(length):
    return torch.arange(length) / 2


class Ramped(Left):
    ramp = None

    def forward(self, x):
        length = x.shape[-1]
        if Ramped.ramp is None or Ramped.length != length:
            Ramped.ramp, Ramped.length = torch.arange(length) / 3, length
        out_of_reach = globals().setdefault("HIDDEN", {}).setdefault(length, torch.ones(length))
        ramp = RAMPS.setdefault(length, torch.arange(length) / 4)
        return super().forward(x) * Ramped.ramp * ramp * memoized_ramp(length) * out_of_reach


def test_caches_are_as_they_were_and_training_goes_on():
    model = Ramped()
    assert rfcli.check(model, SHAPE).passed
    assert (RAMPS, Ramped.ramp, hasattr(Ramped, "length"), memoized_ramp.cache_info().currsize) == ({}, None, False, 0)
    model(torch.randn(SHAPE)).sum().backward()
    assert model.weight.grad.any()


def test_a_tensor_in_a_cache_stays():
    cached = functools.lru_cache(lambda: torch.ones(3))
    ones = cached()
    assert rfcli.check(guarded(lambda: cached().zero_(), Left()), SHAPE).passed
    assert ones.tolist() == [1, 1, 1]


REGISTERING = """
import torch

KINDS, IS_REGISTERED = {}, False


class Net(torch.nn.Module):
    def forward(self, x):
        global IS_REGISTERED
        import lazy_kinds

        if not IS_REGISTERED:
            torch.library.define("rfcli_test::once", "(Tensor x) -> Tensor")  # It raises the second time.
            IS_REGISTERED = True
        return KINDS["tanh"](x)
"""


def test_what_a_first_call_registers_stays_registered(project, monkeypatch):
    project("lazy_kinds.py", "import registering, torch\nregistering.KINDS['tanh'] = torch.tanh")
    monkeypatch.syspath_prepend(project("registering.py", REGISTERING).parent)
    model = importlib.import_module("registering").Net()
    assert rfcli.check(model, SHAPE, layout="NCT").passed
    assert model(torch.zeros(1)).tolist() == [0]


MASKS = {}


def test_a_leak_through_a_global_cache_is_not_undone_out_of_sight():
    def forward(x):
        is_first, MASKS["last"] = "last" not in MASKS, x.shape[-1]
        return x.tanh() if is_first else x.flip(-1)

    assert not rfcli.check(Apply(forward), SHAPE, layout="NCT").passed


def process_state():
    return {
        "streams": (sys.stdin, sys.stdout, sys.stderr, sys.getprofile(), list(sys.meta_path)),
        "functions": [type(own) for own in (open, os.remove, vars(threading.Thread)["start"], nn.Module.__init__)],
        "logging": (logging.root.manager.disable, logging.root.level, list(warnings.filters)),
        "torch": (torch.is_grad_enabled(), torch.is_anomaly_enabled(), torch.get_default_dtype(), torch.initial_seed()),
        "printing": (str(torch.arange(2000) / 3), np.get_printoptions(), np.geterr()),
        "hooks": (len(nn.modules.module._global_forward_hooks), torch._C._len_torch_dispatch_stack()),
        "system": (os.getcwd(), dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "random": state(nn.Module())["random"],
    }


@pytest.fixture
def warmed_up():
    """The first check imports modules, and some of these add warning filters."""
    rfcli.check(Left(), SHAPE)


@pytest.mark.slow
def test_the_settings_of_the_process_stay(warmed_up):
    def effect():
        torch.autograd.set_detect_anomaly(True), torch.set_printoptions(profile="full"), torch.manual_seed(5)
        np.seterr(all="raise"), np.set_printoptions(precision=1), logging.root.setLevel(1), logging.disable()
        os.environ["RFCLI_TEST"], sys.stdout = "1", None
        signal.signal(signal.SIGTERM, signal.SIG_IGN), os.chdir("..")

    model = guarded(effect, Left())
    before = process_state()
    assert rfcli.check(model, SHAPE).passed
    assert process_state() == before


@pytest.mark.slow
def test_threads_take_turns(warmed_up):
    shared, leaking = Restless(), nn.Conv1d(C, C, 3, padding=1)
    before = process_state(), state(shared)
    with ThreadPoolExecutor(4) as pool:
        reports = pool.map(lambda model: rfcli.check(model, SHAPE), [shared, leaking] * 6)
        assert [report.passed for report in reports] == [True, False] * 6
    assert (process_state(), state(shared)) == before


def test_another_thread_prints_and_logs_meanwhile(capsys, caplog):
    inside, printed = threading.Lock(), threading.Lock()
    inside.acquire(), printed.acquire()
    once = itertools.count()

    def users_own():
        with inside:
            print("mine"), logging.getLogger("mine").error("mine")
            printed.release()

    def effect():
        print("the model's")
        if not next(once):
            inside.release(), printed.acquire()

    threading.Thread(target=users_own).start()
    rfcli.check(guarded(effect, Left()), SHAPE)
    assert (capsys.readouterr().out, caplog.messages) == ("mine\n", ["mine"])


@pytest.mark.slow
def test_ctrl_c_at_any_moment(warmed_up):
    model, calls = Restless(), itertools.count()

    def check_and_press_at(moment):
        def count(frame, event, argument):
            if next(calls) == moment:
                _thread.interrupt_main()

        sys.settrace(count)
        try:
            rfcli.analyze(model, SHAPE, layout="NCW")
        finally:
            sys.settrace(None)

    rfcli.analyze(model, SHAPE, layout="NCW")
    check_and_press_at(-1)
    before, total = (process_state(), state(model), model.gain.data_ptr()), next(calls)
    # Before the model is loaded, Python itself may drop an interrupt that lands in a finaliser.
    for moment in random.Random(0).sample(range(200, total * 9 // 10), 150):
        calls = itertools.count()
        with pytest.raises(KeyboardInterrupt):
            check_and_press_at(moment)
        assert (process_state(), state(model), model.gain.data_ptr()) == before, moment


@pytest.mark.parametrize(
    "change",
    [
        lambda held: held.second.insert(0, held.first.pop()),  # Read one after the other, the items stay the same.
        lambda held: held.table.update(c=held.table.pop("b")),
        lambda held: held.table.update(a=2, b=1),
        lambda held: held.ordered.move_to_end("a"),
        lambda held: held.names.symmetric_difference_update({"a", "c"}),
        lambda held: held.empty.append(1),
    ],
)
def test_a_container_comes_back_after_a_change_that_keeps_the_count(change):
    def containers():
        tables = {"table": {"a": 1, "b": 2}, "ordered": OrderedDict(a=1, b=2)}
        return {"first": [1, 2], "second": [3], "names": {"a", "b"}, "empty": [], **tables}

    class Changing(nn.Module):
        def forward(self, x):
            change(self)
            return x.cumsum(-1)

    model = Changing()
    vars(model).update(containers())
    assert rfcli.check(model, SHAPE).passed
    assert {name: getattr(model, name) for name in containers()} == containers()

"""The one place that runs a user's model. Whatever the model does, it, the process and the files stay as they were.

with isolation("Net"):                  # once, from loading the model to its last run
    with borrowed(model):               # to change its weights for some runs
        with running(model, seed=1):    # for each run
            model(x)
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from traceback import walk_tb

import torch
from torch import nn

from rfcli.errors import ModelRaised, RfcliError
from rfcli.model.foreign import Foreign
from rfcli.model.interrupts import deferring_interrupts
from rfcli.model.memory import PrivateCopies, has_memory
from rfcli.model.places import call_user, first_line, is_rfclis_file, is_users_file, package_name, place_of
from rfcli.model.process import keeping_random_state, keeping_settings, reseed, seeded
from rfcli.model.reachable import Reachable
from rfcli.model.sandbox import Sandbox, Stopped, printing_to_stderr, sandboxed, standing_in
from rfcli.model.snapshot import Shared, Snapshot


@dataclass
class _Isolation:
    copies: PrivateCopies = field(default_factory=PrivateCopies)
    arguments: list[object] = field(default_factory=list)
    latest: dict[int, Snapshot] = field(default_factory=dict)
    """The last snapshot of each model, by the model's id. Most runs start from the same state, and reuse it."""
    settled: Mapping[int, bool] = field(default_factory=dict)
    """By id, the models in eval mode that nothing changes between their runs, and whether `eval()` can be skipped."""


_LOCK = threading.RLock()
"""Hooks, patches and the random state belong to the whole process, so threads take turns."""
_ACTIVE: list[_Isolation] = []


@contextmanager
def isolation(name: str) -> Iterator[None]:
    """Opens the scope for loading and running models. A BaseException such as SystemExit becomes an `RfcliError`."""
    with _LOCK, deferring_interrupts(), keeping_random_state(), printing_to_stderr():
        _ACTIVE.append(active := _Isolation())
        try:
            yield
        except Stopped as stop:
            raise RfcliError(f"{name} was stopped in its sandbox, since it {stop.action}", stop.place) from None
        except (Exception, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            raise RfcliError(f"{name} raised {first_line(error)}", place_of(error)) from None
        finally:
            _ACTIVE.pop().latest.clear()
            _release_frames(sys.exception())
            active.copies.move_back()


def _release_frames(error: BaseException | None) -> None:
    """Clears the locals of rfcli's frames in a Ctrl-C's traceback. A snapshot there would share the user's memory."""
    for frame, _ in walk_tb(error.__traceback__ if isinstance(error, KeyboardInterrupt) else None):
        if is_rfclis_file(frame.f_code.co_filename):
            with suppress(RuntimeError):  # It is still running.
                frame.clear()


def protect_arguments(*values: object) -> None:
    """Adds values to the state that is restored after each run, such as a cache that is passed to `forward`."""
    _ACTIVE[-1].arguments += values
    _ACTIVE[-1].latest.clear()


def _snapshot_of(model: nn.Module) -> Snapshot:
    active = _ACTIVE[-1]
    snapshot = active.latest.pop(id(model), None)
    if snapshot is None or not snapshot.is_current(only_shared=id(model) in active.settled):
        snapshot = Snapshot(model, active.arguments, active.copies)
    active.latest[id(model)] = snapshot
    return snapshot


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """On exit, restores the model, and the tensor caches in classes and global variables that it can reach."""
    snapshot = _snapshot_of(model)
    try:
        with _settled({}):
            yield
    finally:
        snapshot.restore(Shared.TENSORS)
        _ACTIVE[-1].latest[id(model)] = snapshot


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Sets eval mode, which may merge an adapter into the weights, and undoes any change to the model on exit."""
    with restored(model):
        reachable = _ACTIVE[-1].latest[id(model)].reachable
        with keeping_settings(), seeded(0), sandboxed(Sandbox(reachable, training=False)):
            _set_mode(model, training=False)
        # The stand-ins act only inside a sandbox, so install them once: that costs a fifth of a small run.
        with standing_in(reachable.variables.values()):
            yield


@contextmanager
def changed_once(model: nn.Module, change: Callable[[nn.Module], None] | None = None) -> Iterator[None]:
    """Borrows the model for many runs. Only `change` may change it, so they need not look for changes made between."""
    with borrowed(model):
        if change:
            change(model)
        _snapshot_of(model)
        with _settled({id(model): _has_plain_modes(model)}):
            yield


@contextmanager
def _settled(models: Mapping[int, bool]) -> Iterator[None]:
    active = _ACTIVE[-1]
    before, active.settled = active.settled, models
    try:
        yield
    finally:
        active.settled = before


@contextmanager
def running(model: nn.Module, *, training: bool = False, seed: int = 0) -> Iterator[Sandbox]:
    """Seeds and sandboxes one run, then restores the model. Raises `Stopped` on an effect that cannot be contained."""
    # A graph from a file runs none of the user's code, and no run changes it. So its runs need not compare its state.
    unchanged = _ACTIVE[-1].latest.get(id(model)) if isinstance(model, Foreign) else None
    snapshot, modules = unchanged or _snapshot_of(model), len(sys.modules)
    sandbox = Sandbox(snapshot.reachable, training=training)
    torch.clear_autocast_cache()
    try:
        with keeping_settings(), seeded(seed), sandboxed(sandbox):
            if not unchanged and (training or not _ACTIVE[-1].settled.get(id(model))):
                _set_mode(model, training=training)
            for generator in snapshot.reachable.generators if seed else ():
                reseed(generator, seed)
            yield sandbox
    finally:
        torch.clear_autocast_cache()  # The user's next step would get casts without a gradient.
        # Globals may record a side effect, so they are restored when it is rolled back. An import cannot be undone.
        is_undone = sandbox.is_rolled_back and not _has_imported_own_code(modules, sandbox)
        if not unchanged:
            snapshot.restore(Shared.ALL if is_undone else Shared.NOTHING)


def has_changed(model: nn.Module) -> bool:
    """Whether the current run has changed the model's state so far."""
    return not _ACTIVE[-1].latest[id(model)].is_current()


def has_drawn(model: nn.Module) -> bool:
    """Whether the current run has drawn from a random generator that the model holds."""
    return _ACTIVE[-1].latest[id(model)].has_drawn()


def _has_imported_own_code(known: int, sandbox: Sandbox) -> bool:
    """Whether the user's or the model's code is in `sys.modules` after its first `known` entries."""
    new = list(sys.modules.items())[known:] if len(sys.modules) > known else []
    files = ((name, getattr(module, "__dict__", {}).get("__file__")) for name, module in new)
    return any(package_name(name) in sandbox.packages or (file and is_users_file(file)) for name, file in files)


def _has_plain_modes(model: nn.Module) -> bool:
    """Whether `train()` and `eval()` only set the modules' flags. A model's own may fold weights, or set a global."""
    return all(
        getattr(getattr(module, name), "__func__", None) is getattr(nn.Module, name)
        for module in model.modules()
        for name in ("train", "eval")
    )


def _set_mode(model: nn.Module, *, training: bool) -> None:
    for module in model.modules():
        if isinstance(module, torch.fx.GraphModule):  # An exported graph raises in train() and eval().
            vars(module).pop("train", None)
            vars(module).pop("eval", None)
    try:
        call_user(model.train if training else model.eval)
    except (Exception, SystemExit) as error:
        what = f"{type(model).__name__}.{'train' if training else 'eval'}()"
        raise ModelRaised(f"{what} raised {type(error).__name__}: {error}", place_of(error)) from None


def tensors_of(model: nn.Module) -> list[torch.Tensor]:
    """Returns the dense tensors with real memory that the model can reach."""
    return list(filter(has_memory, Reachable(list(model.modules())).tensors))

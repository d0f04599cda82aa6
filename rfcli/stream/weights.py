"""Gives the streaming model the offline one's weights, and both double precision, while the two are compared."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import nn

from rfcli.errors import listing
from rfcli.model.foreign import Foreign
from rfcli.model.isolation import borrowed, tensors_of
from rfcli.model.weights import randomise_zero_weights

Weights = Mapping[str, torch.Tensor]

_FILL = 0.1
_MOST_NAMED = 3


class Pairing:
    """The weights of an offline model and of its streaming version, matched by name."""

    def __init__(self, offline: nn.Module, live: nn.Module) -> None:
        self._models = offline, live
        self._ours, self._theirs = map(_named_weights, self._models)
        self._was_given = False
        self._has_file = any(isinstance(model, Foreign) for model in self._models)
        self.prefixes = max(
            _prefixes(self._ours, self._theirs), key=lambda pair: len(_matched(self._ours, self._theirs, pair))
        )
        """The prefix that only the offline names have, and the one that only the streaming names have."""
        self._names = _matched(self._ours, self._theirs, self.prefixes)
        self._strays = [name for name in self._theirs if name not in self._names]

    def ways(self, *, is_untrained: bool) -> Iterator[tuple[str | None, AbstractContextManager[None]]]:
        """Yields each strategy for giving both models the same weights: a note for the user, and a context manager."""
        if self._has_file:
            yield None, nullcontext()
            # A module that has loaded weights of its own must show a stale export as a difference.
            if (
                is_untrained
                and not isinstance(self._models[0], Foreign)
                and set(self._ours) <= set(self._names.values())
            ):
                yield "The module has random weights, so it was given those of the file.", self._from_file()
            return
        # A version without some layers may have had them folded into its weights.
        if self._strays or len(self._names) < len(self._ours):
            yield "The weights' names do not all match, so the streaming model keeps its own weights.", self._kept()
        if not self._strays:
            yield None, self._copied()

    @property
    def problem(self) -> str | None:
        """Why the weights may differ; None if they were copied, or are the same under other names."""
        if self._has_file:
            advice = (
                "If their weights differ, name a function that builds the module and loads those that were exported"
            )
            return f"no output agrees, from the first on. {advice}" if self._differ_in_weights() else None
        known = set(map(_fingerprint, self._ours.values()))
        if not self._strays or all(_fingerprint(tensor) in known for tensor in self._theirs.values()):
            return None
        return _mismatch_message(self._ours, self._theirs, self._strays, set(self._names.values()))

    def _differ_in_weights(self) -> bool:
        """Whether the file has none of the module's weights, under any name."""
        known = set(map(_fingerprint, self._theirs.values()))
        return not self._was_given and not any(
            _fingerprint(tensor) in known for tensor in self._ours.values() if tensor.dim() > 1
        )

    @contextmanager
    def _from_file(self) -> Iterator[None]:
        self._was_given, offline = True, self._models[0]
        with borrowed(offline):
            ours = {**dict(offline.named_buffers()), **self._ours}
            for name, twin in _matched(ours, self._theirs, self.prefixes).items():
                ours[twin].data.copy_(self._theirs[name])
            yield

    @contextmanager
    def _copied(self) -> Iterator[None]:
        offline, live = self._models
        with borrowed(offline), borrowed(live):
            randomise_zero_weights(offline)
            ours, theirs = (dict(model.named_buffers(remove_duplicate=False)) for model in self._models)
            for source, target in ((self._ours, self._theirs), (ours, theirs)):
                for name, twin in _matched(source, target, self.prefixes).items():
                    target[name].data.copy_(source[twin].data)
            yield

    @contextmanager
    def _kept(self) -> Iterator[None]:
        """Keeps each model's weights, but fills the all-zero ones with a constant, which is the same in any layout."""
        ours, theirs = (
            {name: weight for name, weight in weights.items() if "bias" not in name and not weight.any()}
            for weights in (self._ours, self._theirs)
        )
        if Counter(tensor.numel() for tensor in ours.values()) != Counter(tensor.numel() for tensor in theirs.values()):
            names = _matched(ours, theirs, self.prefixes)
            ours, theirs = {twin: ours[twin] for twin in names.values()}, {name: theirs[name] for name in names}
        with ExitStack() as undo:
            for model, blank in zip(self._models, (ours, theirs)):
                undo.enter_context(borrowed(model))
                for weight in blank.values():
                    weight.data.fill_(_FILL)
            yield


def _named_weights(model: nn.Module) -> Weights:
    return model.named_weights() if isinstance(model, Foreign) else dict(model.named_parameters(remove_duplicate=False))


def _prefixes(ours: Weights, theirs: Weights) -> Iterator[tuple[str, str]]:
    """Yields the candidate pairs of name prefixes, for the case that one model wraps the other."""
    yield "", ""
    yield from (("", f"{name}.") for name in dict.fromkeys(name.partition(".")[0] for name in theirs))
    yield from ((f"{name}.", "") for name in dict.fromkeys(name.partition(".")[0] for name in ours))


def _matched(ours: Weights, theirs: Weights, prefixes: tuple[str, str]) -> dict[str, str]:
    """Maps each streaming name to the offline name of the tensor with the same unprefixed name and shape."""
    offline_names = {
        name: prefixes[0] + name.removeprefix(prefixes[1]) for name in theirs if name.startswith(prefixes[1])
    }
    return {
        name: offline_name
        for name, offline_name in offline_names.items()
        if offline_name in ours and ours[offline_name].shape == theirs[name].shape
    }


def _fingerprint(weight: torch.Tensor) -> tuple[int, float, float]:
    """Returns a fingerprint of a weight that a transposition or a flip does not change."""
    values = weight.detach().flatten().abs().double().sort().values
    return len(values), float(values.sum()), float(values.square().sum())


def _mismatch_message(ours: Weights, theirs: Weights, strays: list[str], used: set[str]) -> str:
    def some(names: list[str], of: Weights) -> str:
        shown = [f"{name} ({'×'.join(map(str, of[name].shape))})" for name in names[:_MOST_NAMED]]
        return listing(shown + [f"{len(names) - _MOST_NAMED} more"] * (len(names) > _MOST_NAMED))

    unused = [name for name in ours if name not in used]
    return (
        f"the weights' names do not match. Only the streaming model has {some(strays, theirs)}"
        + (f"; only the offline one has {some(unused, ours)}" if unused else "")
        + ". Give them the same names, or build the streaming model in a function that loads the weights"
    )


@contextmanager
def in_double_precision(*models: nn.Module) -> Iterator[None]:
    """Temporarily casts the models' tensors to double. A fault deep in an untrained network may barely show."""
    tensors = {id(tensor): tensor for model in models for tensor in tensors_of(model)}
    before, default = [(tensor, tensor.data) for tensor in tensors.values()], torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64)
        for tensor, data in before:
            tensor.data = widened(data)
        yield
    finally:
        torch.set_default_dtype(default)
        for tensor, data in before:
            tensor.data = data


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in double precision. Integers and booleans stay as they are."""
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    return tensor if is_integer else tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)

"""Draws an untrained model's random weights anew, by building it again with other seeds."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from rfcli.errors import RfcliError
from rfcli.model.built import Built, is_model
from rfcli.model.imports import imported, made_by
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.loader import building
from rfcli.model.process import seeded
from rfcli.model.sandbox import quietly
from rfcli.model.weights import randomise_zero_weights
from rfcli.model.zoo import timm_model, torchvision_model
from rfcli.project.jobs import Job
from rfcli.project.targets import is_stock

_WEIGHTS_TO_DRAW = 1 << 26
"""About this many are drawn in all. A large model is slow to build, and its field varies little between draws."""


@dataclass(frozen=True)
class WeightDraws:
    job: Job
    loaded_model: LoadedModel

    @property
    def most(self) -> int:
        """The number of draws that is worth its time, the model's present weights included."""
        count = sum(weight.numel() for weight in self.loaded_model.model.parameters())
        can_be_built = is_stock(self.job.model) or self._maker is not None
        return max(2, _WEIGHTS_TO_DRAW // (count or 1)) if can_be_built else 1

    def redraw(self, seed: int) -> bool:
        """Gives the model the weights of a build with this seed. Returns False if that gives no other weights."""
        model, rebuilt = self.loaded_model.model, None
        with suppress(RfcliError), self._building(seed):
            rebuilt = self._rebuilt()
        if rebuilt is None or _shapes(rebuilt) != _shapes(model):
            return False
        old, new = _tensors(model), _tensors(rebuilt)
        changed = {name for name in old if not old[name].equal(new[name].to(old[name]))}
        if changed.isdisjoint(dict(model.named_parameters())):
            return False
        with torch.no_grad():
            for name in changed:
                old[name].copy_(new[name])
        return True

    @cached_property
    def _maker(self) -> object:
        """The class or the factory that the target names, or None.

        A model that its file builds on import has none: to run that file again might train it, or save it.
        """
        source, _, name = self.job.model.rpartition(":")
        if source and not self.job.model.startswith("hf:"):
            with suppress(RfcliError), self._building(0):
                named = imported(source, name, reuse=True)
                return None if is_model(named) else named
        return None

    def _rebuilt(self) -> nn.Module:
        (source, _, name), args = self.job.model.rpartition(":"), dict(self.job.tracing.arg)
        if is_stock(self.job.model):
            model = (timm_model(name, args) if source else torchvision_model(name, args, weightless=False)).model
            randomise_zero_weights(model, biases=False)
            return model
        return Built.of(made_by(self._maker, self.job.model, args)).model

    @contextmanager
    def _building(self, seed: int) -> Iterator[None]:
        with quietly(), building(self.job.model), seeded(seed), self.loaded_model.gpu.emulated():
            yield


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the tensors that can be overwritten: not lazy ones that have not run, nor sparse or expanded ones."""
    return {
        name: tensor
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and 0 not in tensor.stride()
    }


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in _tensors(model).items()}

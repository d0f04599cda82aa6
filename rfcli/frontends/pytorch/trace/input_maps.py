"""Makes a model's inputs for a trace, and learns from their use what they are."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprints
from rfcli.frontends.pytorch.trace.constants.propagation import ConstantPropagation, Origin
from rfcli.frontends.pytorch.trace.flow.call_tables import TableBuilder
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.dependency_store import DependencyStore
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.separators import Separated
from rfcli.frontends.pytorch.trace.settings import Reason, Retrace
from rfcli.model.border_inputs import separator_of
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import shares


class TracedInputs:
    """The inputs of one traced run."""

    def __init__(
        self,
        loaded_model: LoadedModel,
        builder: LayerBuilder,
        dep_maps: DependencyStore,
        constants: ConstantPropagation,
        fingerprints: Fingerprints,
    ) -> None:
        self.described = list(loaded_model.inputs)
        """The inputs' descriptions, with what the run has shown, such as the size of a vocabulary."""
        self.dep_maps: list[DependencyMap] = []
        self._loaded_model, self._builder, self._stored, self._constants = loaded_model, builder, dep_maps, constants
        self._fingerprints = fingerprints
        self._tensors: list[torch.Tensor] = []

    def tensors(self, scale: float, state_dims: Mapping[int, tuple[int, ...]]) -> list[torch.Tensor]:
        """Makes the input tensors, and gives each signal its first dependency map."""
        main = self.described[0]
        try:
            self._tensors = self._loaded_model.samples(scale=scale)
        except (RuntimeError, MemoryError):
            raise RfcliError(f"{self._loaded_model.name}: an input of shape {main} does not fit in memory") from None
        for index, (given, tensor) in enumerate(zip(self.described, self._tensors)):
            self._fingerprints.name(tensor, _label(index))
            if given.is_constant:
                self._constants.mark(tensor, Origin(rests_on=frozenset([_label(index)])))
                continue
            is_incidental, is_separate = index > 0 and given.is_padding_mask, given.is_separate and given.is_signal
            self._constants.mark(tensor, Origin(variable=True, is_incidental=is_incidental, is_separate=is_separate))
            if (separator := separator_of(given)) is not None:
                self._constants.note(tensor, Separated(separator))
            if terms := self._builder.input_terms(index, given, main):
                self.dep_maps.append(DependencyMap(tuple(tensor.shape), terms))
                self._stored.write(tensor, self.dep_maps[-1])
            elif index in state_dims and isinstance(self._builder, TableBuilder):
                self._stored.write(tensor, self._builder.state(index, tuple(tensor.shape), state_dims[index]))
        return self._tensors

    def looked_up(self, indices: torch.Tensor, entries: int) -> None:
        """Notes that these indices go into an embedding with so many entries."""
        if indices.is_floating_point():
            self._retrace_with_tokens(indices)
        if indices.is_floating_point() and self._stored.has(indices):
            if self.described[0].dtype is not None:
                name = self._loaded_model.name
                raise RfcliError(f"{name} looks an input up in an embedding; give that one --dtype int64")
            raise Retrace(Reason.WRONG_INPUTS, (replace(self.described[0], dtype=torch.int64), *self.described[1:]))
        for index, (given, tensor) in enumerate(zip(self.described, self._tensors)):
            rests_on_it = _label(index) in self._constants.origin(indices).rests_on
            if given.is_length and rests_on_it and indices.numel() == tensor.numel():
                self.described[index] = replace(given, is_length=False)
                raise Retrace(Reason.WRONG_INPUTS, tuple(self.described))
            if shares(indices, tensor):
                self.described[index] = replace(given, vocabulary=min(entries, given.vocabulary or entries))
                if index and given.is_padding_mask:
                    raise Retrace(Reason.WRONG_INPUTS, tuple(self.described))

    def _retrace_with_tokens(self, indices: torch.Tensor) -> None:
        """Starts over with whole numbers in the input that these indices are a view of, unless it has a type."""
        for index, (given, tensor) in enumerate(zip(self.described, self._tensors)):
            if given.dtype is None and shares(indices, tensor):
                self.described[index] = replace(given, dtype=torch.int64)
                raise Retrace(Reason.WRONG_INPUTS, tuple(self.described))


def _label(index: int) -> str:
    return f"input {index}"

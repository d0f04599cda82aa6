"""The offline model as a stream sees it: its inputs, its results, and its graph at any remainder of a period."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from rfcli.model.inputs import Input
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import without_autograd
from rfcli.model.runner import run_on
from rfcli.network import TIME
from rfcli.stream.live.conversion import graph_of
from rfcli.stream.live.model_record import record_of
from rfcli.stream.live.nodes import Graph
from rfcli.stream.live.readouts import longest_with_the_same_conditions, require_no_further_input_is_read
from rfcli.stream.live.thresholds import thresholds_of


@dataclass(frozen=True)
class Offline:
    """Call its methods only inside `isolation`."""

    loaded_model: LoadedModel
    period: int
    """The samples that give each layer a whole number of steps."""
    is_positive: bool = False
    """Whether the test signals are positive, for a model that takes a logarithm or a root of its input."""

    @classmethod
    def of(cls, loaded_model: LoadedModel, period: int) -> "Offline":
        plain = cls(loaded_model, period)
        results = plain.results(plain.noise(loaded_model.length)).values()
        return cls(loaded_model, period, is_positive=not all(result.isfinite().all() for result in results))

    @cached_property
    def taken(self) -> list[int]:
        """The indices of the inputs that a stream takes. Lengths, positions and masks for padding it knows itself."""
        inputs = enumerate(self.loaded_model.inputs)
        return [index for index, given in inputs if not given.is_constant and given.real_flag is None]

    @property
    def inputs(self) -> list[Input]:
        return [self.loaded_model.inputs[index] for index in self.taken]

    @cached_property
    def time_dims(self) -> list[int | None]:
        return [given.dim_of(TIME) for given in self.inputs]

    def noise(self, length: int, seed: int = 0) -> list[Tensor]:
        """Returns seeded values for the inputs that a stream takes."""
        samples = self.loaded_model.at(length).samples(seed + 1)  # The seed 0 would repeat a given example.
        taken = (samples[index] for index in self.taken)
        return [tensor.abs() if self.is_positive and tensor.is_floating_point() else tensor for tensor in taken]

    def _arguments(self, tensors: Sequence[Tensor]) -> tuple[LoadedModel, list[Tensor]]:
        length = next(tensor.shape[dim] for tensor, dim in zip(tensors, self.time_dims) if dim is not None)
        loaded_model, given = self.loaded_model.at(length), dict(zip(self.taken, tensors))
        arguments = loaded_model.samples()
        for index, described in enumerate(loaded_model.inputs):
            if index in given:
                arguments[index] = given[index].clone()
            elif described.is_length or described.real_flag is not None:
                arguments[index].fill_(length if described.is_length else described.real_flag or 0)
        return loaded_model, arguments

    def results(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """Runs the model on a whole signal, with no padding in it."""
        return {name: result.detach().clone() for name, result in run_on(*self._arguments(tensors)).items()}

    def graph(self, lengths: Sequence[int]) -> Graph:
        """Records the model at these lengths, which must differ by whole periods, and returns its graph."""
        records = [record_of(*self._arguments(self.noise(length)), self.taken) for length in lengths]
        further = [value for value, dim in zip(records[0].inputs, self.time_dims) if dim is None]
        require_no_further_input_is_read(records[0], further)
        with without_autograd():
            graph = graph_of(records, [length // self.period for length in lengths])
            longest = longest_with_the_same_conditions(records, lengths)
        thresholds = tuple(thresholds_of([record.comparisons for record in records], lengths))
        return replace(graph, longest=longest, thresholds=thresholds)

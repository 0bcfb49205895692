"""A runner in a worker process, and the proxy that stands for it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate

from porter.declare.conventions import Conventions
from porter.declare.probes import Tap
from porter.running.calling import into_model, is_raised_by_porter
from porter.running.exporting import Blueprint, WrittenGraph
from porter.running.runner import Runner, Variable, Weights
from porter.running.survey import Operation, Survey
from porter.running.trace import Call, Trace
from porter.running.worker import Parameters, Pending, Result, Worker
from porter.support.arrays import Array, Inputs
from porter.support.errors import BugInWorker, PorterError
from porter.support.modules import failure


class Runners:
    """The worker's end. It holds runners by name."""

    def __init__(self) -> None:
        self.runners: dict[str, Runner] = {}
        #: A call's handle cannot leave the process, so its number here goes in its place.
        self._calls: list[Call] = []

    def ask(self, name: str, method: str, positional: Sequence[object], named: Mapping[str, object]) -> Any:
        return getattr(self.runners[name], method)(*positional, **named)

    def run(self, name: str, method: str, positional: Sequence[object], named: Mapping[str, object]) -> Any:
        """Ask for a method that runs the model. Only the model's own errors then count as its failure."""
        try:
            return into_model(getattr(self.runners[name], method), *positional, **named)
        except Exception as error:
            if not isinstance(error, PorterError) and is_raised_by_porter(error):
                raise BugInWorker(failure(error)) from error
            raise

    def trace(self, name: str, inputs: Inputs, weights: Weights | None, inner: bool) -> Trace:
        trace: Trace = self.run(name, "trace", (inputs, weights), {"inner": inner})
        for call in trace.calls:
            kept = Call(**vars(call))
            call.handle = None
            # Runs with other weights are experiments, whose layers nobody runs again.
            if kept.handle is not None and not weights:
                call.handle = len(self._calls)
                self._calls.append(kept)
        return trace

    def rerun(self, name: str, handle: int, weights: Weights | None, config: Mapping[str, object]) -> list[Array]:
        outputs: list[Array] = self.run(name, "rerun", (self._calls[handle], weights), config)
        return outputs

    def export(self, name: str, blueprint: Blueprint, path: Path) -> WrittenGraph:
        """The guards are the framework's own objects and stay here, so only the axes that they bind are told."""
        graph = self.runners[name].export(blueprint, path)
        return replace(graph, guards=(), doubtful_axes=list(graph.bound_axes(blueprint)))


class RemoteRunner(Runner):
    """Stands for a runner in a worker."""

    def __init__(self, worker: Worker[Any], name: str, conventions: Conventions) -> None:
        self._worker: Worker[Runners] = worker
        self.name = name
        self.conventions = conventions

    def begin(
        self,
        method: Callable[Concatenate[Runner, Parameters], Result],
        *positional: Parameters.args,
        **named: Parameters.kwargs,
    ) -> Pending[Result]:
        """Start one of Runner's methods without waiting, so that two workers run side by side."""
        return self._worker.submit(Runners.ask, self.name, method.__name__, positional, named)

    def begin_run(
        self,
        method: Callable[Concatenate[Runner, Parameters], Result],
        *positional: Parameters.args,
        **named: Parameters.kwargs,
    ) -> Pending[Result]:
        """The same as `begin`, for a method that runs the model."""
        return self._worker.submit(Runners.run, self.name, method.__name__, positional, named)

    def longest_sum(self, inputs: Inputs) -> int:
        return self.begin_run(Runner.longest_sum, inputs)()

    def kernel_rounding(self, inputs: Inputs) -> float:
        return self.begin_run(Runner.kernel_rounding, inputs)()

    def input_shapes(self) -> list[tuple[int | None, ...]]:
        return self.begin(Runner.input_shapes)()

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        return self._worker.call(Runners.trace, self.name, inputs, weights, inner)

    def rerun(self, call: Call, weights: Weights | None = None, **config: object) -> list[Array]:
        if call.handle is None:
            return super().rerun(call, weights, **config)
        return self._worker.call(Runners.rerun, self.name, call.handle, weights, config)

    def operations(self, inputs: Inputs, *, fused: bool = False) -> Trace:
        return self.begin_run(Runner.operations, inputs, fused=fused)()

    def survey(self, inputs: Inputs, *, in_depth: bool = False) -> Survey:
        return self.begin_run(Runner.survey, inputs, in_depth=in_depth)()

    def outputs_without(self, inputs: Inputs, skipped: Collection[Operation]) -> Trace:
        return self.begin_run(Runner.outputs_without, inputs, skipped)()

    def declares(self, inputs: Inputs) -> bool:
        return self.begin(Runner.declares, inputs)()

    def weights(self) -> dict[str, Array]:
        return self.begin(Runner.weights)()

    def weights_named(self, names: Sequence[str]) -> dict[str, Array]:
        return self.begin(Runner.weights_named, names)()

    def assign(self, weights: Weights) -> None:
        self.begin(Runner.assign, weights)()

    def tap(self, inputs: Inputs, taps: Sequence[Tap]) -> dict[str, Array]:
        return self.begin_run(Runner.tap, inputs, taps)()

    def unexercised(self) -> list[str]:
        return self.begin(Runner.unexercised)()

    def places(self) -> list[str]:
        return self.begin(Runner.places)()

    def variables(self) -> dict[str, Variable]:
        return self.begin(Runner.variables)()

    def config(self) -> Mapping[str, object]:
        return self.begin(Runner.config)()

    def save(self, path: Path, note: str) -> None:
        self.begin(Runner.save, path.absolute(), note)()

    def completed_inputs(self, given: Inputs) -> Inputs:
        return self.begin(Runner.completed_inputs, given)()

    def embed_sentences(self, folder: Path) -> None:
        self.begin(Runner.embed_sentences, folder.absolute())()

    def export(self, blueprint: Blueprint, path: Path) -> WrittenGraph:
        return self._worker.call(Runners.export, self.name, blueprint, path.absolute())

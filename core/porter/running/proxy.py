"""A runner in a worker process, and the proxy that stands for it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate

from porter.declare.conventions import Conventions
from porter.declare.inputs.kind import Example
from porter.declare.probes import Tap
from porter.running.runner import Runner, Variable, Weights
from porter.running.trace import Call, Trace
from porter.running.worker import Parameters, Pending, Result, Worker
from porter.support.arrays import Array, Inputs


class Runners:
    """The worker's end. It holds runners by name."""

    def __init__(self) -> None:
        self.runners: dict[str, Runner] = {}
        #: A call's handle cannot leave the process, so its number here goes in its place.
        self._calls: list[Call] = []

    def ask(self, name: str, method: str, positional: Sequence[object], named: Mapping[str, object]) -> Any:
        return getattr(self.runners[name], method)(*positional, **named)

    def trace(self, name: str, inputs: Inputs, weights: Weights | None, inner: bool) -> Trace:
        trace = self.runners[name].trace(inputs, weights, inner=inner)
        for call in trace.calls:
            kept = Call(**vars(call))
            call.handle = None
            # Runs with other weights are experiments, whose layers nobody runs again.
            if kept.handle is not None and not weights:
                call.handle = len(self._calls)
                self._calls.append(kept)
        return trace

    def rerun(self, name: str, handle: int, weights: Weights | None, config: Mapping[str, object]) -> list[Array]:
        return self.runners[name].rerun(self._calls[handle], weights, **config)


class RemoteRunner(Runner):
    """Has the type of the runner that it stands for."""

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

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        return self._worker.call(Runners.trace, self.name, inputs, weights, inner)

    def rerun(self, call: Call, weights: Weights | None = None, **config: object) -> list[Array]:
        if call.handle is None:
            return super().rerun(call, weights, **config)
        return self._worker.call(Runners.rerun, self.name, call.handle, weights, config)

    def operations(self, inputs: Inputs, *, fused: bool = False) -> Trace:
        return self.begin(Runner.operations, inputs, fused=fused)()

    def weights(self) -> dict[str, Array]:
        return self.begin(Runner.weights)()

    def weights_named(self, names: Sequence[str]) -> dict[str, Array]:
        return self.begin(Runner.weights_named, names)()

    def assign(self, weights: Weights) -> None:
        self.begin(Runner.assign, weights)()

    def tap(self, inputs: Inputs, taps: Sequence[Tap]) -> dict[str, Array]:
        return self.begin(Runner.tap, inputs, taps)()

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

    def export(self, examples: Sequence[Example], taps: Sequence[Tap], path: Path, opset: int, note: str) -> None:
        self.begin(Runner.export, examples, taps, path.absolute(), opset, note)()

"""What porter asks of a running model, in its own process or behind a proxy."""

import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from porter.declare.conventions import Conventions
from porter.declare.inputs.kind import Example
from porter.declare.probes import Tap
from porter.running import nudging
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, Shape
from porter.support.errors import ModelFailed, PorterError


@contextmanager
def seeded_generators() -> Iterator[None]:
    """Seed the global generators, which any model may draw from, and put them back afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(0)
        np.random.seed(0)
        if torch := sys.modules.get("torch"):
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(0)
        yield


Weights = Mapping[str, Array]


class NotSupported(PorterError):
    """This kind of model cannot do that. An experiment that needs it does not apply."""


class RunFailed(PorterError):
    """The model raised an error on these inputs."""


#: How a run ends that a model cannot make, in this process or in a worker. Anything else is a bug.
CANNOT_RUN = (NotSupported, RunFailed, ModelFailed)


@dataclass(frozen=True)
class Variable:
    """One of a model's tensors, without its values."""

    shape: Shape
    dtype: str
    #: For a tensor with several names, the first of them.
    tied_to: str | None = None


class Runner:
    """Whatever it runs, it leaves the model as it found it. Only `trace` has no default."""

    conventions: Conventions
    # What the default `tap` learned in its latest run.
    _unexercised: Sequence[str] = ()
    _places: Sequence[str] = ()

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        """Run the model, with some weights replaced. Without `inner`, record only the outputs."""
        raise NotImplementedError

    def trace_second_call(self, first: Inputs, inputs: Inputs, *, inner: bool = True) -> Trace:
        """With whatever the model keeps from a call on `first`."""
        self.trace(first, inner=False)
        return self.trace(inputs, inner=inner)

    def operations(self, inputs: Inputs, *, fused: bool = False) -> Trace:
        """Every single operation of a run, inside layers too. `fused` keeps the kernels that a plain run may take."""
        trace = self.trace(inputs)
        for call in trace.calls:
            call.handle = None
        return trace

    def seeded(self) -> AbstractContextManager[None]:
        """For the time being, the model draws the same random numbers as the last time."""
        return seeded_generators()

    def widened(self, bits: int = 32) -> AbstractContextManager[bool]:
        """For the time being, it computes in floats of at least this size. Gives whether that is a change."""
        return nullcontext(False)

    def nudged(self, seed: int) -> AbstractContextManager[Any]:
        """For the time being, its weights are moved by one unit in the last place, if they can be changed."""
        return self._nudged_by_assigning(seed)

    @contextmanager
    def _nudged_by_assigning(self, seed: int) -> Iterator[None]:
        if type(self).assign is Runner.assign:
            yield
            return
        generator, before = np.random.default_rng(seed), self.weights()
        try:
            self.assign({name: nudging.nudged(generator, np.asarray(values)) for name, values in before.items()})
            yield
        finally:
            self.assign(before)

    def tap_nudged(self, inputs: Inputs, taps: Sequence[Tap], seed: int) -> dict[str, Array]:
        """With the inputs and weights moved, unless the seed is 0."""
        with self.nudged(seed) if seed else nullcontext():
            return self.tap(nudging.nudged_inputs(inputs, seed), taps)

    def rerun(self, call: Call, weights: Weights | None = None, **config: object) -> list[Array]:
        """Run one layer again on the same input, in float32 and for inference, with some changes."""
        raise NotSupported(f"a {self.conventions.name} model cannot run one layer alone")

    def weights(self) -> dict[str, Array]:
        """Copies of the weights, by name."""
        return {}

    def weights_named(self, names: Sequence[str]) -> dict[str, Array]:
        """Those of them that it has."""
        weights = self.weights()
        return {name: weights[name] for name in names if name in weights}

    def assign(self, weights: Weights) -> None:
        """Change some weights for good."""
        raise NotSupported(f"porter does not change the weights of a {self.conventions.name} model.")

    def gradients(self, inputs: Sequence[Array], slopes: Sequence[Array]) -> tuple[list[Array], dict[str, Array]]:
        """Of the sum of the outputs times their slopes, in inference: for each input, and for each parameter."""
        raise NotSupported(f"porter takes no gradients of a {self.conventions.name} model")

    def tap(self, inputs: Inputs, taps: Sequence[Tap]) -> dict[str, Array]:
        """Run the model. Gives the values by probe, leaving out those that it did not compute."""
        inner = any(tap.output is None for tap in taps) or not self._places
        trace = self.trace(inputs, inner=inner)
        outputs = trace.outputs
        by_position = dict(enumerate(outputs.values()))
        layers = {call.name: call for call in reversed(trace.calls) if call.is_layer}
        tapped: dict[str, Call] = {}
        for tap in taps:
            if tap.output is None:
                call = layers.get(tap.at)
            else:
                call = outputs.get(tap.output) if isinstance(tap.output, str) else by_position.get(tap.output)
            if call:
                tapped[tap.probe] = call
        if inner:
            upstream = {step for call in tapped.values() for step in [call, *call.ancestors()]}
            reached = {name for step in upstream for name in step.weights}
            self._unexercised = [name for name in trace.weights if name not in reached]
            self._places = list(layers)
        before = {tap.probe for tap in taps if tap.before}
        return {probe: call.inputs[0] if probe in before else call.outputs[0] for probe, call in tapped.items()}

    def unexercised(self) -> list[str]:
        """The weights that reached no tap."""
        return list(self._unexercised)

    def input_shapes(self) -> list[tuple[int | None, ...]]:
        """Those that it declares, with None for an axis of any length."""
        return []

    def places(self) -> list[str]:
        """The names at which it can be tapped."""
        return list(self._places)

    def variables(self) -> dict[str, Variable]:
        return {name: Variable(values.shape, values.dtype.name) for name, values in self.weights().items()}

    def state(self) -> Mapping[str, object]:
        """The weights in their own types, to be saved."""
        return self.weights()

    def in_inference(self) -> AbstractContextManager[bool]:
        """For the time being. Gives whether the model was in training mode."""
        return nullcontext(False)

    def config(self) -> Mapping[str, object]:
        """The model's structure, as its library would store it."""
        return {}

    def save(self, path: Path, note: str) -> None:
        """In a format that only the library can write."""
        raise NotSupported(f"cannot write {path.name} for a {self.conventions.name} model.")

    def export(self, examples: Sequence[Example], taps: Sequence[Tap], path: Path, opset: int, note: str) -> None:
        """To ONNX."""
        raise NotSupported(f"a {self.conventions.name} model cannot be exported to ONNX.")

"""What porter asks of a running model, in its own process or behind a proxy."""

import itertools
import random
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from porter.declare.conventions import Conventions
from porter.declare.inputs.batch import CallOrder
from porter.declare.inputs.space import has_shape
from porter.declare.probes import Tap
from porter.running import nudging
from porter.running.calling import NotSupported, into_model, reporting_model_errors
from porter.running.exporting import Blueprint, WrittenGraph
from porter.running.operations import Made, Operations, SinkMaker
from porter.running.own_code import CodeReader, parameters_of
from porter.running.rounding import AssignedExpansion, Expansion, Precision
from porter.running.survey import Operation, Survey
from porter.running.surveyor import Surveyor
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, Shape, each, listed, sample_count
from porter.support.errors import PorterError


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

_SINGLE_STEPS = 3
_SUMS = re.compile(r"^(Reduce)?(Mean|Sum)$|Av(era)?ge?_?Pool", re.IGNORECASE)


@dataclass(frozen=True)
class Variable:
    """One of a model's tensors, without its values."""

    shape: Shape
    dtype: str
    #: For a tensor with several names, the first of them.
    tied_to: str | None = None


class LowRank(NamedTuple):
    """An update of a linear layer, which adds `scale * up @ down @ x` to its output."""

    down: Array
    up: Array
    scale: float


class Runner:
    """Runs one model and leaves it as it was. A subclass must define `trace`; the rest has defaults."""

    conventions: Conventions
    #: Whether it answers for any input. A dump answers for one.
    is_live = True
    #: Whether watching inner layers can send the model down another path, as torch's hooks do with fused attention.
    taps_can_change_outputs = True
    # What the default `tap` learned in its latest run.
    _unexercised: Sequence[str] = ()
    _places: Sequence[str] = ()

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        """Run the model, with some weights replaced. Without `inner`, record only the outputs."""
        raise NotImplementedError

    def trace_second_call(self, first: Inputs, inputs: Inputs, *, inner: bool = True) -> Trace:
        """Trace a call that follows one on `first`, with whatever state the model kept from that."""
        into_model(self.trace, first, inner=False)
        return into_model(self.trace, inputs, inner=inner)

    def checked_trace(
        self,
        inputs: Inputs,
        role: str,
        weights: Weights | None = None,
        *,
        inner: bool = True,
        order: CallOrder = CallOrder.FIRST,
    ) -> Trace:
        """Trace the model, and raise `RunFailed` if it rejects the inputs. The message calls it the `role`."""
        if order is CallOrder.SECOND:
            with reporting_model_errors(f"the {role} failed in a second call"):
                return into_model(self.trace_second_call, _in_other_order(inputs), inputs, inner=inner)
        shapes = ", ".join(str(values.shape) for values in listed(inputs))
        with reporting_model_errors(f"the {role} failed on inputs of shape {shapes}"):
            if order is CallOrder.REDRAWN:
                into_model(self.trace, inputs, weights, inner=False)
            return into_model(self.trace, inputs, weights, inner=inner)

    def longest_sum(self, inputs: Inputs) -> int:
        """The most terms that a run adds one after the other, in a mean, a pool or a group norm."""
        if not self.conventions.sums_in_order or not self.conventions.shows_layers:
            return 1
        calls = self.checked_trace(inputs, "source").calls
        return max((_summed_terms(call) for call in calls if call.inputs and call.outputs), default=1)

    def kernel_rounding(self, inputs: Inputs) -> float:
        """How far the outputs move by rounding that its kernels do in any precision, as a float16 table does."""
        return 0.0

    def watch_operations(self, inputs: Inputs, make_sink: SinkMaker[Made], *, fused: bool) -> Made:
        """Tell a sink of each operation, inside layers too. `fused` keeps the kernels that a plain run may take."""
        raise NotSupported(f"porter does not see the operations of a {self.conventions.name} model")

    def operations(self, inputs: Inputs, *, fused: bool = False) -> Trace:
        """Trace the single operations, or the layers if those cannot be seen."""
        with suppress(NotSupported):
            return into_model(self.watch_operations, inputs, partial(Operations, self.conventions), fused=fused)
        trace = into_model(self.trace, inputs)
        for call in trace.calls:
            call.handle = None
        return trace

    def replayable_operations(self, inputs: Inputs) -> Trace:
        """Trace the single operations, so that each can be computed again where the framework allows that."""
        with suppress(NotSupported):
            sink = partial(Operations, self.conventions, replayable=True)
            return into_model(self.watch_operations, inputs, sink, fused=False)
        return into_model(self.trace, inputs)

    def outputs_without(self, inputs: Inputs, skipped: Collection[Operation]) -> Trace:
        """The outputs of a run in which these operations, and their like in other blocks, change nothing."""
        raise NotSupported(f"porter cannot leave a step out of a {self.conventions.name} model")

    def survey(self, inputs: Inputs, *, in_depth: bool = False) -> Survey:
        """Find what could make the model behave otherwise on other inputs. `in_depth` adds ties and overflows."""
        reader = CodeReader()
        with self.seeded(), reader.watching():
            try:
                survey = into_model(self.watch_operations, inputs, partial(Surveyor, in_depth=in_depth), fused=True)
            except NotSupported:
                survey = Survey()
                if self.entry_point():
                    into_model(self.trace, inputs, inner=False)
        reader.add_to(survey)
        if entry_point := self.entry_point():
            survey.parameters = parameters_of(
                entry_point, inputs if isinstance(inputs, Mapping) else len(listed(inputs))
            )
        survey.has_cache = self.has_cache()
        return survey

    def entry_point(self) -> Callable[..., object] | None:
        """The Python function that takes the inputs, if the model has one."""
        return None

    def input_names(self) -> dict[str, bool]:
        """The model's names for its inputs, each with whether it may be left out. Empty if they are not known."""
        entry_point = self.entry_point()
        return parameters_of(entry_point, 0) if entry_point else {}

    def folder(self) -> Path | None:
        """The folder that the model says it was loaded from."""
        return None

    def has_cache(self) -> bool:
        """Whether `stepping` has an effect."""
        return False

    def stepping(self) -> AbstractContextManager[None]:
        """Within this context, a decoder computes its last tokens one by one, from its cache."""
        return nullcontext()

    @contextmanager
    def amplified(self, names: Collection[str], gain: float) -> Iterator[None]:
        """Within this context, these weights are multiplied by the gain."""
        before = self.weights_named(list(names))
        try:
            self.assign({name: values * gain for name, values in before.items()})
            yield
        finally:
            self.assign(before)

    def seeded(self) -> AbstractContextManager[None]:
        """Within this context, the model draws the same random numbers every time."""
        return seeded_generators()

    def widened(self, bits: int = 32) -> AbstractContextManager[bool]:
        """Within this context, the model computes in floats of at least this size. Gives whether that is a change."""
        return nullcontext(False)

    def expansion(self, stated: Precision | None) -> Expansion | None:
        """The model with its rounding taken out, or None if it has none. `stated` is the user's word for it."""
        if type(self).assign is Runner.assign:
            raise NotSupported(f"porter cannot take the rounding out of a {self.conventions.name} model")
        return AssignedExpansion.of(self, stated)

    def quantized_weights(self) -> Iterator[tuple[str, Array, Array]]:
        """For each: its name within `dequantized`, the real numbers that it stands for, and the step of each."""
        yield from ()

    def dequantized(self) -> AbstractContextManager[None]:
        """Within this context, the quantized layers are float32 ones, whose weights can be assigned."""
        return nullcontext()

    def stored_floats(self) -> Mapping[str, Array]:
        """Every float tensor that the model holds, also those that it would not save. They must not be changed."""
        return {name: values for name, values in self.weights().items() if values.dtype.kind == "f"}

    def nudged(self, seed: int) -> AbstractContextManager[Any]:
        """Within this context, the weights are moved by one unit in the last place, if they can be changed."""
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

    def restoring_state(self) -> AbstractContextManager[None]:
        """After this context, any state that `tap` changed in the model is as it was."""
        return nullcontext()

    def tap_batch(
        self, inputs: Inputs, taps: Sequence[Tap], nudge: int, order: CallOrder, plain_taps: Sequence[Tap] = ()
    ) -> dict[str, Array]:
        """Tap one batch of a proof. The values of `plain_taps` come from a run in which nothing else is watched."""
        inputs = nudging.nudged_inputs(inputs, nudge)

        def tap_once(wanted: Sequence[Tap]) -> dict[str, Array]:
            with self.seeded(), self.stepping() if order is CallOrder.STEPPED else nullcontext():
                if order is CallOrder.REDRAWN:
                    with self.restoring_state():
                        self.tap(inputs, wanted)
                with self.restoring_state():
                    if order is CallOrder.SECOND:
                        self.tap(_in_other_order(inputs), wanted)
                    return self.tap(inputs, wanted)

        with self.nudged(nudge) if nudge else nullcontext():
            values = tap_once(taps)
            if plain_taps and len(plain_taps) < len(taps) and self.taps_can_change_outputs:
                values |= tap_once(plain_taps)
        return values

    def rerun(self, call: Call, weights: Weights | None = None, **config: object) -> list[Array]:
        """Run one layer again on the same input, in float32 and for inference, with some changes."""
        raise NotSupported(f"a {self.conventions.name} model cannot run one layer alone")

    def weights(self) -> dict[str, Array]:
        """Copies of the weights, by name."""
        return {}

    def weights_named(self, names: Sequence[str]) -> dict[str, Array]:
        """Copies of the named weights, leaving out any that the model lacks."""
        weights = self.weights()
        return {name: weights[name] for name in names if name in weights}

    def assign(self, weights: Weights) -> None:
        """Change some weights permanently."""
        raise NotSupported(f"porter does not change the weights of a {self.conventions.name} model.")

    @contextmanager
    def put_back(self, weights: Weights) -> Iterator[None]:
        """These are weights as the model has them now. After this context it has them again."""
        # They may be the model's own memory.
        before = {name: values.copy() for name, values in weights.items()}
        try:
            yield
        finally:
            self.assign(before)

    def filled_model(self) -> object | None:
        """The model with the weights that were assigned, if that is another object than the one that it was given."""
        return None

    def adapt(self, updates: Mapping[str, LowRank]) -> None:
        """From now on, add an update to the output of each layer that has one of these weights."""
        raise PorterError(f"porter cannot run an adapter on a {self.conventions.name} model. Merge it first.")

    def gradients(self, inputs: Sequence[Array], slopes: Sequence[Array]) -> tuple[list[Array], dict[str, Array]]:
        """The gradients of the sum of the outputs times their slopes, for each input and for each parameter."""
        raise NotSupported(f"porter takes no gradients of a {self.conventions.name} model")

    def tap(self, inputs: Inputs, taps: Sequence[Tap]) -> dict[str, Array]:
        """Run the model. Gives the values by probe, leaving out those that it did not compute."""
        inner = any(tap.output is None for tap in taps) or not self._places
        trace = into_model(self.trace, inputs, inner=inner)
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
        """The shapes that the model declares for its inputs, with None for an axis of any length."""
        return []

    def declares(self, inputs: Inputs) -> bool:
        """Whether the model declares that it takes inputs of these shapes."""
        shapes, arrays = self.input_shapes(), listed(inputs)
        return bool(shapes) and all(any(has_shape(values, shape) for values in arrays) for shape in shapes)

    def places(self) -> list[str]:
        """The names at which it can be tapped."""
        return list(self._places)

    def variables(self) -> dict[str, Variable]:
        return {name: Variable(values.shape, values.dtype.name) for name, values in self.weights().items()}

    def state(self) -> Mapping[str, object]:
        """The weights in their own types, to be saved."""
        return self.weights()

    def in_inference(self) -> AbstractContextManager[bool]:
        """Within this context, the model is in inference mode. Gives whether it was in training mode."""
        return nullcontext(False)

    def config(self) -> Mapping[str, object]:
        """The model's structure, as its library would store it."""
        return {}

    def save(self, path: Path, note: str) -> None:
        """Save the model in a format that only its library can write."""
        raise NotSupported(f"cannot write {path.name} for a {self.conventions.name} model.")

    def inputs_from_config(self) -> Inputs | None:
        """Random inputs for a library's model, whose config states their shapes."""
        return None

    def completed_inputs(self, given: Inputs) -> Inputs:
        """For a library's model: the given inputs under their names, with those that its users pass beside them."""
        return given

    def could_take(self, inputs: Inputs) -> bool:
        """False if the model is sure to refuse inputs of these shapes. It computes nothing to find that out."""
        return True

    def embed_sentences(self, folder: Path) -> None:
        """From now on, also give the embedding that the folder of a sentence encoder describes."""
        raise NotSupported(f"porter does not pool the outputs of a {self.conventions.name} model.")

    def export(self, blueprint: Blueprint, path: Path) -> WrittenGraph:
        """Export the model to ONNX."""
        raise NotSupported(f"a {self.conventions.name} model cannot be exported to ONNX.")


def decoding_steps(length: int, *, splits_prompt: bool = False) -> list[tuple[int, int]]:
    """Where each call of a decoder starts and ends: the prompt, perhaps in two parts, and then token by token."""
    prompt = max(length - _SINGLE_STEPS, 1)
    ends = {0, prompt // 2 if splits_prompt else 0, *range(prompt, length + 1)}
    return list(itertools.pairwise(sorted(ends)))


def _in_other_order(inputs: Inputs) -> Inputs:
    """The input of the call before a second call: the same samples, last to first."""
    return each(lambda values: values[::-1].copy(), inputs) if sample_count(inputs) else inputs


def _summed_terms(call: Call) -> int:
    if call.kind == "group_norm":
        groups = call.config.get("groups", 1)
        return int(call.inputs[0][0].size // (groups if groups > 0 else call.inputs[0].shape[-1]))
    return call.inputs[0].size // max(call.outputs[0].size, 1) if _SUMS.search(call.label) else 1

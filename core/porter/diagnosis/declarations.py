"""Causes that a plugin's declarations suggest: its traits, its layouts, and the tensors that its plan gives."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from porter.declare.flavour import patched
from porter.declare.layers import Settings
from porter.declare.model import Model
from porter.declare.spellings import spelled
from porter.diagnosis import relation
from porter.diagnosis.causes.norm_epsilon import USUAL
from porter.mapping.plan import Plan
from porter.mapping.table import expand
from porter.proof.declared import DeclaredProof, trial
from porter.running.runner import Weights
from porter.support.arrays import Array, only
from porter.verdict.pair import Pair
from porter.verdict.report import Cause

_MOST_GUESSES = 8


@dataclass(frozen=True)
class Hypothesis:
    """A cause, and the change to the target that would undo it."""

    cause: Cause
    settings: Settings | None = None
    replaced: Weights | None = None
    change: Callable[[Array], Array] | None = None


class Declarations:
    def __init__(self, proof: DeclaredProof, failure: Pair, right: Plan | None) -> None:
        """`right` is what the target should be, where the source's weights are at hand."""
        self._proof = proof
        self._failure = failure
        self._right = right
        self._model = proof.comparison.target.model
        self._carried = [trait for trait in self._model.architecture.traits if trait.carried]

    @cached_property
    def _actual(self) -> dict[str, Array]:
        target = self._proof.comparison.target
        if not target.is_streamed:
            return target.runner.weights()
        at = f"{self._failure.name}."
        near = [name for name, layer in self._layers.items() if at.startswith(f"{layer}.") or self._is_at_failure(name)]
        return target.runner.weights_named(near)

    @cached_property
    def _layers(self) -> dict[str, str]:
        """The canonical layer of each of the target's tensors."""
        own_name = self._proof.comparison.target.framework.weight_name
        table = expand(self._model)
        return {own_name(name): table.owners[row.canonical[0]][0].name for name, row in table.rows.items()}

    def _is_at_failure(self, name: str) -> bool:
        layer = self._layers.get(name, "")
        return f"{layer}.".startswith(f"{self._failure.name}.") or name.startswith(self._failure.target)

    def cause(self) -> Cause | None:
        return self._confirmed(itertools.chain(self._of_traits(), self._weights(), self._guessed(), self._layouts()))

    def trait_behind(self, kind: str) -> Cause | None:
        """The trait that accounts for a cause of this kind, and so the option that mends it."""
        every = itertools.chain(self._of_traits(), self._guessed())
        return self._confirmed(hypothesis for hypothesis in every if hypothesis.cause.kind == kind)

    def _confirmed(self, hypotheses: Iterable[Hypothesis]) -> Cause | None:
        """The cause of the first hypothesis whose change makes the first failing probe agree."""
        for hypothesis in hypotheses:
            tried = trial(self._proof, hypothesis.settings, hypothesis.replaced, hypothesis.change)
            if self._failure.name not in tried.failed:
                return hypothesis.cause
        return None

    def evidence(self) -> str:
        """What is left to say when nothing is confirmed."""
        remarks = ["No other trait or layout mends it."]
        own = [values for name, values in self._actual.items() if self._is_at_failure(name) and values.size > 8]
        narrow = {relation.rounded_to(values, values) for values in own}
        if len(narrow) == 1 and None not in narrow:
            remarks.append(f"Its weights all fit in {narrow.pop()}.")
        if self._right is None:
            remarks.append("A reference holds no weights; the live source can say more.")
        return " ".join(remarks)

    def _right_traits(self) -> dict[str, object]:
        """The right values of the traits that the target has wrong."""
        if self._right is None:
            return {}
        right, own = self._right.target.settings, self._model.settings
        return {trait.name: right[trait.name] for trait in self._carried if right[trait.name] != own[trait.name]}

    def _of_traits(self) -> Iterator[Hypothesis]:
        right = self._right_traits()
        for trait in self._carried:
            if trait.name in right:
                wanted, found = spelled(right[trait.name]), spelled(self._model.settings[trait.name])
                is_patch = trait.name in patched(self._model.flavour, right)
                holder = "config" if self._model.flavour.configured and not is_patch else "loader"
                message = (
                    f"the source has {trait.name}={wanted} ({trait.help}), but the target {found}. "
                    f"With {wanted}, the layer agrees; `porter port` writes a {holder} that has it."
                )
                yield Hypothesis(Cause(trait.cause, message), settings={trait.name: right[trait.name]})
        causes = {trait.cause for trait in self._carried if trait.name in right} - {"unknown"}
        for cause in sorted(causes):
            names = [trait.name for trait in self._carried if trait.cause == cause]
            together = {name: value for name, value in right.items() if name in names}
            if len(together) > 1:
                wanted = ", ".join(f"{name}={spelled(value)}" for name, value in together.items())
                yield Hypothesis(Cause(cause, f"the source has {wanted}. With those, the layer agrees."), together)

    def _weights(self) -> Iterator[Hypothesis]:
        if self._right is None:
            return
        expected = {}
        for stored in expand(self._right.target).rows:
            name = self._proof.comparison.target.framework.weight_name(stored)
            if name in self._actual and (values := self._right.tensor(stored)).shape == self._actual[name].shape:
                expected[name] = values.astype(np.float32)
        wrong = relation.differing(expected, self._actual)
        if not wrong:
            return
        here = [name for name in wrong if self._is_at_failure(name)] or wrong
        first_layer = [name for name in here if self._layers.get(name) == self._layers.get(here[0])]
        kind, message = relation.classify(first_layer, expected, self._actual, expected)
        message += " With the source's values, the layer agrees."
        if len(wrong) > 1:
            message += f" {len(wrong) - 1} more tensors differ."
        yield Hypothesis(Cause(kind, message), self._right_traits(), {name: expected[name] for name in wrong})

    def _guessed(self) -> Iterator[Hypothesis]:
        for trait in self._carried:
            usual = USUAL[:4] if trait.cause == "norm-epsilon" else ()
            for value in trait.choices or usual:
                if value != self._model.settings[trait.name]:
                    option = f"{trait.name}={spelled(value)}"
                    message = f"with {option} ({trait.help}), the layer agrees. Port with --option {option}."
                    yield Hypothesis(Cause(trait.cause, message), settings={trait.name: value})
        yield from self._of_input()

    def _of_input(self) -> Iterator[Hypothesis]:
        source = self._proof.comparison.oracle.model
        local = [trait for trait in source.architecture.traits if not trait.carried] if source.flavour.inside else []
        for trait in local:
            for value in trait.choices:
                if value != source.settings[trait.name]:
                    option = f"{trait.name}={spelled(value)}"
                    message = (
                        f"the source ran with {option} ({trait.help}); then the layer agrees. Pass --option {option}."
                    )
                    change = partial(_as_taken_by, source.changed(**{trait.name: value}), source)
                    yield Hypothesis(Cause(trait.cause, message), change=change)
        if self._right is None:
            for message, slip in source.input_kind.slips():
                yield Hypothesis(Cause("input-convention", message), change=slip)

    def _layouts(self) -> Iterator[Hypothesis]:
        """Try the mistakes of layout that keep the shape, in the layer at the first bad probe."""
        guesses = (
            (name, first, second)
            for name, values in self._actual.items()
            if self._is_at_failure(name)
            for first, second in itertools.combinations(range(values.ndim), 2)
            if values.shape[first] == values.shape[second] > 1
        )
        for name, first, second in itertools.islice(guesses, _MOST_GUESSES):
            message = f"with axes {first} and {second} of {name} exchanged, the layer agrees. Correct its layout."
            swapped = self._actual[name].swapaxes(first, second)
            yield Hypothesis(Cause("weights-permuted", message), replaced={name: swapped})


def _as_taken_by(real: Model, assumed: Model, values: Array) -> Array:
    """The canonical input, had the source been `real`."""
    fed = assumed.input_kind.to_fed(assumed, values)
    return only(real.input_kind.from_fed(real, fed, "the input"))

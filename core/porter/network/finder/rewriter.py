"""Edit a copy of a network. The edges are shared with the original, and are never changed."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from porter.network import evaluation
from porter.network.operators.arithmetic import Cast, Pointwise
from porter.network.steps import Edge, Network, Operator, Step, derived, needed, pruned, users
from porter.support.arrays import Array


class Rewriter:
    def __init__(self, network: Network, outside: Sequence[Step]) -> None:
        #: The weights that steps around this network read too.
        self._read_outside = {edge: steps for edge, steps in users(outside).items() if edge.is_weight}
        steps = [replace(step, extras=dict(step.extras), weights=dict(step.weights)) for step in network.steps]
        self.network = replace(network, steps=steps)
        #: The new steps that go before a step.
        self._added: dict[Step, list[Step]] = {}
        self.refresh()

    def refresh(self) -> None:
        network = self.network
        steps = [new for step in network.steps for new in (*self._added.get(step, ()), step)]
        network.steps, self._added = pruned(steps, network.outputs), {}
        self.users = users(network.every_step())
        self.users |= {edge: [*self.users.get(edge, ()), *steps] for edge, steps in self._read_outside.items()}
        self.places = {step: place for place, step in enumerate(network.steps)}
        self.makers = {edge: step for step in network.steps for edge in step.outputs}

    def steps(self, *kinds: type[Operator]) -> list[Step]:
        return [step for step in self.network.steps if isinstance(step.operator, kinds)]

    def maker(self, edge: Edge, kind: type[Operator]) -> Step | None:
        step = self.makers.get(edge)
        return step if step and isinstance(step.operator, kind) else None

    def operands(self, edge: Edge, function: str) -> list[Edge]:
        """List the inputs of the pointwise function that makes this tensor, if it is this function."""
        step = self.makers.get(edge)
        return step.inputs if step and step.operator == Pointwise(function) else []

    def only_user(self, edge: Edge) -> Step | None:
        found = self.users.get(edge, [])
        return found[0] if len(found) == 1 and edge not in self.network.outputs and found[0] in self.places else None

    def insert(self, before: Step, operator: Operator, *inputs: Edge) -> Edge:
        """Add a step, and give its result."""
        result = operator.types(*inputs)
        assert not isinstance(result, list)
        step = Step(operator, before.name, list(inputs), [Edge(*result)], owners=before.owners)
        self.before(before, step)
        return step.outputs[0]

    def before(self, step: Step, new: Step) -> None:
        self._added.setdefault(step, []).append(new)

    def become(self, step: Step, operator: Operator, inputs: Sequence[Edge], **extras: Edge) -> None:
        """Have a step compute its result in another way."""
        step.operator, step.inputs, step.extras, step.measured = operator, list(inputs), extras, []

    def absorb(self, step: Step, following: Step) -> None:
        """Merge `following` into `step`, which takes over its results."""
        step.outputs, following.outputs = following.outputs, []
        self.makers[step.outputs[0]] = step

    def stored_behind(self, edge: Edge) -> list[Edge] | None:
        """List the stored tensors that this one only rearranges, or give None if it is anything else."""
        if edge.values is not None:
            return [edge]
        step = self.makers.get(edge)
        if not step or step.measured or not (step.operator.moves or isinstance(step.operator, Cast)):
            return None
        held = len(step.inputs) if step.operator.moves < 0 else max(step.operator.moves, 1)
        parts = [self.stored_behind(source) for source in step.inputs[:held]]
        if None in parts or not all(source.is_constant for source in step.inputs[held:]):
            return None
        return list(dict.fromkeys(stored for part in parts for stored in part or ()))

    def as_weight(self, edge: Edge, *, trains: bool = True) -> Edge | None:
        """Give a stored tensor, perhaps rearranged, as a weight. It may be in use elsewhere too."""
        parents = self.stored_behind(edge)
        if not parents or not edge.is_float or not (self.network.is_frozen or any(one.is_weight for one in parents)):
            return None
        steps = needed(self._makers_behind(edge), [edge])

        def rearranged(*arrays: Array) -> Array:
            return evaluation.evaluate(steps, dict(zip(parents, arrays, strict=True)))[edge]

        found = derived(rearranged, *parents) if steps else copy.copy(edge)
        trainable = trains and (found.trainable or self.network.is_frozen)
        found.has_gradient &= all(parent.trainable == trainable and parent.is_weight for parent in parents)
        found.is_weight, found.trainable = True, trainable
        return found

    def _makers_behind(self, edge: Edge) -> list[Step]:
        step = self.makers.get(edge)
        return (
            [replace(step), *(earlier for source in step.inputs for earlier in self._makers_behind(source))]
            if step
            else []
        )

    def readers_of(self, edge: Edge) -> list[Step]:
        """List the steps that compute with the stored tensors behind this one, however those are rearranged."""
        found = []
        pending = [step for stored in self.stored_behind(edge) or () for step in self.users.get(stored, ())]
        for step in pending:
            if step.outputs and step.outputs[0] in self.makers and self.stored_behind(step.outputs[0]):
                pending += [user for result in step.outputs for user in self.users.get(result, ())]
            else:
                found.append(step)
        return list(dict.fromkeys(found))

"""Edit a network to replace operations with the layers that they came from."""

import re
from collections.abc import Sequence
from dataclasses import replace

from porter.frameworks.tf_graph.lowering.scratch import Scratch
from porter.network.steps import Edge, Network, Step, needed, users

_REARRANGING = ("tf.ExpandDims", "tf.Reshape", "tf.Squeeze", "tf.Transpose", "tf.Cast")
_PLUMBING = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|ReadVariableOp(_\d+)?|resource|read|while|body|import")
_NAMELESS = re.compile(r"(Variable|Const|unknown)(_\d+)?")


def scopes(name: str) -> list[str]:
    return [part for part in name.partition(":")[0].split("/") if not _PLUMBING.fullmatch(part)] or ["value"]


def layer_name(weight: Edge, otherwise: str) -> str:
    """Name a layer after the scope of its weight, if the author gave it one."""
    *scope, last = scopes(weight.label or weight.name)
    if scope:
        return "/".join(scope)
    return otherwise if _NAMELESS.fullmatch(last) else last


class Rewriter:
    def __init__(self, network: Network, scratch: Scratch, *, is_frozen: bool, keeps_state: bool) -> None:
        """With `is_frozen`, the constants that turn out to be a layer's weights are marked as trainable."""
        self.network, self.scratch, self._is_frozen = network, scratch, is_frozen
        #: Whether the graph writes to its own variables.
        self.keeps_state = keeps_state
        self.refresh()

    def refresh(self) -> None:
        self.network.steps = needed(self.network.steps, self.network.outputs)
        self.users = users(self.network.every_step())
        self._makers = {edge: step for step in self.network.steps for edge in step.outputs}

    def maker(self, edge: Edge, *kinds: str) -> Step | None:
        step = self._makers.get(edge)
        return step if step and step.kind in kinds else None

    def only_user(self, edge: Edge, *kinds: str) -> Step | None:
        found = [step for step in self.users.get(edge, ()) if step.kind != "tf.Shape"]
        return found[0] if len(found) == 1 and found[0].kind in kinds and edge not in self.network.outputs else None

    def weight(self, edge: Edge, *, may_be_shared: bool = False) -> Edge | None:
        """Return the edge as a weight if it is a stored tensor, perhaps reshaped or cast, that nothing else uses."""
        if step := self.maker(edge, *_REARRANGING):
            inner = self.weight(step.inputs[0])
            if inner is None or len(self.users[edge]) > 1 or not all(other.is_constant for other in step.inputs[1:]):
                return None
            values = self.scratch.evaluate(edge, {})
            label = inner.label or inner.name
            return replace(inner, shape=values.shape, dtype=edge.dtype, name=edge.name, values=values, label=label)
        found = self.users[edge]
        is_alike = may_be_shared and all(
            (step.kind, step.settings) == (found[0].kind, found[0].settings) for step in found
        )
        return edge if edge.values is not None and "float" in edge.dtype and (len(found) == 1 or is_alike) else None

    def as_layer(self, step: Step, kind: str, x: Edge, weights: dict[str, Edge]) -> None:
        first = next(iter(weights.values()))
        step.kind, step.inputs, step.key, step.name = kind, [x], first, layer_name(first, step.name)
        self.add_weights(step, weights)

    def add_weights(self, step: Step, weights: dict[str, Edge]) -> None:
        for role, edge in weights.items():
            edge.trainable = not role.startswith("moving_") and (edge.trainable or self._is_frozen)
            edge.is_weight = True
        step.weights |= weights
        step.is_frozen = not any(edge.trainable for edge in step.weights.values())

    def absorb(self, step: Step, following: Step) -> None:
        """Merge `following` into `step`, which takes over its outputs."""
        for other in self.users[step.outputs[0]]:
            if other is not following and step.outputs[0].shape == following.outputs[0].shape:
                other.inputs = [following.outputs[0] if edge is step.outputs[0] else edge for edge in other.inputs]
        step.outputs, following.outputs = following.outputs, []
        self._makers[step.outputs[0]] = step

    def can_absorb(self, step: Step, following: Step) -> bool:
        return len(self.users[step.outputs[0]]) == 1 or step.outputs[0].shape == following.outputs[0].shape

    def steps(self, *kinds: str) -> Sequence[Step]:
        return [step for step in self.network.steps if step.kind in kinds]

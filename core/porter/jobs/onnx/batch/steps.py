"""The arguments and results of the rules that follow the batch through a node."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from porter.jobs.onnx.edited_graph import Place, label, small_constant
from porter.jobs.onnx.sizes import sizes_of


class Blocked(Exception):
    """The batch size cannot change, because this node mixes the samples."""

    def __init__(self, node: ir.Node, reason: str) -> None:
        super().__init__(f"{label(node)} {reason}")


@dataclass(frozen=True)
class Lookup:
    """Indices that point into a batch of one, and must be made to point into each sample."""

    #: The axis of the indices that gets the batch.
    axis: int
    #: How many indices one sample spans.
    length: int
    #: If the indices' last axis holds coordinates: 1 for the one that points along the batch, else 0.
    coordinate: Sequence[int] = ()


@dataclass(frozen=True)
class BatchStep:
    """One way for the batch to pass through a node."""

    #: Where each output has the batch. None where the shapes do not tell.
    places: Sequence[Place | None]
    #: The inputs that must be repeated for each sample, by position.
    repeated: Mapping[int, Place] = field(default_factory=dict)
    #: The positions of the outputs that have no batch.
    unbatched: Collection[int] = ()
    lookup: Lookup | None = None


@dataclass(frozen=True)
class Arrival:
    """A node that the batch has reached."""

    node: ir.Node
    #: Where each input has the batch, by the input's position.
    places: Mapping[int, Place]
    size: int
    opset: int

    def shape(self, position: int) -> list[int | str | None] | None:
        return sizes_of(self.node.inputs[position])

    def rank(self, position: int) -> int:
        shape = self.shape(position)
        if shape is None:
            raise RankUnknown
        return len(shape)

    def given(self, position: int) -> ir.Value | None:
        return self.node.inputs[position] if position < len(self.node.inputs) else None

    def axes(self, position: int) -> list[int] | None:
        """Return the node's axes, from its attribute or, in later opsets, from the input at `position`."""
        if "axes" in self.node.attributes:
            return list(self.node.attributes["axes"].as_ints())
        if self.given(position) is None:
            return None
        values = small_constant(self.given(position))
        if values is None:
            raise RankUnknown
        return [int(axis) for axis in values.ravel()]

    def number(self, name: str, default: int) -> int:
        return self.node.attributes[name].as_int() if name in self.node.attributes else default

    def only(self) -> Place:
        if set(self.places) != {0}:
            raise Blocked(self.node, "takes its parameters from the batch")
        return self.places[0]

    def agreed(self, places: Sequence[Place]) -> Place:
        if len(set(places)) > 1:
            raise Blocked(self.node, "gets the batch on different axes of its inputs")
        return places[0]

    def spare(self, place: Place, axes: Sequence[int]) -> None:
        """Raise `Blocked` if the batch axis is among `axes`."""
        for axis in axes:
            if place.axis == (axis if axis >= 0 else axis + self.rank(0)):
                raise Blocked(self.node, "works along the batch axis")

    def to(self, place: Place | None, repeated: Mapping[int, int] | None = None) -> list[BatchStep]:
        """Put the batch at `place` in every output. `repeated` maps an input's position to the axis to repeat it on."""
        repeats = {position: Place(axis, place.outer if place else 1) for position, axis in (repeated or {}).items()}
        return [BatchStep([place] * len(self.node.outputs), repeats)]


class RankUnknown(Exception):
    """The rule needs a rank or a list of axes that only a run would tell."""

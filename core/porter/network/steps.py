"""A model as steps and the tensors between them: the form in which Keras models and graphs meet for translation.

Shapes and axes are the source's. A step is a layer, under Keras's name for its class and with Keras's settings, or a
TensorFlow operation, such as `tf.AddV2`, with its attributes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from porter.support.arrays import Array
from porter.support.ordering import sources_first

#: None for an axis of any length.
Sizes = tuple[int | None, ...]
#: The kinds of step that are neither a layer nor an operation.
LOOP, MERGE_TIME, SPLIT_TIME, LIBRARY_CLASS = "loop", "merge time", "split time", "library class"


@dataclass(eq=False, repr=False)
class Edge:
    """A tensor: an input, a step's output, a constant or a weight."""

    shape: Sizes
    dtype: str
    #: Its name in the source, under which its gradient is reported.
    name: str = ""
    #: Its values, if it is a constant or a weight.
    values: Array | None = None
    #: Whether it is, or once was, a variable. Weights are never constant-folded.
    is_weight: bool = False
    trainable: bool = False
    #: What to call it in code.
    label: str = ""

    @property
    def is_constant(self) -> bool:
        return self.values is not None and not self.is_weight


@dataclass(frozen=True, eq=False)
class Owner:
    """One call of a nested model, which becomes a class of its own."""

    name: str
    class_name: str
    #: The same for each call of that model.
    key: object


@dataclass(eq=False, repr=False)
class Step:
    kind: str
    name: str
    inputs: list[Edge]
    outputs: list[Edge]
    settings: dict[str, Any] = field(default_factory=dict)
    #: The layer's weights by role, such as `kernel`.
    weights: dict[str, Edge] = field(default_factory=dict)
    #: The tensors that a layer is given by name, such as `mask`.
    extras: dict[str, Edge] = field(default_factory=dict)
    #: The same for each call of one layer.
    key: object = field(default_factory=object)
    is_frozen: bool = False
    #: Whether it stays in inference mode during training.
    never_trains: bool = False
    #: The nested models that contain it, the outermost first.
    owners: tuple[Owner, ...] = ()
    #: The inner network of a loop or a nested model.
    body: "Network | None" = None
    #: Why no translator can write it, if that is known already.
    unreadable: str = ""
    #: The optional settings that are not at their library's default, each with the kind of step that it belongs to.
    #: A layer that was recognised in a graph has those of its operation.
    chosen: Mapping[str, str] = field(default_factory=dict)

    @property
    def sources(self) -> list[Edge]:
        return [*self.inputs, *self.extras.values()]


@dataclass(eq=False, repr=False)
class Network:
    name: str
    inputs: list[Edge]
    outputs: list[Edge]
    #: The steps, each after those that it needs.
    steps: list[Step]

    def every_step(self) -> Iterable[Step]:
        for step in self.steps:
            yield step
            if step.body:
                yield from step.body.every_step()


@dataclass
class Reading:
    """One way to read a model as a network."""

    network: Network
    #: For each input, the shape to feed. It may fix sizes that the network leaves open.
    shapes: Sequence[Sizes]
    #: For each output, its position among those that the source's runner returns.
    places: Sequence[int]
    output_names: Sequence[str]
    #: Whether the source declares no input shapes, so that it may accept others.
    is_shapeless: bool = field(default=False, kw_only=True)
    #: Whether the source takes its inputs by name.
    named: bool = False
    #: Takes the inputs and each output's gradient. Returns the gradients of inputs and weights, by edge name.
    gradients: Callable[[Sequence[Array], Sequence[Array]], Mapping[str, Array] | None] = lambda *_: None
    #: If the oracle is a rebuild instead of the file's own model, the reason.
    rebuilt: str = ""
    assumptions: Sequence[str] = ()
    #: What only training uses and is not carried over, with the layers that have it.
    left_behind: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Needs:
    """What a translation tells the framework that reads a model."""

    #: The kinds of step that have a translator. Any other layer is read as the operations that it runs.
    kinds: frozenset[str]
    accepts: Callable[[Step], bool]
    #: The user's inputs, by name or by position, for a model that does not declare its own.
    example: Mapping[str, Array] | Sequence[Array] | None = None


def needed(steps: Iterable[Step], outputs: Sequence[Edge]) -> list[Step]:
    """List the steps that these tensors depend on, in an order that keeps each branch together."""
    makers = {edge: step for step in steps for edge in step.outputs}

    def making(edges: Iterable[Edge]) -> list[Step]:
        return [makers[edge] for edge in edges if edge in makers]

    return sources_first(making(outputs), lambda step: making(step.sources))


def free_edges(steps: Sequence[Step], outputs: Sequence[Edge] = ()) -> list[Edge]:
    """List the tensors that these steps take from outside, other than constants and weights."""
    made = {edge for step in steps for edge in step.outputs}
    taken = [*(edge for step in steps for edge in step.sources), *outputs]
    return [edge for edge in dict.fromkeys(taken) if edge not in made and edge.values is None]


def users(steps: Iterable[Step]) -> dict[Edge, list[Step]]:
    found: dict[Edge, list[Step]] = {}
    for step in steps:
        for edge in [*step.sources, *step.weights.values()]:
            found.setdefault(edge, []).append(step)
    return found

"""A model as steps and the tensors between them. Shapes and axes are the source's, and weights have torch's layout."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from porter.network.sizes import Free, Size, new_length
from porter.support.arrays import Array
from porter.support.ordering import sources_first

#: None for an axis of any length.
Sizes = tuple[int | None, ...]
Axes = tuple[Size, ...]
#: The names of nested modules, the outermost first.
ModulePath = tuple[str, ...]


class Untranslatable(Exception):
    """Raised with the reason, by a reader that cannot read a step or a translator that cannot write it."""


class TensorType(NamedTuple):
    #: None for a length that has nothing to do with any other.
    axes: Sequence[Size | None]
    dtype: str


class Derivation(NamedTuple):
    """How a weight was rearranged from the source's own. Their gradients are rearranged in the same way."""

    function: Callable[..., Array]
    parents: Sequence["Edge"]


class Edge:
    """A tensor: an input, a step's output, a constant or a weight."""

    def __init__(self, axes: Sequence[Size | None], dtype: str, name: str = "", label: str = "") -> None:
        self.axes: Axes = tuple(
            new_length() if size is None else size if isinstance(size, Free) else int(size) for size in axes
        )
        self.dtype = dtype
        #: Its name in the source, under which its gradient is reported.
        self.name = name
        #: What to call it in code.
        self.label = label
        #: Its values, if it is a constant or a weight.
        self.values: Array | None = None
        #: Its values as sizes, if it is made of the lengths of axes.
        self.items: Array | None = None
        #: The least and the greatest value that it can hold.
        self.bounds = (-math.inf, math.inf)
        #: Whether it is, or once was, a variable. Weights are never constant-folded.
        self.is_weight = False
        self.trainable = False
        #: Whether the source can say what its gradient is.
        self.has_gradient = True
        self.derivation: Derivation | None = None
        #: A weight's name in its author's state dict, if the file kept that.
        self.path: ModulePath = ()
        #: The source's name for the layer that has this weight.
        self.layer = ""

    @property
    def shape(self) -> Sizes:
        return tuple(None if isinstance(size, Free) else size for size in self.axes)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def type(self) -> TensorType:
        return TensorType(self.axes, self.dtype)

    @property
    def is_constant(self) -> bool:
        return self.values is not None and not self.is_weight

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def is_zero(self) -> bool:
        return not self.stored().any() if self.is_constant else self.bounds == (0, 0)

    @property
    def number(self) -> Any:
        """Its value if it is a constant with one element, and otherwise None."""
        return self.values.flat[0] if self.values is not None and self.is_constant and self.values.size == 1 else None

    def axis(self, axis: int) -> int:
        return int(axis) % max(self.rank, 1)

    def stored(self) -> Array:
        if self.values is None:
            raise Untranslatable("it needs a constant, and is given a tensor that depends on the input")
        return self.values

    def originals(self) -> list["Edge"]:
        """List the source's own tensors that this one was rearranged from."""
        if self.derivation is None:
            return [self]
        return list(dict.fromkeys(edge for parent in self.derivation.parents for edge in parent.originals()))


def constant(values: object, name: str = "", label: str = "") -> Edge:
    array = np.asarray(values)
    edge = Edge(array.shape, "string" if array.dtype.kind in "OSU" else array.dtype.name, name, label)
    edge.values = array
    return edge


def weight(values: Array, name: str, label: str = "", *, trainable: bool) -> Edge:
    edge = constant(values, name, label)
    edge.is_weight, edge.trainable = True, trainable
    return edge


def derived(function: Callable[..., Array], *parents: Edge) -> Edge:
    """Make a weight by rearranging stored tensors. It is named after the first."""
    first = parents[0]
    values = function(*(parent.stored() for parent in parents))
    edge = weight(values, first.name, first.label, trainable=any(parent.trainable for parent in parents))
    edge.derivation, edge.path, edge.layer = Derivation(function, parents), first.path, first.layer
    edge.has_gradient = all(parent.has_gradient for parent in parents)
    return edge


@dataclass(frozen=True)
class Operator:
    """What a step does. A subclass's fields are its settings, and its axes are never negative."""

    #: The operands that it takes by name, and that are a layer's weights if they are stored.
    roles: ClassVar[tuple[str, ...]] = ()
    #: For one that only rearranges values: how many of its first inputs hold them. -1 stands for all.
    moves: ClassVar[int] = 0

    @classmethod
    def class_kind(cls) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()

    @property
    def kind(self) -> str:
        return self.class_kind()

    def types(self, *inputs: Any, **named: Any) -> TensorType | list[TensorType]:
        """Give the types of its results from the edges of its operands. By default it is the first input's."""
        first: Edge = inputs[0]
        return first.type

    def compute(self, *inputs: Any, **named: Any) -> Any:
        """Compute its result in numpy, or a list of them. Raise NotImplementedError if it cannot."""
        raise NotImplementedError

    def sizes(self) -> Iterator[Free]:
        """Yield the free sizes among its settings."""
        pending = [getattr(self, setting.name) for setting in dataclasses.fields(self)]
        for value in pending:
            if isinstance(value, Free):
                yield value
            elif isinstance(value, tuple):
                pending += value


@dataclass(frozen=True, eq=False)
class Foreign(Operator):
    """A layer or an operation in its own library's terms. Only a plugin's translator can write it."""

    #: A Keras class, or `tf.`, `onnx.` or `tflite.` and an operation.
    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: Has its library compute it from constants.
    run: Callable[..., list[Array]] | None = None

    @property
    def kind(self) -> str:
        return self.name

    def compute(self, *inputs: Array) -> list[Array]:
        if self.run is None:
            raise NotImplementedError
        return self.run(*inputs)


@dataclass(frozen=True, eq=False)
class Owner:
    """One call of a nested model, which may become a class of its own."""

    name: str
    class_name: str
    #: The same for each call of that model.
    key: object
    #: Its name in its author's state dict, if the file kept that.
    path: ModulePath = ()


@dataclass(eq=False, repr=False)
class Step:
    operator: Operator
    name: str
    inputs: list[Edge]
    outputs: list[Edge]
    #: The operands that it is given by name, such as `mask`.
    extras: dict[str, Edge] = field(default_factory=dict)
    #: The stored operands that belong to it, by role. With them it is a layer.
    weights: dict[str, Edge] = field(default_factory=dict)
    #: The tensors of which it reads only the lengths, for the free sizes in its settings.
    measured: list[Edge] = field(default_factory=list)
    #: The same for each call of one layer.
    key: object = field(default_factory=object)
    is_frozen: bool = False
    #: Whether it stays in inference mode during training.
    never_trains: bool = False
    #: The nested models that contain it, the outermost first.
    owners: tuple[Owner, ...] = ()
    #: Where its module goes, if that is not under its `name`.
    path: ModulePath = ()
    #: The inner networks of a loop, a branch or a nested model.
    bodies: Sequence["Network"] = ()
    #: Why no translator can write it, if that is known already.
    unreadable: str = ""

    @property
    def kind(self) -> str:
        return self.operator.kind

    @property
    def settings(self) -> Mapping[str, Any]:
        """The layer's config or the operation's attributes, for a plugin's translator."""
        return self.operator.settings if isinstance(self.operator, Foreign) else vars(self.operator)

    @property
    def operands(self) -> list[Edge]:
        return [*self.inputs, *self.extras.values()]

    @property
    def sources(self) -> list[Edge]:
        return [*self.operands, *self.measured]


@dataclass(eq=False, repr=False)
class Network:
    name: str
    inputs: list[Edge]
    outputs: list[Edge]
    #: The steps, each after those that it needs.
    steps: list[Step]
    #: Whether the source has no variables, so that a constant in a layer's place is a weight.
    is_frozen: bool = False
    #: Whether the source writes to its own variables.
    keeps_state: bool = False
    #: Whether its steps have their author's module paths. No weight is then reordered, so that a state dict fits.
    has_paths: bool = False

    def every_step(self) -> Iterable[Step]:
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.every_step()


def needed(steps: Iterable[Step], outputs: Sequence[Edge]) -> list[Step]:
    """List the steps that these tensors depend on, in an order that keeps each branch together."""
    makers = {edge: step for step in steps for edge in step.outputs}

    def making(edges: Iterable[Edge]) -> list[Step]:
        return [makers[edge] for edge in edges if edge in makers]

    return sources_first(making(outputs), lambda step: making(step.sources))


def pruned(steps: Sequence[Step], outputs: Sequence[Edge]) -> list[Step]:
    """List the steps that these tensors depend on, in the order in which they are given."""
    kept = set(needed(steps, outputs))
    return [step for step in steps if step in kept]


def free_edges(steps: Sequence[Step], outputs: Sequence[Edge] = ()) -> list[Edge]:
    """List the tensors that these steps take from outside, other than constants and weights."""
    made = {edge for step in steps for edge in step.outputs}
    operands = (edge for step in steps for edge in step.operands)
    taken = [*operands, *outputs, *(edge for step in steps for edge in step.measured)]
    return [edge for edge in dict.fromkeys(taken) if edge not in made and edge.values is None]


def users(steps: Iterable[Step]) -> dict[Edge, list[Step]]:
    """For each tensor, list the steps that read its values."""
    found: dict[Edge, list[Step]] = {}
    for step in steps:
        for edge in [*step.operands, *step.weights.values()]:
            found.setdefault(edge, []).append(step)
    return found

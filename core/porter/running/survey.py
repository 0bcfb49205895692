"""What one run shows of the ways in which a model could behave otherwise on another input."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from porter.support.arrays import Array

#: What the releases of transformers call a decoder's cache.
CACHE_PARAMETERS = ("cache", "past_key_values", "cache_params")
#: How the name of a limit starts that is the end of a table.
TABLE = "the rows of "
InputKey = tuple[float, ...]


def input_key(values: Array) -> InputKey:
    """Tell an input by its first values, since each framework has its own order and names for the inputs."""
    first_sample = values[:1] if values.ndim else values
    return values.ndim, *first_sample.flat[:64].real.tolist()


class Operation(NamedTuple):
    """One operation of a model's code. It is the same in every run."""

    #: The module or the node that it runs in.
    scope: str
    label: str
    #: Such as `model.py:12`.
    line: str = ""

    def __str__(self) -> str:
        return self.label + (f" at {self.line}" if self.line else f" in {self.scope}" if self.scope else "")


class Threshold(NamedTuple):
    """A clamp, a comparison or a narrowing cast: it treats the values beyond its bound in another way."""

    operation: Operation
    bound: float


class Reach(NamedTuple):
    """The values that a threshold has seen."""

    low: float
    high: float
    #: Whether they are all whole numbers, as positions and ids are.
    is_whole: bool

    def joined(self, other: "Reach") -> "Reach":
        return Reach(min(self.low, other.low), max(self.high, other.high), self.is_whole and other.is_whole)

    def crosses(self, bound: float) -> bool:
        # A clamp that works in place has already moved its values onto the bound.
        return self.low <= bound <= self.high and self.low < self.high


class Routing(NamedTuple):
    """A choice between experts."""

    options: int
    chosen: frozenset[int]


class Ranking(NamedTuple):
    """A top-k, a sort or an argmax that met equal scores."""

    #: The scores that it chose, in its order, along the last axis.
    scores: Array
    #: For each row, whether it left out a score that equals its last.
    is_cut: Array


class Limit(NamedTuple):
    """A number of steps past which a model may compute something else."""

    steps: int
    #: What the model calls it. Empty for a bare number in its code, which is only a guess at a limit.
    name: str = ""


class Work(NamedTuple):
    """What a run costs."""

    operations: float = 0
    multiply_adds: float = 0
    #: The numbers of values that it writes, of weights that it reads, and of values that it returns.
    values: float = 0
    weights: float = 0
    outputs: float = 0
    #: The number of scores in its largest attention.
    scores: float = 0


@dataclass
class Survey:
    """It is small, whatever the size of the model, so that a worker can send it."""

    #: None if the model's operations cannot be seen.
    work: Work | None = None
    thresholds: dict[Threshold, Reach] = field(default_factory=dict)
    routings: dict[Operation, Routing] = field(default_factory=dict)
    ties: list[Ranking] = field(default_factory=list)
    #: The operations that made an infinity of finite values.
    overflows: list[Operation] = field(default_factory=list)
    limits: set[Limit] = field(default_factory=set)
    #: For each input that indexes a table, by its `input_key`: the number of rows in use.
    tables: dict[InputKey, int] = field(default_factory=dict)
    #: The ids that have a meaning of their own, such as the end of a text, and the one that pads.
    special_ids: set[int] = field(default_factory=set)
    padding_id: int | None = None
    #: The ids that it looks for in its input.
    tested_ids: set[int] = field(default_factory=set)
    #: The number of keys in its widest attention.
    positions: int = 0
    #: Whether it slides a window over an image or resizes one, and so may take images of any size.
    takes_images: bool = False
    #: The model's parameters in order, each with whether this run left it at its default.
    parameters: Mapping[str, bool] = field(default_factory=dict)
    #: The public methods of the model's own classes that this run did not call.
    idle_methods: set[str] = field(default_factory=set)
    #: Whether porter can run it step by step from its own cache of keys and values.
    has_cache: bool = False

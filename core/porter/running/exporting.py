"""What a runner is asked to export to ONNX, and what it says about the graph that it wrote."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from porter.declare.probes import Tap
from porter.support.arrays import Inputs, listed
from porter.support.errors import PorterError

OLDEST_OPSET, DEFAULT_OPSET = 7, 18
BATCH, LENGTH = "batch", "length"
#: How the names of a decoder's cache start, going in and coming out. ONNX Runtime's generation loops expect these.
PAST, PRESENT = "past_key_values.", "present."
EMBEDDING = "sentence_embedding"

#: The size of each axis, by its name.
AxisSizes = Mapping[str, int]
#: A number for each fixed axis, and a name for each free one.
DeclaredShape = list[int | str]


class ExporterFailed(PorterError):
    """The exporter raised an error. It may succeed with fewer free axes."""


class AxisPlace(NamedTuple):
    #: The input's position.
    array: int
    axis: int


@dataclass(frozen=True)
class FreeAxis:
    """Axes of the inputs that change their size together, such as the lengths of the ids and of their mask."""

    name: str
    places: tuple[AxisPlace, ...]
    #: A size besides the given one on which the model runs.
    other_size: int

    def size_in(self, inputs: Inputs) -> int:
        array, axis = self.places[0]
        return int(listed(inputs)[array].shape[axis])


@dataclass(frozen=True)
class Blueprint:
    #: The inputs to trace the model on.
    example: Inputs
    axes: Sequence[FreeAxis]
    opset: int
    #: For a plugin's model: its outputs, and the probes that are to keep their names. Otherwise all outputs are kept.
    taps: Sequence[Tap] = ()
    #: The name for an only input, if not the model's own.
    input_name: str = ""
    #: What goes into the file's metadata.
    note: str = ""


@dataclass(frozen=True)
class Guard:
    """A condition on the sizes that held during the trace. The graph may be wrong where it does not hold."""

    #: The file, the number and the text of the model's line. Empty if that is not known.
    line: str
    #: Whether it shaped the graph, as an `if` in the model does. Most others only chose one of torch's kernels.
    is_structural: bool
    axes: frozenset[str]
    #: The numbers in the condition, near which it may turn.
    numbers: frozenset[int]
    holds: Callable[[AxisSizes], bool]


@dataclass(frozen=True)
class WrittenGraph:
    inputs: Mapping[str, DeclaredShape]
    outputs: Mapping[str, DeclaredShape]
    #: The axes that were to be free, and that the exporter made constant.
    constant_axes: Sequence[str] = ()
    guards: Sequence[Guard] = ()
    #: From a worker, in place of the guards: the axes that those bind.
    doubtful_axes: Sequence[str] = ()
    #: The model's line for each node, where it is known.
    lines: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()

    @property
    def has_cache(self) -> bool:
        return any(name.startswith(PAST) for name in self.inputs)

    def bound_axes(self, blueprint: Blueprint) -> Iterator[str]:
        """The axes at whose neighbouring sizes the model would have given another graph."""
        traced = {axis.name: axis.size_in(blueprint.example) for axis in blueprint.axes}
        shaping = [guard for guard in self.guards if guard.is_structural and guard.holds(traced)]
        for axis in blueprint.axes:
            others = [traced | {axis.name: size} for size in (axis.other_size, 2 * traced[axis.name])]
            if not all(guard.holds(sizes) for guard in shaping for sizes in others):
                yield axis.name


def output_name(tap: Tap) -> str:
    """The library's name for an output if it has one, and otherwise the plugin's."""
    return tap.output if isinstance(tap.output, str) else tap.probe

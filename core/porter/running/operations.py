"""Build a trace of single operations, with their arguments and lines of source, in any framework."""

import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from porter.declare.conventions import Conventions
from porter.running.recorder import Recorder, leaves
from porter.running.redo import Kernel, LiveOperand, Redo
from porter.running.survey import Operation
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, copied

_PORTER = str(Path(__file__).parent.parent)
# Whole numbers up to this many are sizes, axes or paddings.
_FEW = 8

Made = TypeVar("Made", covariant=True)
#: Reads a tensor, without a copy if it can. It gives None for one that holds no numbers.
View = Callable[[object], Array | None]


class Node(NamedTuple):
    """One operation of a stored graph. Its tensors are given by their names."""

    name: str
    label: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, object]
    kernel: Kernel | None = None


class _PreparedWeights(NamedTuple):
    """A weight, or a tensor that was computed from weights alone."""

    #: Kept, so that its id stays its own.
    tensor: object
    weights: dict[str, Array]


class OperationSink(Generic[Made]):
    """A framework tells it of a model's weights and inputs, and then of each operation of one run."""

    #: Whether it keeps what its view gives without a copy, and computes operations again later.
    is_replayable = False

    def weight(self, tensor: object, name: str, variable: object = None) -> None:
        """`variable` holds the values, if the tensor itself is only a handle."""
        raise NotImplementedError

    def inputs(self, tensors: object) -> None:
        raise NotImplementedError

    def depends_on_input(self, tensor: object) -> bool:
        raise NotImplementedError

    def needs_place(self, label: str) -> bool:
        """Whether it wants such an operation's scope and line, which take time to find."""
        return True

    def record(
        self,
        operation: Operation,
        arguments: Mapping[str, object],
        result: object,
        *,
        in_place: bool = False,
        kernel: Kernel | None = None,
    ) -> None:
        raise NotImplementedError

    def finish(self, result: object) -> Made:
        raise NotImplementedError


#: Makes a sink that reads tensors in the framework's way.
SinkMaker = Callable[[View], OperationSink[Made]]


class Operations(OperationSink[Trace]):
    """Keeps each operation that depends on the input, with its values."""

    def __init__(self, conventions: Conventions, view: View = copied, *, replayable: bool = False) -> None:
        self.is_replayable = replayable
        self._recorder = Recorder(conventions)
        self._view = view
        self._prepared: dict[int, _PreparedWeights] = {}
        if replayable:
            self._recorder.keep = self._without_copy

    def _without_copy(self, tensor: object) -> Array:
        values = self._view(tensor)
        return copied(tensor) if values is None else values

    def weight(self, tensor: object, name: str, variable: object = None) -> None:
        values = self._view(tensor if variable is None else variable)
        if values is not None:
            self._prepared.setdefault(id(tensor), _PreparedWeights(tensor, {name: values}))

    def inputs(self, tensors: object) -> None:
        self._recorder.inputs(tensors)

    def record(
        self,
        operation: Operation,
        arguments: Mapping[str, object],
        result: object,
        *,
        in_place: bool = False,
        kernel: Kernel | None = None,
    ) -> None:
        call = self._recorder.begin(operation.scope, "op", operation.label, arguments)
        call.line, call.in_place = operation.line, in_place
        for _, tensor in leaves(arguments):
            if prepared := self._prepared.get(id(tensor)):
                call.weights |= prepared.weights
        if not call.parents:
            for _, tensor in leaves(result) if call.weights else ():
                self._prepared[id(tensor)] = _PreparedWeights(tensor, call.weights)
            return
        for name, value in arguments.items():
            self._note(call, name, value)
        if kernel and self.is_replayable:
            positions = itertools.count()
            call.redo = Redo(kernel, {name: self._for_redo(value, positions) for name, value in arguments.items()})
        self._recorder.end(call, result)

    def depends_on_input(self, tensor: object) -> bool:
        return bool(self._recorder.begin("", "op", "", tensor).parents)

    def _for_redo(self, value: object, positions: Iterator[int]) -> object:
        if isinstance(value, list | tuple):
            return [self._for_redo(item, positions) for item in value]
        if not any(leaves(value)):
            return value
        if self.depends_on_input(value):
            return LiveOperand(next(positions))
        values = self._view(value)
        if values is None:
            return value
        return values if id(value) in self._prepared else values.copy()

    def _note(self, call: Call, name: str, value: object) -> None:
        tensors = [tensor for _, tensor in leaves(value)]
        if not tensors and value not in (None, sys.maxsize):
            call.arguments[name] = _plain(value)
        for tensor in tensors:
            values = None if self.depends_on_input(tensor) else self._view(tensor)
            if values is None:
                continue
            is_weight = id(tensor) in self._prepared
            if not is_weight and (values.size == 1 or (values.dtype.kind in "iu" and values.size <= _FEW)):
                call.arguments[name] = _plain(values.item() if values.size == 1 else values.ravel().tolist())
            else:
                call.constants.append(values if is_weight else values.copy())

    def finish(self, result: object) -> Trace:
        return self._recorder.finish(result)


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float):
        return float(f"{value:.6g}")  # a graph stores it in float32
    return value if isinstance(value, int | str) else str(value)


def plain_name(label: str) -> str:
    """An operation's label without its capitals, its underscores and its version."""
    return re.sub(r"_|v\d$", "", label.lower())


def model_frames() -> Iterator[FrameType]:
    """Those of the running model, from the innermost."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "call_model":
        yield frame
        frame = frame.f_back


def call_model(run: Callable[[], object]) -> object:
    """Marks where `model_frames` end."""
    return run()


def source_line(libraries: tuple[str, ...]) -> str:
    """The innermost line of the model's own code. `libraries` are the folders of its framework."""
    for frame in model_frames():
        file = frame.f_code.co_filename
        if not file.startswith((_PORTER, "<frozen", *libraries)):
            return f"{Path(file).name}:{frame.f_lineno}"
    return ""


def of_graph(
    recorder: OperationSink[Made], nodes: Iterable[Node], values: Mapping[str, Array], outputs: Mapping[str, str]
) -> Made:
    """The recorder knows the inputs and the weights. A tensor that holds no numbers still passes the dataflow on."""
    known = dict(values)
    for node in nodes:
        fed = {str(place): known.get(name) for place, name in enumerate(node.inputs)}
        results = [known.setdefault(name, np.zeros(0)) for name in node.outputs if name]
        recorder.record(Operation(node.name, node.label), {**fed, **node.attributes}, results, kernel=node.kernel)
    return recorder.finish({name: known[tensor] for name, tensor in outputs.items() if tensor in known})

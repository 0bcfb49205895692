"""Build a trace: follow tensors from call to call, in any framework."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from porter.running.protocol import Call, Trace
from porter.support.arrays import Array


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors and arrays in a tuple, dict, dataclass or `ModelOutput`, with their paths. None is skipped."""
    children: Any = ()
    if isinstance(value, Mapping):
        children = value.items()
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        yield name, value
    elif hasattr(value, "_asdict"):
        children = value._asdict().items()
    elif dataclasses.is_dataclass(value):
        children = vars(value).items()
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    for key, child in children:
        yield from leaves(child, f"{name}/{key}" if name else str(key))


def _is_named(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "_asdict") or dataclasses.is_dataclass(value)


class Recorder:
    def __init__(self, style: str, copy: Callable[[Any], Array]) -> None:
        self.style, self.copy = style, copy
        self.calls: list[Call] = []
        #: How many layers deep the run is. What happens inside a layer is not recorded.
        self.depth = 0
        # By id, with the tensor itself kept so that its id stays its own.
        self._made: dict[int, tuple[Any, Call, Array]] = {}
        self._weights: dict[int, tuple[Any, dict[str, Any]]] = {}

    def weight(self, tensor: Any, name: str, variable: Any) -> None:
        self._weights.setdefault(id(tensor), (tensor, {name: variable}))

    def begin(self, name: str, kind: str, label: str, arguments: Any) -> Call:
        """Before the call, which may change its arguments in place."""
        call = Call(name, kind, label, self.style)
        for _, tensor in leaves(arguments):
            if made := self._made.get(id(tensor)):
                call.parents += [made[1]] * (made[1] not in call.parents)
                call.inputs.append(made[2])
            elif kind != "op":
                call.inputs.append(self.copy(tensor))
        return call

    def end(self, call: Call, result: Any) -> None:
        for _, tensor in leaves(result):
            call.outputs.append(self.copy(tensor))
            self._made[id(tensor)] = (tensor, call, call.outputs[-1])
        self.calls += [call] * bool(call.outputs)

    def alias(self, result: Any, call: Call) -> None:
        """Tensors that came from the call, but are not compared."""
        self._made.update({id(tensor): (tensor, call, self.copy(tensor)) for _, tensor in leaves(result)})

    def inputs(self, tensors: Any) -> None:
        for name, tensor in leaves(tensors):
            self.end(Call(name or "input", "input", "input", self.style), tensor)

    def operation(self, scope: str, label: str, arguments: Any, result: Any) -> None:
        """One that depends on the input is a call. One that only prepares a weight passes the weight on."""
        call = self.begin(scope or label, "op", label, arguments)
        used = {
            name: one
            for _, tensor in leaves(arguments)
            for name, one in self._weights.get(id(tensor), (0, {}))[1].items()
        }
        if call.parents:
            self.depth += 1  # reading a variable is an operation too
            call.weights = {name: self.copy(variable) for name, variable in used.items()}
            self.depth -= 1
            call.name = next(iter(used), call.name)
            self.end(call, result)
        elif used:
            self._weights.update({id(tensor): (tensor, used) for _, tensor in leaves(result)})

    def finish(self, result: Any, weights: Sequence[str] = ()) -> Trace:
        if isinstance(result, int | float) or (isinstance(result, list) and result and not any(leaves(result))):
            result = np.asarray(result)
        for name, tensor in leaves(result):
            title = name if _is_named(result) else f"output {name}".strip()
            call = self.begin(title, "output", "output", tensor)
            call.outputs = call.inputs = [self.copy(tensor)]
            self.calls += [call] * (call.outputs[0].dtype.kind in "biufc")
        return Trace(self.calls, _is_named(result), weights)

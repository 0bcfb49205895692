"""Build a trace: follow tensors from call to call, in any framework."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from porter.declare.conventions import Conventions
from porter.running.slots import RECURRENT, Slot, usual_role
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, copied

SlotFinder = Callable[[Call, str], Slot | None]


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors and arrays in a tuple, dict, dataclass or `ModelOutput`, with their paths. None is skipped."""
    children: Iterable[tuple[object, object]] = ()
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


def _with_arrays(value: Any) -> Any:
    """A model's result, with its Python numbers, and lists of numbers or labels, as arrays."""
    if isinstance(value, int | float | complex):
        return np.asarray(value)
    if isinstance(value, Mapping):
        return {key: _with_arrays(item) for key, item in value.items()}
    if _is_named(value):
        return _with_arrays(value._asdict() if hasattr(value, "_asdict") else vars(value))
    if not isinstance(value, list | tuple) or not value:
        return value
    if all(isinstance(item, str) for item in value):
        return np.frombuffer("\n".join(value).encode(), np.uint8)
    items = [_with_arrays(item) for item in value]
    is_table = isinstance(value, list) and not any(leaves(value)) and all(type(item) is np.ndarray for item in items)
    return np.stack(items) if is_table and len({item.shape for item in items}) == 1 else items


def _is_named(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "_asdict") or dataclasses.is_dataclass(value)


def usual_slot(call: Call, name: str) -> Slot | None:
    """For weights with the usual names and layouts."""
    role = usual_role(call.kind, name)
    if role == "weight" and call.kind in ("conv", "dense") and call.conventions.outputs_last:
        window = " ".join(f"w{axis}" for axis in range(call.weights[name].ndim - 2))
        return Slot(name, (role,), f"o i {window} -> {window} i o")
    return Slot(name, (role,)) if role else None


def slots_of(call: Call, find: SlotFinder) -> list[Slot]:
    found = [find(call, name) for name in call.weights]
    known = [slot for slot in found if slot]
    return known if len(known) == len(found) else []


class _Made(NamedTuple):
    #: Kept, so that its id stays its own.
    tensor: object
    call: Call
    values: Array


class _Prepared(NamedTuple):
    """A weight, or a tensor that was computed from weights alone."""

    tensor: object
    variables: dict[str, object]


class _Stopped(BaseException):
    """Not an Exception, which a model's own code might catch."""

    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls


_LAST: ContextVar[Call | None] = ContextVar("last", default=None)


def calls_until(last: Call | None, run: Callable[[], Trace]) -> list[Call]:
    """The calls of a run, which is cut short at the first layer after the one that made `last` in an earlier run."""
    token = _LAST.set(last)
    try:
        return run().calls
    except _Stopped as stopped:
        return stopped.calls
    finally:
        _LAST.reset(token)


class Recorder:
    def __init__(
        self, conventions: Conventions, find_slot: SlotFinder = usual_slot, read: Callable[[Any], Array] = copied
    ) -> None:
        """`read` gives a weight's values."""
        self.read = read
        #: Gives the values that a call's result is recorded with.
        self.keep: Callable[[Any], Array] = copied
        #: The names of the weights that training does not change.
        self.constants: set[str] = set()
        self._last = _LAST.get()
        self._is_past_last = False
        self._conventions = conventions
        self._find_slot = find_slot
        self.calls: list[Call] = []
        #: How many layers deep the run is. What happens inside a layer is not recorded.
        self.depth = 0
        self._made: dict[int, _Made] = {}
        self._prepared: dict[int, _Prepared] = {}

    def weight(self, tensor: object, name: str, variable: object) -> None:
        self._prepared.setdefault(id(tensor), _Prepared(tensor, {name: variable}))

    def inputs(self, tensors: object) -> None:
        for name, tensor in leaves(tensors):
            self.end(Call(name or "input", "input", "input", self._conventions), tensor)

    def begin(self, name: str, kind: str, label: str, arguments: object) -> Call:
        """Before the call, which may change its arguments in place."""
        if self._is_past_last and kind not in ("op", "output"):
            raise _Stopped(self.calls)
        call = Call(name, kind, label, self._conventions)
        for _, tensor in leaves(arguments):
            if kind in RECURRENT and id(tensor) not in self._made:
                self._learned_state(tensor)
            if made := self._made.get(id(tensor)):
                call.inputs.append(made.values)
                if made.call not in call.parents:
                    call.parents.append(made.call)
            elif kind != "op":
                call.inputs.append(copied(tensor))
        return call

    def is_computed(self, tensor: object) -> bool:
        """Whether a recorded call made it."""
        return id(tensor) in self._made

    def weights_behind(self, tensors: object) -> dict[str, Array]:
        """The weights that these tensors are, or were prepared from."""
        prepared = (self._prepared.get(id(tensor)) for _, tensor in leaves(tensors))
        return {name: self.read(variable) for found in prepared if found for name, variable in found.variables.items()}

    def _learned_state(self, tensor: object) -> None:
        """A weight that is handed to a layer as its first state would otherwise be in no call."""
        if weights := self.weights_behind(tensor):
            self.end(Call(next(iter(weights)), "op", "state", self._conventions, weights=weights), tensor)

    def end(self, call: Call, result: object) -> None:
        for _, tensor in leaves(result):
            call.outputs.append(self.keep(tensor))
            self._made[id(tensor)] = _Made(tensor, call, call.outputs[-1])
        if call.outputs:
            self.calls.append(call)
            self._is_past_last |= self._last is not None and call.identity == self._last.identity

    def alias(self, result: object, call: Call) -> None:
        """Tensors that came from the call, but are not compared."""
        for _, tensor in leaves(result):
            self._made[id(tensor)] = _Made(tensor, call, copied(tensor))

    def operation(self, scope: str, label: str, arguments: object, result: object) -> None:
        """One that depends on the input is a call. One that only prepares a weight passes the weight on."""
        call = self.begin(scope or label, "op", label, arguments)
        used: dict[str, object] = {}
        for _, tensor in leaves(arguments):
            if prepared := self._prepared.get(id(tensor)):
                used |= prepared.variables
        if call.parents:
            self.depth += 1  # reading a variable is an operation too
            call.weights = {name: self.read(variable) for name, variable in used.items()}
            self.depth -= 1
            call.name = next(iter(used), call.name)
            self.end(call, result)
        elif used:
            for _, tensor in leaves(result):
                self._prepared[id(tensor)] = _Prepared(tensor, used)

    def finish(self, result: object, weights: Sequence[str] = ()) -> Trace:
        """`weights` are the names of all the model's weights."""
        result = _with_arrays(result)
        for call in self.calls:
            call.slots = slots_of(call, self._find_slot)
            if constants := self.constants.intersection(call.weights):
                call.config["constants"] = constants
        for name, tensor in leaves(result):
            title = name if _is_named(result) else f"output {name}".strip()
            call = self.begin(title, "output", "output", tensor)
            call.outputs = call.inputs = [copied(tensor)]
            if call.outputs[0].dtype.kind in "biufc":
                self.calls.append(call)
        return Trace(self.calls, _is_named(result), weights)

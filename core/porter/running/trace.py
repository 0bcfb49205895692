"""What one run of a model did, step by step."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from porter.declare.conventions import Conventions
from porter.formats.dumps import Dump
from porter.running.redo import Redo
from porter.running.slots import Slot
from porter.support.arrays import Array


@dataclass(eq=False, repr=False)
class Call:
    """One step of a run: a layer, an operation between layers, an input or an output."""

    #: The layer's path. For an operation, that of the module it ran in.
    name: str
    #: input, output, op, other, or a kind of layer that porter knows, such as conv or lstm.
    kind: str
    #: The class or the function.
    label: str
    conventions: Conventions
    parents: list["Call"] = field(default_factory=list)
    inputs: list[Array] = field(default_factory=list)
    outputs: list[Array] = field(default_factory=list)
    #: By their names in the whole model.
    weights: dict[str, Array] = field(default_factory=dict)
    #: Such as `epsilon`, `stride` or `training`.
    config: dict[str, Any] = field(default_factory=dict)
    #: Whatever its runner needs to run it again.
    handle: Any = None
    #: The role of each weight. Empty unless the runner knows them all.
    slots: list[Slot] = field(default_factory=list)
    # Only a trace of operations has the rest.
    #: Its numbers and flags, but for those left at their defaults.
    arguments: dict[str, object] = field(default_factory=dict)
    #: Its tensors that do not depend on the input, as it got them.
    constants: list[Array] = field(default_factory=list)
    #: Such as `model.py:12`.
    line: str = ""
    in_place: bool = False
    #: Computes it again on other values. Only a trace that was made to be replayed has that.
    redo: Redo | None = None
    # Only a trace whose repeated calls were joined has the rest.
    #: The calls that it stands for. One that could not be joined stands for itself.
    steps: list["Call"] = field(default_factory=list)
    #: The axis along which their first outputs were joined.
    time_axis: int | None = None

    @property
    def is_layer(self) -> bool:
        return self.kind not in ("op", "input", "output")

    @property
    def identity(self) -> tuple[str, ...]:
        """The same for the same layer in another run."""
        return self.name, self.label, *self.weights

    def ancestors(self, through: Callable[["Call"], object] = lambda _: True) -> Iterator["Call"]:
        """The calls upstream, nearest first. The walk goes on only past those that `through` accepts."""
        seen = {self}
        pending = list(self.parents)
        for call in pending:
            if call in seen:
                continue
            seen.add(call)
            yield call
            if through(call):
                pending += call.parents

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name} {self.label}>"


@dataclass
class Trace:
    """Every call of one run, in order, with the outputs last."""

    calls: list[Call]
    #: Whether the outputs came with names, not just in an order.
    named: bool = False
    #: The names of all the model's weights, used or not.
    weights: Sequence[str] = ()
    #: If its repeated calls were joined: the trace as it was recorded.
    unjoined: "Trace | None" = None
    #: What a program wrote. Such a trace has no calls.
    dump: Dump | None = None

    @property
    def outputs(self) -> dict[str, Call]:
        return {call.name: call for call in self.calls if call.kind == "output"}

    def consumers(self) -> dict[Call, list[Call]]:
        found: dict[Call, list[Call]] = {call: [] for call in self.calls}
        for call in self.calls:
            for parent in call.parents:
                found[parent].append(call)
        return found

    def following(self, start: Call) -> Iterator[Call]:
        """The descendants of a call, in the order of execution."""
        reached = {start}
        for call in itertools.islice(self.calls, self.positions[start] + 1, None):
            if reached.intersection(call.parents):
                reached.add(call)
                yield call

    @cached_property
    def positions(self) -> dict[Call, int]:
        return {call: position for position, call in enumerate(self.calls)}

    def same_call(self, call: Call, again: "Trace") -> Call | None:
        """The call that a second run made in this one's place."""
        key = call.name, call.label
        first, second = self._places.get(key, {}), again._by_name.get(key, [])
        return second[first[call]] if len(first) == len(second) else None

    @cached_property
    def _by_name(self) -> dict[tuple[str, str], list[Call]]:
        found: dict[tuple[str, str], list[Call]] = {}
        for call in self.calls:
            found.setdefault((call.name, call.label), []).append(call)
        return found

    @cached_property
    def _places(self) -> dict[tuple[str, str], dict[Call, int]]:
        return {key: {call: place for place, call in enumerate(calls)} for key, calls in self._by_name.items()}

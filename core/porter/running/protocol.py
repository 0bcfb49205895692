"""What porter asks of a running model, in its own process or behind a proxy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from porter.declare.probes import Tap
from porter.support.arrays import Array

#: One array, several in a tuple, or several by name.
Inputs = Any
NORMS = ("batch_norm", "layer_norm", "group_norm")
RECURRENT = ("lstm", "gru", "rnn")
#: The kinds of layer that work on the last axis in every framework.
FEATURES_LAST = ("dense", "layer_norm", "embedding", "attention", *RECURRENT)


@dataclass(eq=False, repr=False)
class Call:
    """One step of a run: a layer, an operation between layers, an input or an output."""

    #: The layer's path. For an operation, that of the module it ran in.
    name: str
    #: input, output, op, other, or a kind of layer that porter knows, such as conv or lstm.
    kind: str
    #: The class or the function.
    label: str
    #: "torch" or "keras": whose layouts the weights and activations are in.
    style: str
    parents: list["Call"] = field(default_factory=list)
    inputs: list[Array] = field(default_factory=list)
    outputs: list[Array] = field(default_factory=list)
    #: By their names in the whole model.
    weights: dict[str, Array] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    #: Whatever its runner needs to run it again.
    handle: Any = None

    @property
    def is_layer(self) -> bool:
        return self.kind not in ("op", "input", "output")

    def ancestors(self, through: Any = lambda _: True) -> Iterator["Call"]:
        """The calls upstream, nearest first. The walk goes on only past those that `through` accepts."""
        seen, pending = {self}, list(self.parents)
        for call in pending:
            if call not in seen:
                seen.add(call)
                yield call
                pending += call.parents if through(call) else []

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

    @property
    def outputs(self) -> dict[str, Call]:
        return {call.name: call for call in self.calls if call.kind == "output"}

    def consumers(self) -> dict[Call, list[Call]]:
        found: dict[Call, list[Call]] = {call: [] for call in self.calls}
        for call in self.calls:
            for parent in call.parents:
                found[parent].append(call)
        return found


class Runner(Protocol):
    """Whatever it runs, it leaves the model as it found it."""

    #: "torch", "keras", "onnx" or "callable".
    style: str

    def tap(self, batch: Array, taps: Sequence[Tap]) -> dict[str, Array]:
        """Run the model. Gives copies of the values by probe, leaving out those that it did not compute."""

    def unexercised(self) -> list[str]:
        """The weights that reached no tap in the first run."""

    def weights(self) -> dict[str, Array]:
        """Copies of the weights, by name."""

    def assign(self, weights: Mapping[str, Array]) -> None:
        """Change some weights for good."""

    def trace(self, inputs: Inputs, weights: Mapping[str, Array] | None = None, *, inner: bool = True) -> Trace:
        """Run the model, with some weights replaced. Without `inner`, record only the outputs."""

    def rerun(self, call: Call, weights: Mapping[str, Array] | None = None, **config: Any) -> list[Array]:
        """Run one layer again on the same input, in float32 and for inference, with some changes."""

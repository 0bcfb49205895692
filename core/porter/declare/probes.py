"""The points at which two running models must agree."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from porter.declare.rules import Declared

View = Literal["", "relu", "softmax", "log_softmax"]


@dataclass(frozen=True)
class Probe(Declared):
    """A point at which two running models must agree. Maps are compared with channels first."""

    name: str
    #: A reference must hold it, and it must depend on the input.
    output: bool = False
    part: str | None = None
    #: For one vector per sample, which some flavours keep as a 1×1 map: the name of its dimension.
    vector: str | None = None
    #: For an output with no weights of its own: the probe that a reference may hold instead.
    stand_in: str | None = None
    #: Compare only this many last steps of a sequence, so that the probes of a deep model stay small.
    last: int | None = None


@dataclass(frozen=True)
class Tap(Declared):
    """Where one flavour's model computes a probe."""

    probe: str
    #: A torch module, a Keras layer, or a TensorFlow operation or collection of one tensor.
    at: str
    #: The keys under which a reference may hold it, and what the library applies to it first.
    names: Mapping[str, View] = field(default_factory=dict)
    #: Take it from the model's outputs, at this position or key.
    output: int | str | None = None
    #: Take what `at` is given, not what it returns.
    before: bool = False
    #: For a module that inference skips: call `at` on the value of this probe.
    feed: str | None = None
    #: Tap this child of the torch module `at` instead.
    inside: str = ""
    #: For a fused layer: (which, of how many) equal parts of the last axis to take.
    chunk: tuple[int, int] | None = None
    #: Its probe's `last`, so that a runner need not copy the rest. The model sets it.
    _last: int | None = field(default=None, repr=False, compare=False)

    @property
    def keys(self) -> Mapping[str, View]:
        return self.names or {self.at: ""}

"""The units of weights that `match` pairs, and the transforms that the source's values may need."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from porter.running.slots import NORMS, RECURRENT, Slot
from porter.running.trace import Call
from porter.support.arrays import Array


class RowOrder(NamedTuple):
    """A reordering of each head's rows, between RoPE that rotates halves and RoPE that rotates interleaved pairs."""

    head: int
    #: How many of a head's rows are rotated.
    turned: int
    to_pairs: bool

    def apply(self, values: Array) -> Array:
        order = np.arange(self.head)
        order[: self.turned] = np.arange(self.turned).reshape((2, -1) if self.to_pairs else (-1, 2)).T.ravel()
        return values.reshape(-1, self.head, *values.shape[1:])[:, order].reshape(values.shape)

    def __str__(self) -> str:
        forms = "halves to pairs" if self.to_pairs else "pairs to halves"
        return f"rows reordered from rotary {forms}, in heads of {self.head}"


class Power(NamedTuple):
    """A power that converts between a variance, a standard deviation and their reciprocals."""

    exponent: float

    def apply(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(values**self.exponent)

    def __str__(self) -> str:
        return f"raised to the power {self.exponent:g}"


@dataclass(eq=False, repr=False)
class WeightUnit:
    """A layer, a part of one, or one tensor of a layer that porter does not know."""

    name: str
    kind: str
    call: Call
    #: Its share of the call's stored tensors. The units of a fused tensor have the same slot.
    slots: list[Slot]
    #: The prefix of its roles in those slots, such as `q_`.
    prefix: str = ""
    parents: list["WeightUnit"] = field(default_factory=list)
    children: list["WeightUnit"] = field(default_factory=list)
    #: For a part of a fused layer: that layer, and which of its outputs are this part's.
    whole: "WeightUnit | None" = None
    rows: Array | None = None
    #: For a fused layer: its parts, and how many times they alternate in its rows.
    parts: list["WeightUnit"] = field(default_factory=list)
    runs: int = 1
    #: For a unit of the target: what is done to the source's values.
    change: RowOrder | Power | None = None
    #: For a norm: what it adds to its stored scale.
    offset: float = 0
    #: For a table of the source: how many of its rows the target has room for, if not all.
    first_rows: int | None = None
    #: For a layer of the target: the batch norm after it, if the source has folded that into its layer.
    folded_norm: "WeightUnit | None" = None
    #: Bit masks: this unit's own bit, and the bits of all the units upstream.
    bit: int = 0
    upstream: int = 0
    #: How many calls read its call's outputs.
    readers: int = 0

    def roles(self) -> dict[str, Array]:
        if self.whole and self.rows is not None:
            # A slice makes no copy.
            rows = slice(self.rows[0], self.rows[-1] + 1) if self.whole.runs == 1 else self.rows
            return {role: values[rows] for role, values in self.whole.roles().items()}
        roles = {}
        for slot in self.slots:
            for role, values in slot.read(self.call.weights[slot.name]).items():
                if role.startswith(self.prefix):
                    roles[role.removeprefix(self.prefix)] = values[: self.first_rows] if self.first_rows else values
        if self.offset:
            roles["gamma"] = roles["gamma"] + self.offset
        return roles

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its main tensor, in the canonical layout."""
        if self.whole and self.rows is not None:
            return len(self.rows), *self.whole.shape[1:]
        roles = self.roles()
        return roles.get("weight", roles.get("direction", next(iter(roles.values())))).shape

    @property
    def is_constant(self) -> bool:
        """Whether it is a lone tensor that training does not change."""
        return self.kind == "tensor" and self.slots[0].name in self.call.config.get("constants", ())

    def colour(self) -> Hashable:
        """Return its kind and canonical shape. Only units of the same colour can be paired."""
        if not self.slots:
            return self.kind
        if self.kind in NORMS:
            return "batch_norm" if "mean" in self.roles() else "norm", int(np.prod(self.shape))
        if self.kind in RECURRENT:
            shapes = ((role, values.shape) for role, values in self.roles().items() if "weight" in role)
            return self.kind, tuple(sorted(shapes))
        return self.kind, tuple(sorted(self.shape)) if self.kind == "tensor" else self.shape

    def __repr__(self) -> str:
        return self.name

"""A convention is another way in which a runtime may compute some of a model's operations."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from porter.proof.dumps.replay import Point, redone
from porter.running.operations import plain_name
from porter.running.trace import Call
from porter.support.arrays import Array

#: Gives any earlier value, as the changed run has it.
Read = Callable[[Point], Array]
#: Gives a call's outputs for its inputs.
Change = Callable[[Call, list[Array], Read], list[Array]]

_MOVES = re.compile(
    r"(unsafe)?view|reshape|t|transpose|permute|(un)?squeeze|expand.*|clone|contiguous|alias|detach|identity|tocopy|cast"
)


@dataclass(frozen=True)
class Convention:
    kind: str
    #: What the model does, what a runtime with this convention does, and what to change in that runtime.
    model: str
    runtime: str
    advice: str
    changes: Mapping[Call, Change]
    #: If it hangs on a positive number: that number, and the same convention with another.
    number: float = 0.0
    with_number: "Callable[[float], Convention] | None" = None


def only_moves(call: Call) -> bool:
    return bool(_MOVES.fullmatch(plain_name(call.label)))


def with_arguments(arguments: Mapping[str, object]) -> Change:
    return lambda call, inputs, _: redone(call, inputs, None, **arguments)

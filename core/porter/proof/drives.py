"""Find layers whose outputs can be amplified alike in both models, to drive a block that no input wakes."""

import itertools
from collections.abc import Iterator

from porter.declare.inputs.batch import Drive
from porter.proof.pairing import Pairing
from porter.running.survey import Operation
from porter.running.trace import Call

# A norm between the layer and the operation undoes the gain, so more than one layer is tried.
_MOST_LAYERS = 3
_STATISTICS = ("mean", "var")


def before(pairing: Pairing, in_source: bool, operation: Operation) -> Iterator[tuple[str, Drive]]:
    """The nearest layers upstream of the operation that give the same values in both models."""
    twins = {}
    for ours, alike in pairing.twins.items():
        twin = next((call for call in alike if _scaling_weights(call)), None)
        if twin and _scaling_weights(ours):
            twins[twin if in_source else ours] = twin, ours
    holder = _call_holding(operation, (pairing.source if in_source else pairing.target).calls)
    upstream = [holder, *holder.ancestors()] if holder else []
    for theirs, ours in itertools.islice((twins[call] for call in upstream if call in twins), _MOST_LAYERS):
        yield ours.name, Drive(1, _scaling_weights(theirs), _scaling_weights(ours))


def _scaling_weights(call: Call) -> tuple[str, ...]:
    """The weights that the call's output grows with. A batch norm's statistics are not among them."""
    statistics = {slot.name for slot in call.slots if any(word in role for role in slot.roles for word in _STATISTICS)}
    return tuple(name for name in call.weights if name not in statistics) if call.is_layer else ()


def _call_holding(operation: Operation, calls: list[Call]) -> Call | None:
    """The layer that the operation runs in, or else the last call in its module that looks like it."""
    for call in calls:
        if call.is_layer and call.name == operation.scope:
            return call
    stem = operation.label[:4].lower()
    beside = [call for call in calls if call.kind == "op" and call.name in (operation.scope, call.label)]
    alike = [call for call in beside if stem in call.label.lower()]
    return next(reversed(alike or beside), None)

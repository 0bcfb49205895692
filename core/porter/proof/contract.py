"""Which of the target's outputs answers each of the source's, and in which order of axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from porter.running.slots import FEATURES_LAST
from porter.running.trace import Call, Trace
from porter.support.arrays import Array
from porter.support.errors import PorterError, some
from porter.verdict.measure import output_error, relative_error
from porter.verdict.pair import Pair

#: Each of the source's outputs, and the target's that answers it if there is one.
PairedOutputs = list[tuple[Call, Call | None]]


class OutputPlace(NamedTuple):
    """Where a target that porter wrote gives one of the source's outputs."""

    position: int
    #: The source's axes, in the target's order.
    axes: tuple[int, ...]


@dataclass(frozen=True)
class OutputContract:
    """What is known about two models' outputs. The rest is found from their names, their order and their values."""

    #: The outputs to compare, by either side's names. Empty for all of them.
    chosen: Sequence[str] = ()
    #: Both models took their input in one layout, so no axis of an output should have moved.
    has_same_layout: bool = False
    #: By the source's names for its outputs. Empty unless porter wrote the target.
    places: Mapping[str, OutputPlace] = field(default_factory=dict)

    def arrays(self, source: Call, target: Call) -> tuple[Array, Array]:
        """Two outputs as they are compared. The channel axis may move only between frameworks."""
        expected, actual = source.outputs[0], target.outputs[0]
        if source.name in self.places:
            return expected.transpose(self.places[source.name].axes), actual
        stays = self.has_same_layout and expected.shape == actual.shape
        if channels_may_move(source, target) and not stays:
            moved = [expected, np.moveaxis(expected, -1, 1), np.moveaxis(expected, 1, -1)]
            fitting = [view for view in moved if view.shape == actual.shape]
            if len(fitting) > 1:
                expected = min(fitting, key=lambda view: relative_error(view, actual))
            elif fitting:
                expected = fitting[0]
        return expected, actual

    def error(self, source: Call, target: Call) -> float:
        return output_error(*self.arrays(source, target))

    def all_agree(self, outputs: PairedOutputs, tolerance: float) -> bool:
        return all(ours and self.error(theirs, ours) <= tolerance for theirs, ours in outputs)

    def as_pair(self, source: Call, target: Call | None) -> Pair:
        if target is None:
            return Pair(source.name, source.name, source.name, source.outputs[0], None, output=True)
        return Pair(source.name, source.name, target.name, *self.arrays(source, target), output=True)

    def paired(self, source: Trace, target: Trace, tolerance: float) -> PairedOutputs:
        """Pair the outputs that were chosen, or else all of them."""
        every = self._all_paired(source, target, tolerance)
        for name in self.chosen:
            if not any(_is_called(call, name) for calls in every for call in calls):
                raise PorterError(f"there is no output {name!r}. The source gives {some(list(source.outputs), 12)}.")
        chosen = [calls for calls in every if any(_is_called(call, name) for call in calls for name in self.chosen)]
        return chosen or every

    def _all_paired(self, source: Trace, target: Trace, tolerance: float) -> PairedOutputs:
        """Pair by name where the sides have names in common, and by position where both have only an order."""
        theirs, ours = source.outputs, target.outputs
        if self.places:
            by_position = dict(enumerate(ours.values()))
            return [(call, by_position.get(self.places[name].position)) for name, call in theirs.items()]
        if source.named and target.named and theirs.keys() & ours.keys():
            return [(call, ours.get(name)) for name, call in theirs.items()]
        if not source.named and not target.named:
            remaining = iter(ours.values())
            return [(call, next(remaining, None)) for call in theirs.values()]
        # Names that the other side lacks promise no order, so the values decide.
        free = list(ours.values())
        found: dict[Call, Call] = {}
        for limit in (tolerance, np.inf):
            for call in theirs.values():
                if call in found or not free:
                    continue
                best = min(free, key=lambda candidate: self.error(call, candidate))
                if self.error(call, best) <= limit:
                    found[call] = best
                    free.remove(best)
        return [(call, found.get(call)) for call in theirs.values()]


def channels_may_move(source: Call, target: Call) -> bool:
    between_frameworks = source.conventions.name != target.conventions.name and source.outputs[0].ndim >= 3
    return between_frameworks and _may_have_channels(source) and _may_have_channels(target)


def _may_have_channels(output: Call) -> bool:
    """Whether the frameworks' conventions could explain a moved axis. After a torch Linear, they cannot."""
    if output.conventions.channels_last or output.conventions.either_order:
        return True
    if output.outputs[0].ndim > 3:
        upstream = [call for call in output.ancestors() if call.weights or call.kind == "input"]
        if any(call.outputs[0].ndim > 3 for call in upstream if call.outputs and call.kind not in FEATURES_LAST):
            return True
    nearest = [call for call in output.ancestors(lambda step: not step.weights) if call.weights]
    return not nearest or any(call.kind not in FEATURES_LAST for call in nearest)


def _is_called(output: Call | None, name: str) -> bool:
    """Whether this is the output's name, its position, or the name of the group that holds it."""
    return output is not None and f"{output.name}/".startswith((f"{name}/", f"output {name}/"))

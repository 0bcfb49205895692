"""The output contract: which of the target's outputs answers each of the source's."""

import numpy as np

from porter.running.slots import FEATURES_LAST
from porter.running.trace import Call, Trace
from porter.support.arrays import Array
from porter.support.errors import PorterError, some
from porter.verdict.measure import output_error, relative_error
from porter.verdict.standard import Pair

#: In the config of a source's output: both models took their input in one layout, so no axis should have moved.
SAME_LAYOUT = "same_layout"
#: In the config of a source's output, where nothing is left to guess: the target's place for it, and its order of axes.
ANSWER = "answer"


def sides(source: Call, target: Call) -> tuple[Array, Array]:
    """Two outputs as they are compared. Only between frameworks may the channel axis move."""
    expected, actual = source.outputs[0], target.outputs[0]
    if ANSWER in source.config:
        return expected.transpose(source.config[ANSWER][1]), actual
    stays = source.config.get(SAME_LAYOUT) and expected.shape == actual.shape
    if may_move(source, target) and not stays:
        moved = [expected, np.moveaxis(expected, -1, 1), np.moveaxis(expected, 1, -1)]
        fitting = [view for view in moved if view.shape == actual.shape]
        if len(fitting) > 1:
            expected = min(fitting, key=lambda view: relative_error(view, actual))
        elif fitting:
            expected = fitting[0]
    return expected, actual


def may_move(source: Call, target: Call) -> bool:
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


def error(source: Call, target: Call) -> float:
    return output_error(*sides(source, target))


def all_agree(pairs: list[tuple[Call, Call | None]], tolerance: float) -> bool:
    return all(ours and error(theirs, ours) <= tolerance for theirs, ours in pairs)


def pair_outputs(source: Trace, target: Trace, tolerance: float) -> list[tuple[Call, Call | None]]:
    """Those that were chosen, or all."""
    pairs = _every_pair(source, target, tolerance)
    for name in source.chosen:
        if not any(_is_called(call, name) for pair in pairs for call in pair):
            raise PorterError(f"there is no output {name!r}. The source gives {some(list(source.outputs), 12)}.")
    chosen = [pair for pair in pairs if any(_is_called(call, name) for call in pair for name in source.chosen)]
    return chosen or pairs


def _is_called(output: Call | None, name: str) -> bool:
    """By its name, its position, or the name of the group that holds it."""
    return output is not None and f"{output.name}/".startswith((f"{name}/", f"output {name}/"))


def _every_pair(source: Trace, target: Trace, tolerance: float) -> list[tuple[Call, Call | None]]:
    """By name where both sides have names in common, and by position where both have only an order."""
    theirs, ours = source.outputs, target.outputs
    if all(ANSWER in call.config for call in theirs.values()):
        by_place = dict(enumerate(ours.values()))
        return [(call, by_place.get(call.config[ANSWER][0])) for call in theirs.values()]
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
            best = min(free, key=lambda candidate: error(call, candidate))
            if error(call, best) <= limit:
                found[call] = best
                free.remove(best)
    return [(call, found.get(call)) for call in theirs.values()]


def as_pair(source: Call, target: Call | None) -> Pair:
    if target is None:
        return Pair(source.name, source.name, source.name, source.outputs[0], None, True)
    return Pair(source.name, source.name, target.name, *sides(source, target), True)

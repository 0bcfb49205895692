"""Where the batch lands when a tensor is reshaped."""

import math
from collections.abc import Iterator, Sequence

from porter.onnx.batch_steps import Arrival, Blocked, RankUnknown, Step
from porter.onnx.draft import Place
from porter.onnx.sizes import entries_of, sizes_of


def _product(sizes: Sequence[int | str | None]) -> tuple[int, list[str]]:
    names = sorted(str(size) for size in sizes if not isinstance(size, int))
    return math.prod(size for size in sizes if isinstance(size, int)), names


def _landings(at: Arrival, after: Sequence[int | str | None]) -> Iterator[Place]:
    """A reshape keeps the number of blocks that lie ahead of the batch in memory."""
    place = at.only()
    if place.axis and at.shape(0) is None:
        raise RankUnknown
    ahead, names = _product([*(at.shape(0) or [])[: place.axis], place.outer])
    for axis, size in enumerate(after):
        passed, passed_names = _product(after[:axis])
        begins_here = passed and passed_names == names and ahead % passed == 0
        if begins_here and (not isinstance(size, int) or size % (ahead // passed * at.size) == 0):
            yield Place(axis, ahead // passed)


def steps(at: Arrival) -> list[Step]:
    """A batch of one fits several axes. The likeliest comes first, and the nodes that follow decide."""
    entries = entries_of(at.given(1)) or []
    after = sizes_of(at.node.outputs[0]) or [size if size and size > 0 else None for size in entries]
    if at.node.op_type == "Flatten":
        first = at.number("axis", 1)
        if at.only().axis == 0 and first == 1:
            return at.to(at.only())
        side = int(at.only().axis >= (first if first >= 0 else first + at.rank(0)))
        places = [place for place in _landings(at, after) if place.axis == side]
    else:
        places = list(_landings(at, after))

    def unlikeliness(place: Place) -> tuple[bool, ...]:
        is_written = place.axis < len(entries) and (entries[place.axis] or 0) > 0
        return after[place.axis] != at.size, is_written, place.outer != 1, place.axis != at.only().axis

    if not places and after and all(isinstance(size, int) for size in [*after, *(at.shape(0) or [None])]):
        raise Blocked(at.node, "splits the batch over several axes")
    return [Step([place]) for place in sorted(places, key=unlikeliness)] or at.to(None)

"""Rules that find the batch axis of each operator's outputs from that of its inputs."""

import math
from collections.abc import Callable, Iterator, Sequence

from porter.jobs.onnx.batch import lookups
from porter.jobs.onnx.batch.steps import Arrival, BatchStep, Blocked, RankUnknown
from porter.jobs.onnx.edited_graph import Place, small_constant
from porter.jobs.onnx.sizes import entries_of, sizes_of


def _product(sizes: Sequence[int | str | None]) -> tuple[int, list[str]]:
    names = sorted(str(size) for size in sizes if not isinstance(size, int))
    return math.prod(size for size in sizes if isinstance(size, int)), names


def _places_after_reshape(at: Arrival, after: Sequence[int | str | None]) -> Iterator[Place]:
    """Yield the axes that can hold the batch after a reshape, which keeps the number of blocks ahead of it."""
    place = at.only()
    if place.axis and at.shape(0) is None:
        raise RankUnknown
    ahead, names = _product([*(at.shape(0) or [])[: place.axis], place.outer])
    for axis, size in enumerate(after):
        passed, passed_names = _product(after[:axis])
        begins_here = passed and passed_names == names and ahead % passed == 0
        if begins_here and (not isinstance(size, int) or size % (ahead // passed * at.size) == 0):
            yield Place(axis, ahead // passed)


def _reshaped(at: Arrival) -> list[BatchStep]:
    """Follow the batch through a reshape. A batch of one fits several axes, so list them, the likeliest first."""
    entries = entries_of(at.given(1)) or []
    after = sizes_of(at.node.outputs[0]) or [size if size and size > 0 else None for size in entries]
    if at.node.op_type == "Flatten":
        first = at.number("axis", 1)
        if at.only().axis == 0 and first == 1:
            return at.to(at.only())
        side = int(at.only().axis >= (first if first >= 0 else first + at.rank(0)))
        places = [place for place in _places_after_reshape(at, after) if place.axis == side]
    else:
        places = list(_places_after_reshape(at, after))

    def unlikeliness(place: Place) -> tuple[bool, ...]:
        is_written = place.axis < len(entries) and (entries[place.axis] or 0) > 0
        return after[place.axis] != at.size, is_written, place.outer != 1, place.axis != at.only().axis

    if not places and after and all(isinstance(size, int) for size in [*after, *(at.shape(0) or [None])]):
        raise Blocked(at.node, "splits the batch over several axes")
    return [BatchStep([place]) for place in sorted(places, key=unlikeliness)] or at.to(None)


def _broadcast(at: Arrival, positions: Sequence[int], rank: int, inner: int = 0) -> list[BatchStep]:
    """Follow the batch through broadcasting. The last `inner` axes are not broadcast."""
    moved = [at.places[n].shifted(rank - at.rank(n)) for n in positions if n in at.places]
    place = at.agreed(moved)
    own = next(at.shape(n) or [] for n in positions if n in at.places)
    first = next(at.places[n] for n in positions if n in at.places)
    repeated = {}
    for position in positions:
        shape = at.shape(position)
        if position in at.places or not shape or place.axis >= rank - inner:
            continue
        axis = place.axis - (rank - len(shape))
        if axis >= 0 and isinstance(shape[axis], int) and shape[axis] != 1:
            if shape[axis] != own[first.axis]:
                raise Blocked(at.node, "broadcasts along the batch axis")
            repeated[position] = axis
    return at.to(place, repeated)


def _elementwise(at: Arrival) -> list[BatchStep]:
    positions = [position for position, value in enumerate(at.node.inputs) if value is not None]
    if "broadcast" in at.node.attributes:  # before opset 7, the second input was aligned to the first
        return at.to(at.only())
    return _broadcast(at, positions, max(map(at.rank, positions)))


def _matmul(at: Arrival) -> list[BatchStep]:
    right = 3 if at.node.op_type == "QLinearMatMul" else 1
    ranks = at.rank(0), at.rank(right)
    for position, summed in ((0, ranks[0] - 1), (right, max(ranks[1] - 2, 0))):
        if position in at.places and at.places[position].axis == summed:
            raise Blocked(at.node, "sums over the batch axis")
    if ranks[1] == 1:
        return at.to(at.only())
    if ranks[0] == 1:
        return at.to(Place(min(at.places[right].axis, ranks[1] - 2), at.places[right].outer))
    return _broadcast(at, [0, right], max(ranks), inner=2)


def _gemm(at: Arrival) -> list[BatchStep]:
    found = [at.places[2].shifted(2 - at.rank(2))] if 2 in at.places else []
    for position, flag in enumerate(("transA", "transB")):
        if position in at.places:
            if at.places[position].axis ^ at.number(flag, 0) != position:
                raise Blocked(at.node, "sums over the batch axis")
            found.append(Place(position, at.places[position].outer))
    return at.to(at.agreed(found))


def _einsum(at: Arrival) -> list[BatchStep]:
    terms, arrow, result = at.node.attributes["equation"].as_string().replace(" ", "").partition("->")
    if not arrow:
        raise RankUnknown

    def letters(term: str, rank: int) -> list[str]:
        before, dots, after = term.partition("...")
        hidden = rank - len(before) - len(after) if dots else 0
        return [*before, *(str(number) for number in range(hidden, 0, -1)), *after]

    kept = letters(result, len(sizes_of(at.node.outputs[0]) or result))
    found = []
    for position, place in at.places.items():
        letter = letters(terms.split(",")[position], at.rank(position))[place.axis]
        if letter not in kept:
            raise Blocked(at.node, "sums over the batch axis")
        found.append(Place(kept.index(letter), place.outer))
    return at.to(at.agreed(found))


def _batch_first(at: Arrival) -> list[BatchStep]:
    if at.only().axis:
        raise Blocked(at.node, "takes the batch on its first axis, and gets it on another")
    return at.to(at.places[0])


def _grid_sample(at: Arrival) -> list[BatchStep]:
    place = at.agreed(list(at.places.values()))
    if place.axis:
        raise Blocked(at.node, "takes the batch on its first axis, and gets it on another")
    return at.to(place, {position: 0 for position in (0, 1) if position not in at.places})


def _tile(at: Arrival) -> list[BatchStep]:
    place, before, after = at.only(), at.shape(0), sizes_of(at.node.outputs[0])
    own, tiled = (shape[place.axis] if shape else None for shape in (before, after))
    copies = tiled // own if isinstance(own, int) and isinstance(tiled, int) else 1
    return at.to(Place(place.axis, place.outer * copies))


def _transpose(at: Arrival) -> list[BatchStep]:
    given = at.node.attributes.get("perm")
    order = list(given.as_ints() if given else reversed(range(at.rank(0))))
    return at.to(Place(order.index(at.only().axis), at.only().outer))


def _without(at: Arrival, axes: Sequence[int]) -> Place:
    place = at.only()
    return place.shifted(-sum((axis if axis >= 0 else axis + at.rank(0)) < place.axis for axis in axes))


def _squeeze(at: Arrival) -> list[BatchStep]:
    axes = at.axes(1)
    if axes is None:
        axes = [axis for axis in range(at.rank(0)) if (at.shape(0) or [])[axis] == 1]
    at.spare(at.only(), axes)
    return at.to(_without(at, axes))


def _unsqueeze(at: Arrival) -> list[BatchStep]:
    axes, place = at.axes(1) or [], at.only()
    for axis in sorted(axis if axis >= 0 else axis + at.rank(0) + len(axes) for axis in axes):
        if axis <= place.axis:
            place = place.shifted(1)
    return at.to(place)


def _reduce(at: Arrival) -> list[BatchStep]:
    axes = [at.number("axis", 0)] if at.node.op_type.startswith("Arg") else at.axes(1)
    if not axes:
        axes = [] if at.number("noop_with_empty_axes", 0) else [at.only().axis]
    at.spare(at.only(), axes)
    return at.to(at.only() if at.number("keepdims", 1) else _without(at, axes))


def _along(default: int) -> Callable[[Arrival], list[BatchStep]]:
    def rule(at: Arrival) -> list[BatchStep]:
        at.spare(at.only(), [at.number("axis", default)])
        return at.to(at.only())

    return rule


def _from_axis_on(at: Arrival) -> list[BatchStep]:
    is_softmax = at.node.op_type.endswith("max")
    if is_softmax and at.opset >= 13:
        return _along(-1)(at)
    first = at.number("axis", 1 if is_softmax else -1)
    at.spare(at.only(), range(first, 0 if first < 0 else at.only().axis + 1))
    return at.to(at.only())


def _cumulative(at: Arrival) -> list[BatchStep]:
    at.spare(at.only(), at.axes(1) or [])
    return at.to(at.only())


def _slice(at: Arrival) -> list[BatchStep]:
    place = at.only()

    def listed(name: str, position: int) -> list[int] | None:
        values = small_constant(at.given(position))
        if name in at.node.attributes:
            return list(at.node.attributes[name].as_ints())
        return None if values is None else [int(value) for value in values.ravel()]

    starts, ends, steps = listed("starts", 1), listed("ends", 2), listed("steps", 4)
    axes = at.axes(3) or list(range(len(starts or ends or [0])))
    for number, axis in enumerate(axes):
        is_whole = starts and ends and starts[number] == 0 and ends[number] >= 2**31 - 1
        if not is_whole or (steps and steps[number] != 1):
            at.spare(place, [axis])
    return at.to(place)


def _concat(at: Arrival) -> list[BatchStep]:
    place = at.agreed(list(at.places.values()))
    at.spare(place, [at.number("axis", 0)])
    return at.to(place, {n: place.axis for n in range(len(at.node.inputs)) if n not in at.places})


def _stack(at: Arrival) -> list[BatchStep]:
    axis, place = at.number("axis", 0), at.only()
    if axis < 0:
        raise RankUnknown
    if at.number("new_axis", 0):
        return at.to(place.shifted(int(axis <= place.axis)))
    at.spare(place, [axis])
    return at.to(place)


def _expand(at: Arrival) -> list[BatchStep]:
    before, after = at.shape(0), sizes_of(at.node.outputs[0])
    if before is None or after is None:
        raise RankUnknown
    place = at.only().shifted(len(after) - len(before))
    if isinstance(after[place.axis], int) and after[place.axis] != before[at.only().axis]:
        raise Blocked(at.node, "broadcasts along the batch axis")
    return at.to(place)


def _recurrent(at: Arrival) -> list[BatchStep]:
    axis = 0 if at.number("layout", 0) else 1
    # The sequence, its lengths, and the two initial states.
    wanted = {position: 0 if position == 4 else axis for position in (0, 4, 5, 6) if at.given(position) is not None}
    if 0 not in at.places or any(place.axis != wanted.get(position) for position, place in at.places.items()):
        raise Blocked(at.node, f"takes the batch on axis {axis} of its sequence and its states")
    outer = at.places[0].outer
    places = [Place(2 * axis, outer), Place(axis, outer), Place(axis, outer)]
    repeated = {position: Place(wanted[position], outer) for position in wanted if position not in at.places}
    return [BatchStep(places[: len(at.node.outputs)], repeated)]


def _by_shapes(at: Arrival) -> list[BatchStep]:
    """The rule for any other operator: the batch stays on its axis if that axis keeps its size."""
    position, place = next(iter(at.places.items()))
    before = at.shape(position)
    places: list[Place | None] = []
    for output in at.node.outputs:
        after = sizes_of(output)
        if before is None or after is None:
            places.append(place)
        elif place.axis >= len(after):
            places.append(None)
        else:
            is_same = after[place.axis] == before[place.axis] or not isinstance(after[place.axis], int)
            places.append(place if is_same else None)
    return [BatchStep(places)]


RECURRENT = ("RNN", "GRU", "LSTM")
_FAMILIES: dict[str, Callable[[Arrival], list[BatchStep]]] = {
    "Add Sub Mul Div Pow Mod Min Max Sum Mean And Or Xor Equal Less Greater LessOrEqual GreaterOrEqual Where PRelu "
    "BitShift BitwiseAnd BitwiseOr BitwiseXor": _elementwise,
    "MatMul MatMulInteger QLinearMatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Conv ConvTranspose ConvInteger QLinearConv MaxPool AveragePool LpPool GlobalAveragePool GlobalMaxPool LRN "
    "InstanceNormalization GroupNormalization DepthToSpace SpaceToDepth": _batch_first,
    "GridSample": _grid_sample,
    "Tile": _tile,
    "Transpose": _transpose,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "ArgMax ArgMin ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum "
    "ReduceLogSumExp ReduceSumSquare": _reduce,
    "Softmax LogSoftmax Hardmax LayerNormalization RMSNormalization": _from_axis_on,
    "TopK LpNormalization": _along(-1),
    "Split": _along(0),
    "CumSum": _cumulative,
    "Slice": _slice,
    "Gather": lookups.gather,
    "GatherElements ScatterElements Scatter": lookups.elements,
    "GatherND": lookups.gather_nd,
    "ScatterND": lookups.scatter_nd,
    "Concat": _concat,
    "ConcatFromSequence": _stack,
    "Expand": _expand,
    "Reshape Flatten": _reshaped,
    " ".join(RECURRENT): _recurrent,
}
_KEEPING_THE_AXIS = (
    _elementwise,
    _matmul,
    _from_axis_on,
    _concat,
    lookups.elements,
    lookups.scatter_nd,
)
_RULES = {op: rule for family, rule in _FAMILIES.items() for op in family.split()}


def steps(at: Arrival) -> list[BatchStep]:
    """List the ways for the batch to pass through the node, the likeliest first. Raises `Blocked` if there is none."""
    rule = _RULES.get(at.node.op_type, _by_shapes) if at.node.domain in ("", "ai.onnx") else _by_shapes
    try:
        return rule(at)
    except RankUnknown:
        return _by_shapes(at) if rule in _KEEPING_THE_AXIS else at.to(None)

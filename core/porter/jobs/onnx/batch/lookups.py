"""Batch rules for the operators that take indices. `x[arange(batch), i]` is exported with a constant arange."""

from porter.jobs.onnx.batch.steps import Arrival, BatchStep, Blocked, Lookup, RankUnknown
from porter.jobs.onnx.edited_graph import Place

# The rewritten indices need Range.
_FIRST_OPSET = 11


def _axis(at: Arrival) -> int:
    axis = at.number("axis", 0)
    return axis if axis >= 0 else axis + at.rank(0)


def _lookups(at: Arrival, place: Place, coordinates: int = 0) -> list[Lookup]:
    """For indices into the data's batch axis, list each axis of the indices that could become the batch."""
    length, shape = (at.shape(0) or [None] * (place.axis + 1))[place.axis], at.shape(1) or []
    axes = [axis for axis, size in enumerate(shape[:-1] if coordinates else shape) if size == 1]
    if 1 in at.places:
        axes = [axis for axis in axes if Place(axis) == at.places[1]]
    if not axes or not isinstance(length, int) or at.size != 1 or place.outer != 1 or at.opset < _FIRST_OPSET:
        raise Blocked(at.node, "works along the batch axis")
    return [Lookup(axis, length, [int(number == place.axis) for number in range(coordinates)]) for axis in axes]


def gather(at: Arrival) -> list[BatchStep]:
    axis = _axis(at)
    if 0 not in at.places:
        return at.to(at.places[1].shifted(axis))
    place = at.places[0]
    if place.axis == axis:
        return [BatchStep([Place(axis + lookup.axis)], lookup=lookup) for lookup in _lookups(at, place)]
    if 1 in at.places:
        raise Blocked(at.node, "looks up one sample's indices in every sample")
    return at.to(place.shifted(at.rank(1) - 1 if place.axis > axis else 0))


def elements(at: Arrival) -> list[BatchStep]:
    place = at.agreed(list(at.places.values()))
    if place.axis != _axis(at):
        return at.to(
            place, {position: place.axis for position in range(len(at.node.inputs)) if position not in at.places}
        )
    if 0 in at.places or at.node.op_type != "GatherElements":
        raise Blocked(at.node, "works along the batch axis")
    return at.to(place)


def _coordinates(at: Arrival) -> int:
    count = (at.shape(1) or [None])[-1]
    if not isinstance(count, int):
        raise RankUnknown
    if 1 in at.places and at.places[1].axis == at.rank(1) - 1:
        raise Blocked(at.node, "takes its coordinates from different samples")
    return count


def gather_nd(at: Arrival) -> list[BatchStep]:
    shared = at.number("batch_dims", 0)
    if any(place.axis < shared for place in at.places.values()):
        place = at.agreed(list(at.places.values()))
        return at.to(place, {position: place.axis for position in (0, 1) if position not in at.places})
    coordinates = _coordinates(at)
    if 0 not in at.places:
        return at.to(at.places[1])
    place = at.places[0]
    if place.axis < coordinates and not shared:
        return [BatchStep([Place(lookup.axis)], lookup=lookup) for lookup in _lookups(at, place, coordinates)]
    if 1 in at.places or place.axis < shared + coordinates:
        raise Blocked(at.node, "looks up one sample's indices in every sample")
    return at.to(place.shifted(at.rank(1) - 1 - shared - coordinates))


def scatter_nd(at: Arrival) -> list[BatchStep]:
    coordinates = _coordinates(at)
    # The updates' axes are those of the indices except the last, then the data's axes that are not indexed.
    shift = at.rank(1) - 1 - coordinates
    updates = at.places.get(2)
    place = at.places.get(0) or (updates.shifted(-shift) if updates and updates.axis >= at.rank(1) - 1 else Place(0))
    repeated = {} if 0 in at.places else {0: place}
    if place.axis >= coordinates:
        if 1 in at.places or updates not in (None, place.shifted(shift)):
            raise Blocked(at.node, "writes one sample's values into every sample")
        return [BatchStep([place], repeated if updates else repeated | {2: place.shifted(shift)})]
    found = [
        BatchStep([place], repeated if updates else repeated | {2: Place(lookup.axis)}, lookup=lookup)
        for lookup in _lookups(at, place, coordinates)
        if updates in (None, Place(lookup.axis))
    ]
    if not found:
        raise Blocked(at.node, "writes one sample's values into every sample")
    return found

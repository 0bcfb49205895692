"""Give a model another batch size, in its inputs and wherever the exporter hard-coded the old one."""

import onnx_ir as ir

from porter.jobs.onnx import computed_shapes, edits, storage
from porter.jobs.onnx.batch import axes, bodies, search
from porter.jobs.onnx.batch.rewriter import BatchRewriter
from porter.jobs.onnx.batch.search import Flow
from porter.jobs.onnx.edited_graph import EditedGraph, Place
from porter.jobs.onnx.sizes import sizes_of
from porter.support.errors import PorterError


def batch(draft: EditedGraph, edit: edits.Batch) -> None:
    if not any(value.shape for value in draft.inputs()):
        raise PorterError("cannot set the batch size: no input has a first axis.")
    if _has_size(draft, edit.size):
        return
    draft.prune()
    if draft.changed or draft.preprocessing or draft.rebatched:
        storage.refresh_shapes(draft.model, draft.moving(), rebatched=draft.rebatched)
    free = _free_axes(draft)
    flow = None
    if not free:
        known = computed_shapes.complete_shapes(draft)
        flow = search.follow(draft, known)
        draft.forks = [node for node in (flow.steps if flow else ()) if len(bodies.followed(node, known)) > 1]
    if flow is None:
        places = free
    else:
        places = {value: place for value, place in flow.places.items() if place and value.graph is draft.graph}
        places |= _lost_outputs(draft, flow)
        BatchRewriter(draft, flow, edit.size).run()
    for value in dict.fromkeys([*draft.inputs(), *draft.graph.outputs]):
        if value in places and (shape := sizes_of(value)):
            axis = places[value].axis
            shape[axis] = _resized(shape[axis], flow.size, edit.size) if flow else edit.size
            value.shape = ir.Shape(shape)
    if not draft.rebatched:
        draft.old_batch = flow.size if flow else None
        draft.batch_places = {draft.origin(value): place for value, place in places.items()}
    draft.rebatched = True
    draft.prune()


def _resized(size: int | str | None, old: int, new: int | str) -> int | str | None:
    if not isinstance(size, int):
        return new
    if isinstance(new, int):
        return size // old * new
    return new if size == old else f"{size // old}*{new}"


def _has_size(draft: EditedGraph, size: int | str) -> bool:
    """Whether the model has this batch size already. Say no if an input's first axis may be time instead."""
    if isinstance(size, str) or any(node.op_type in axes.RECURRENT for node in draft.graph):
        return False
    if any(map(search.may_be_time_major, draft.inputs())):
        return False
    return all(value.shape[0] == size for value in draft.inputs() if value.shape)


def _free_axes(draft: EditedGraph) -> dict[ir.Value, Place]:
    """Find the batch axes of a model whose batch is already dynamic, by their name. Empty if the batch is fixed."""
    shapes = {value: shape for value in [*draft.inputs(), *draft.graph.outputs] if (shape := sizes_of(value))}
    inputs = sorted((value for value in draft.inputs() if value in shapes), key=lambda value: -len(shapes[value]))
    lead, axis = inputs[0], 0
    if draft.rebatched and (known := [value for value in inputs if draft.origin(value) in draft.batch_places]):
        lead, axis = known[0], draft.batch_places[draft.origin(known[0])].axis
    elif any(node.op_type in axes.RECURRENT and node.inputs[0] in inputs for node in draft.graph):
        node = next(node for node in draft.graph if node.op_type in axes.RECURRENT and node.inputs[0] in inputs)
        lead = next(value for value in inputs if value is node.inputs[0])
        axis = 0 if node.attributes.get_int("layout") else 1
    elif _is_fixed(shapes[lead][0]):
        # A state may have more axes than the signal, and share the name of its first.
        lead = next((value for value in inputs if _is_shared(shapes[value][0], shapes[lead])), lead)
    name = shapes[lead][axis]
    if _is_fixed(name):
        return {}
    places = {}
    for value, shape in shapes.items():
        if isinstance(name, str) and name in shape:
            places[value] = Place(shape.index(name))
        elif not _is_fixed(shape[0]) and (value in inputs or shape[0] == name):
            places[value] = Place(axis if value is lead else 0)
    return places | {lead: Place(axis)}


def _is_fixed(size: int | str | None) -> bool:
    return isinstance(size, int) and size > 0


def _is_shared(size: int | str | None, shape: list[int | str | None]) -> bool:
    return isinstance(size, str) and size in shape


def _lost_outputs(draft: EditedGraph, flow: Flow) -> dict[ir.Value, Place]:
    """Assume that the batch is the first axis of the outputs where it could not be followed. The proof checks that."""
    places = {}
    for value in draft.graph.outputs:
        if value in flow.places and flow.places[value] is None:
            shape = sizes_of(value)
            if shape == [] or (shape and isinstance(shape[0], int) and shape[0] != flow.size):
                raise PorterError(
                    f"cannot tell which axis of {value.name} has the batch. "
                    "Cut the graph before it, or export the model again with a dynamic batch."
                )
            if shape and shape[0] == flow.size:
                places[value] = Place(0)
    return places

"""How the batch enters and leaves the bodies of If, Loop and Scan."""

from collections.abc import Mapping

import onnx_ir as ir

from porter.jobs.onnx.batch.steps import BatchStep, Blocked
from porter.jobs.onnx.edited_graph import Place, bodies
from porter.jobs.onnx.sizes import measured_for, sizes_of
from porter.support.arrays import Array

#: Where each tensor has its batch. One with no batch is absent, and one whose batch axis is unknown has None.
Places = Mapping[ir.Value, Place | None]


def followed(node: ir.Node, known: Mapping[ir.Value, Array]) -> list[ir.Graph]:
    """List the node's bodies that can run. `known` holds the values that follow from constants and shapes."""
    if node.domain not in ("", "ai.onnx") or node.op_type not in ("If", "Loop", "Scan"):
        return []
    if node.op_type == "If" and (condition := node.inputs[0]) is not None and condition in known:
        return [node.attributes["then_branch" if known[condition].all() else "else_branch"].as_graph()]
    # Before opset 9, Scan had a batch axis of its own, and one more input for it.
    return [body for body in bodies(node) if node.op_type != "Scan" or len(body.inputs) == len(node.inputs)]


def _states(loop: ir.Node) -> range:
    """Return the positions of the loop-carried inputs, which are the same in the body."""
    if loop.op_type == "Loop":
        return range(2, len(loop.inputs))
    return range(len(loop.inputs) - loop.attributes["num_scan_inputs"].as_int())


def _scan_axis(loop: ir.Node, attribute: str, number: int, whole: ir.Value) -> int | None:
    axis = loop.attributes[attribute].as_ints()[number] if attribute in loop.attributes else 0
    shape = sizes_of(whole)
    return axis if axis >= 0 else axis + len(shape) if shape else None


def entering(loop: ir.Node, position: int, places: Places, size: int) -> list[BatchStep | None]:
    """List the ways for one of the body's inputs to have the batch, the likeliest first."""
    given, states = loop.inputs[position], _states(loop)
    if given is None or position < states.start:
        return [None]
    if given not in places:
        # A constant initial state may gain the batch in the first iteration.
        axes = [axis for axis, length in enumerate(sizes_of(given) or []) if length == size and position in states]
        return [None, *(BatchStep([Place(axis)]) for axis in axes)]
    place = places[given]
    if place is None or position in states:
        return [BatchStep([place])]
    axis = _scan_axis(loop, "scan_input_axes", position - states.stop, given)
    if axis == place.axis:
        raise Blocked(loop, "works along the batch axis")
    return [BatchStep([None if axis is None else place.shifted(-int(axis < place.axis))])]


def leaving(node: ir.Node, running: list[ir.Graph], places: Places) -> BatchStep:
    conditions = node.inputs[:1] if node.op_type == "If" else []
    if node.op_type == "Loop":
        conditions = [*node.inputs[:2], running[0].outputs[0]]
    if any(value in places for value in conditions if value is not None):
        raise Blocked(node, "takes its condition from the samples, and would apply one to them all")
    return _leaving_if(node, running, places) if node.op_type == "If" else _leaving_loop(node, running[0], places)


def _leaving_if(node: ir.Node, running: list[ir.Graph], places: Places) -> BatchStep:
    found, unbatched = [], []
    for position in range(len(node.outputs)):
        results = [branch.outputs[position] for branch in running]
        reached = {places[result] for result in results if result in places}
        if not reached:
            unbatched.append(position)
        for result in results:
            if reached and result not in places and result.shape is not None and not measured_for(result):
                raise Blocked(node, f"gives {result.name} in one branch, which does not depend on the batch")
        ranks = {len(sizes_of(result) or ()) for result in results}
        if len(reached - {None}) > 1 and len(ranks) == 1 and 0 not in ranks:
            raise Blocked(node, "has the batch on different axes in its branches")
        found.append(reached.pop() if len(reached) == 1 else None)
    return BatchStep(found, unbatched=unbatched)


def _leaving_loop(loop: ir.Node, body: ir.Graph, places: Places) -> BatchStep:
    states, results = _states(loop), body.outputs[int(loop.op_type == "Loop") :]
    found, repeated = [places.get(result) for result in results], {}
    for position, result in zip(states, results, strict=False):
        start, state = loop.inputs[position], body.inputs[position]
        before, after = places.get(state), places.get(result)
        is_gained = after is not None and state not in places and sizes_of(start) is not None
        if is_gained or (before and after and before != after):
            raise Blocked(loop, f"does not keep the batch of {state.name} on the same axis in every iteration")
        if before and start not in places:
            repeated[position] = before
    for position in range(len(states), len(loop.outputs)):
        axis = _scan_axis(loop, "scan_output_axes", position - len(states), loop.outputs[position])
        place = found[position]
        found[position] = None if place is None or axis is None else place.shifted(int(axis <= place.axis))
    return BatchStep(found, repeated, [position for position, result in enumerate(results) if result not in places])

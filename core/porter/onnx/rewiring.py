"""Rename, remove, cut and rebatch."""

import onnx_ir as ir

from porter.onnx import edits
from porter.onnx.draft import Draft, label
from porter.support.errors import PorterError, some, unknown


def rename(draft: Draft, edit: edits.Rename) -> None:
    value = draft.tensor(edit.tensor)
    for other in [one for one in draft.values() if one.name == edit.to and one is not value]:
        if other.graph in (draft.graph, value.graph):
            raise PorterError(f"cannot rename {edit.tensor}: there already is a tensor {edit.to}. Choose another name.")
        # A body's names are its own business, but this one would capture the renamed tensor.
        other.name = draft.fresh(edit.to)
    value.name = edit.to


def hand_over(draft: Draft, old: ir.Value, new: ir.Value, spare: ir.Node | None = None) -> None:
    """Make every reader of `old` but `spare` read `new`. A graph's output keeps its public name."""
    for reader, position in list(old.uses()):
        if reader is not spare:
            reader.replace_input_with(position, new)
    graph = old.graph
    if graph is None or not old.is_graph_output():
        return
    name, old.name = old.name, draft.fresh(f"{old.name}_before")
    if new.producer() is None or new.is_graph_output() or new.graph is not graph:
        new = draft.add(graph, "Identity", [new], "bridge")
        draft.changed.add(new)
    new.name, new.doc_string = name, old.doc_string
    new.type, new.shape = new.type or old.type, new.shape or old.shape
    draft.stand_ins[new] = draft.stand_ins.get(old) or draft.origins.get(old, "")
    for position, output in enumerate(graph.outputs):
        if output is old:
            graph.outputs[position] = new


def remove(draft: Draft, edit: edits.Remove) -> None:
    node = draft.node(edit.node)
    variable = draft.downstream(set(draft.inputs()))
    given = [value for value in dict.fromkeys(node.inputs) if value]
    fed = [value for value in given if value in variable] or [
        one for one in given if ir.convenience.get_const_tensor(one) is None
    ]
    if edit.keep:
        fed = [value for value in given if value.name == edit.keep]
        if not fed:
            raise unknown(f"input of {label(node)}:", edit.keep, [value.name or "" for value in given])
    fed = fed or given[:1]
    if len(fed) != 1:
        names = some([value.name or "" for value in fed]) or "nothing"
        raise PorterError(f"cannot bridge over {label(node)}: it reads {names}. In a recipe, name one with `keep`.")
    if read := [value.name or "" for value in node.outputs[1:] if value.uses() or value.is_graph_output()]:
        raise PorterError(f"cannot bridge over {label(node)}: its other output {some(read)} is in use.")
    old = node.outputs[0]
    draft.changed |= {value for reader, _ in old.uses() for value in reader.outputs}
    if node.graph is not None and node.graph is not draft.graph:
        draft.changed.update(node.graph.outputs, fed if old.is_graph_output() and fed[0].graph is node.graph else ())
    hand_over(draft, old, fed[0])


def cut(draft: Draft, edit: edits.Cut) -> None:
    values = list(dict.fromkeys(map(draft.tensor, edit.tensor)))
    for value in values:
        if value.graph is not draft.graph or value.producer() is None:
            raise PorterError(
                f"cannot cut at {value.name}: no node of the main graph computes it. Name a later tensor."
            )
    draft.graph.outputs[:] = values


def batch(draft: Draft, edit: edits.Batch) -> None:
    shaped = [(value, value.shape) for value in draft.inputs() if value.shape]
    if not shaped:
        raise PorterError("cannot set the batch size: no input has a first axis.")
    # The input with the most axes tells the batch. One with another first axis is not batched.
    old = max(shaped, key=lambda one: len(one[1]))[1][0]
    batched = {
        value for value, shape in shaped if shape[0] == old or not (isinstance(old, int) or isinstance(shape[0], int))
    }
    variable = draft.downstream(batched)
    if isinstance(old, int):
        for node in draft.graph:
            if node.op_type == "Reshape" and node.inputs[0] in variable and len(node.inputs) > 1:
                _free_first_axis(draft, node, old)
    for value in [*batched, *draft.graph.outputs]:
        if value.shape and (value in batched or (value in variable and value.shape[0] == old)):
            value.shape = ir.Shape([edit.size, *value.shape[1:]])
    draft.rebatched = True


def _free_first_axis(draft: Draft, reshape: ir.Node, old: int) -> None:
    """Exporters write the batch size into the shapes of their Reshapes."""
    data, target = reshape.inputs[:2]
    tensor = ir.convenience.get_const_tensor(target) if target else None
    if data is None or tensor is None or not tensor.size or (sizes := tensor.numpy().copy())[0] <= 0 or sizes[0] % old:
        return
    if -1 not in sizes:
        sizes[0] = -1
    elif sizes[0] == old and (not data.shape or data.shape[0] == old):
        sizes[0] = 0  # as the input has it
        reshape.attributes.pop("allowzero", None)
    reshape.replace_input_with(1, draft.constant(f"{reshape.outputs[0].name}_shape", sizes))

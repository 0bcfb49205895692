"""The edits that rename a tensor, remove a node and cut the graph."""

import onnx_ir as ir

from porter.jobs.onnx import edits
from porter.jobs.onnx.edited_graph import EditedGraph, label
from porter.support.errors import PorterError, some, unknown


def rename(draft: EditedGraph, edit: edits.Rename) -> None:
    value = draft.tensor(edit.tensor)
    for other in [tensor for tensor in draft.tensors_named(edit.to) if tensor is not value]:
        if other.graph in (draft.graph, value.graph):
            raise PorterError(f"cannot rename {edit.tensor}: there already is a tensor {edit.to}. Choose another name.")
        # A body's tensor of that name would shadow the renamed one, so rename it too.
        draft.set_name(other, draft.fresh(edit.to))
    draft.set_name(value, edit.to)


def hand_over(draft: EditedGraph, old: ir.Value, new: ir.Value, spare: ir.Node | None = None) -> None:
    """Make every reader of `old` but `spare` read `new`. A graph's output keeps its public name."""
    for reader, position in list(old.uses()):
        if reader is not spare:
            reader.replace_input_with(position, new)
    graph = old.graph
    if graph is None or not old.is_graph_output():
        return
    name = old.name
    draft.set_name(old, draft.fresh(f"{name}_before"))
    if new.producer() is None or new.is_graph_output() or new.graph is not graph:
        new = draft.add(graph, "Identity", [new], "bridge")
        draft.changed.add(new)
    draft.set_name(new, name)
    new.doc_string = old.doc_string
    new.type, new.shape = new.type or old.type, new.shape or old.shape
    draft.stand_ins[new] = draft.stand_ins.get(old) or draft.origins.get(old, "")
    for position, output in enumerate(graph.outputs):
        if output is old:
            graph.outputs[position] = new


def remove(draft: EditedGraph, edit: edits.Remove) -> None:
    node = draft.node(edit.node)
    given = [value for value in dict.fromkeys(node.inputs) if value]
    fed = [value for value in given if not value.is_initializer() and ir.convenience.get_const_tensor(value) is None]
    if len(fed) > 1 and not edit.keep:
        variable = draft.downstream(set(draft.inputs()))
        fed = [value for value in fed if value in variable] or fed
    if edit.keep:
        fed = [value for value in given if value.name == edit.keep]
        if not fed:
            raise unknown(f"input of {label(node)}:", edit.keep, [value.name or "" for value in given])
    fed = fed or given[:1]
    if len(fed) != 1:
        names = some([value.name or "" for value in fed]) or "nothing"
        raise PorterError(f"cannot remove {label(node)}: it reads {names}. In a recipe, name one with `keep`.")
    if read := [value.name or "" for value in node.outputs[1:] if value.uses() or value.is_graph_output()]:
        raise PorterError(f"cannot remove {label(node)}: its other output {some(read)} is in use.")
    old = node.outputs[0]
    draft.changed |= {value for reader, _ in old.uses() for value in reader.outputs}
    if node.graph is not None and node.graph is not draft.graph:
        draft.changed.update(node.graph.outputs, fed if old.is_graph_output() and fed[0].graph is node.graph else ())
    hand_over(draft, old, fed[0])
    draft.discard(old)


def cut(draft: EditedGraph, edit: edits.Cut) -> None:
    values = list(dict.fromkeys(map(draft.tensor, edit.tensor)))
    for value in values:
        if value.graph is not draft.graph or value.producer() is None:
            raise PorterError(
                f"cannot cut at {value.name}: no node of the main graph computes it. Name a later tensor."
            )
    draft.graph.outputs[:] = values
    draft.prune()

"""The ways to read an ONNX file: for any batch, and exactly as it is."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext

import onnx

from porter.frameworks.onnx.lowering.nodes import dtype_name
from porter.frameworks.onnx.lowering.paths import AuthorsModules
from porter.frameworks.onnx.lowering.reader import GraphFile, Scope, versions_in
from porter.frameworks.onnx.runner import OnnxRunner
from porter.frameworks.onnx.session import Session
from porter.network.builder import Builder
from porter.network.reading import Needs, Reading, for_any_batch_first
from porter.network.sizes import Free
from porter.network.steps import Edge, Network, Sizes, pruned
from porter.running.rounding import Expansion
from porter.support.errors import PorterError


def readings(runner: OnnxRunner, needs: Needs) -> Iterator[Reading]:
    expansion = runner.expansion(None)
    with expansion.applied() if expansion else nullcontext():
        session = runner.session
    shapes = [_shape(session, place, name, needs) for place, name in enumerate(session.inputs)]
    is_widened = not expansion and runner.widen_last_sigmoids()
    rebuilt = "the source's own model, with its last sigmoid in float64" if is_widened else ""
    for reading in for_any_batch_first(shapes, lambda batch: _reading(session, shapes, needs, batch, expansion)):
        reading.oracle, reading.expansion, reading.rebuilt = runner, expansion, rebuilt
        yield reading


def _shape(session: Session, place: int, name: str, needs: Needs) -> Sizes:
    declared, example = session.inputs[name], needs.example
    if not declared.elem_type or declared.elem_type == onnx.TensorProto.STRING:
        raise PorterError(f"the input {name} of {session.path} is no tensor of numbers. Export the part after it.")
    if declared.HasField("shape"):
        return tuple(size.dim_value if size.dim_value > 0 else None for size in declared.shape.dim)
    given = example.get(name) if isinstance(example, Mapping) else (example or ())[place : place + 1]
    if given is None or not len(given):
        raise PorterError(f"{session.path} does not say what shape {name} has. Give a sample of it with --input.")
    return (None, *(given if isinstance(example, Mapping) else given[0]).shape[1:])  # type: ignore[union-attr]


def _reading(
    session: Session, shapes: Sequence[Sizes], needs: Needs, batch: Free | None, expansion: Expansion | None
) -> Reading:
    model, graph, modules = session.model, Builder(needs, batch), AuthorsModules(session.model)
    given = {}
    for (name, declared), shape in zip(session.inputs.items(), shapes, strict=True):
        edge = Edge((batch, *shape[1:]) if batch else shape, dtype_name(declared.elem_type), name, label=name)
        given[name] = graph.given(edge)
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    file = GraphFile(session.folder, functions, modules, expansion)
    outputs = Scope(file, graph, dict(given), versions_in(model)).read_graph(model.graph)
    if sequences := [name for name, item in zip(session.outputs, outputs, strict=True) if not isinstance(item, Edge)]:
        raise PorterError(f"the output {sequences[0]} of {session.path} is no tensor. Export the model without it.")
    network = Network(modules.root, list(given.values()), outputs, pruned(graph.steps, outputs))
    network.is_frozen, network.has_paths = True, modules.are_known
    return Reading(
        network,
        [edge.shape for edge in network.inputs],
        places=range(len(outputs)),
        output_names=session.outputs,
        axis_names=[[size.dim_param for size in declared.shape.dim] for declared in session.inputs.values()],
        named=True,
        assumptions=list(dict.fromkeys(graph.assumptions)),
        keeps_layout=True,
    )

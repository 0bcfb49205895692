"""Choose a graph's inputs and outputs, and cut it there."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from porter.frameworks.framework import Opening
from porter.frameworks.tf_graph import nodes as graphs
from porter.frameworks.tf_graph.nodes import GraphError, Node, Nodes, full_name, node_of, short_name, split
from porter.support.errors import nearest, some

_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_PIPELINE = re.compile(r"IteratorGetNext(Sync)?|QueueDequeue\w*")
_TRAINING = re.compile(r"(Resource)?(Sparse)?Apply\w+|\w+Grad(V\d)?|\w+BackpropFilter|\w+CrossEntropyWithLogits")
_GRADIENT_SCOPE = re.compile(r"(^|/)gradients(_\d+)?/")
_NO_RESULT = re.compile(r"Assign\w*|\w*Scatter(Add|Sub|Update)|\w*Apply\w+|\w*Summary(V2)?|Assert|NoOp")
_USUAL_ENDS = ("Softmax", "Sigmoid", "BiasAdd", "MatMul")
# The names that TensorFlow gives to the members of a tuple.
_NUMBERED = re.compile(r"(?:output|Identity)(?:_(\d+))?")
# Placeholders that only choose between training and inference: type, name, and the value for inference.
_SWITCHES = (
    ("bool", re.compile(r"(is_?|in_?|phase_)?train(ing|able)?(_?(phase|mode|flag))?|(keras_)?learning_phase"), False),
    ("bool", re.compile(r"is_?(test(ing)?|inference|eval)"), True),
    ("float", re.compile(r"(\w+_)?p?keep(_?(prob|probability|rate))?"), 1.0),
    ("float", re.compile(r"drop(out)?_?rate"), 0.0),
)


@dataclass(frozen=True)
class Ends:
    #: Each maps a name to its tensor, in order.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    #: Whether the outputs are told apart by their names, and not by their order.
    named: bool
    #: What else the file offers, and was not taken.
    choices: Sequence[str] = ()


def cut(nodes: dict[str, Node], signature: Any, opening: Opening, *, frozen: bool) -> Ends:
    """Choose the inputs and outputs. In `nodes`, each start becomes a placeholder and each training flag a constant."""
    declared_inputs = _declared(signature.inputs) if signature else {}
    declared_outputs = _declared(signature.outputs) if signature else {}
    starts: dict[str, str] = {}
    for name, _, value in (start.partition("=") for start in opening.start):
        tensor = _tensor(nodes, declared_inputs.get(name, name))
        if value:
            _set_constant(nodes, tensor, _parsed(name, value))
        else:
            starts[short_name(name)] = _as_placeholder(nodes, tensor)
    _set_switches(nodes, {tensor: name for name, tensor in declared_inputs.items()}, set(starts.values()))

    outputs = {short_name(name): _tensor(nodes, declared_outputs.get(name, name)) for name in opening.end}
    outputs = outputs or declared_outputs or _guess_outputs(nodes, list(starts.values()), frozen)
    numbers = {name: int(found[1] or 0) for name in outputs if (found := _NUMBERED.fullmatch(name))}
    is_tuple = not opening.end and len(numbers) == len(outputs)
    if is_tuple:
        outputs = {name: outputs[name] for name in sorted(numbers, key=numbers.__getitem__)}
    inputs = _inputs(nodes, starts, declared_inputs, list(outputs.values()))
    for name, tensor in inputs.items():
        if not _holds_numbers(nodes, tensor):
            raise GraphError(f"its input {name} does not take numbers. Name a later tensor with --start.")
    outputs = {name: tensor for name, tensor in outputs.items() if _holds_numbers(nodes, tensor)}
    if not outputs:
        raise GraphError("none of its outputs holds numbers. Name an earlier tensor with --end.")
    fixed = _optional_inputs(nodes, inputs, list(outputs.values()))
    return Ends(inputs, outputs, named=not (is_tuple or opening.end), choices=fixed)


def _optional_inputs(nodes: Nodes, inputs: Mapping[str, str], ends: Sequence[str]) -> list[str]:
    """Say which placeholders were left at their defaults."""
    optional = [name for name in graphs.upstream(nodes, ends) if nodes[name].op == "PlaceholderWithDefault"]
    return [
        f"the optional input {name} keeps its default; to make it an argument, give --start {shlex.quote(name)}"
        for name in optional
        if f"{name}:0" not in inputs.values() and _holds_numbers(nodes, f"{name}:0")
    ]


def _declared(tensors: Mapping[str, Any]) -> dict[str, str]:
    if sparse := [key for key in tensors if not tensors[key].name]:
        raise GraphError(f"its signature's {some(sparse)} is sparse or ragged. Export it with dense tensors.")
    return {key: full_name(tensors[key].name) for key in sorted(tensors)}


def _tensor(nodes: Nodes, given: str) -> str:
    name, _, index = given.partition(":")
    if name not in nodes:
        close = [known for known in nodes if known.endswith(f"/{name}")] or nearest(name, nodes)
        advice = f"Did you mean {some(close, 3)}?" if close else f"It has {some(list(nodes), 8)}."
        raise GraphError(f"it has no tensor {given}. {advice}")
    count = len(graphs.output_types(nodes[name]))
    if index not in ("", *map(str, range(count))) or not count:
        raise GraphError(f"{given} is not a tensor: {name} ({nodes[name].op}) has {count} outputs. Name another.")
    return full_name(given)


def _dtype(nodes: Nodes, tensor: str) -> Any:
    name, index = split(tensor)
    return tf.as_dtype(graphs.output_types(nodes[name])[index]).base_dtype


def _holds_numbers(nodes: Nodes, tensor: str) -> bool:
    if graphs.definition(nodes[node_of(tensor)].op) is None:
        return True  # the guard has a better message for it
    dtype = _dtype(nodes, tensor)
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool or dtype.is_complex)


def _rank(node: Node) -> int | None:
    if "shape" not in node.attr or node.attr["shape"].shape.unknown_rank:
        return None
    return len(node.attr["shape"].shape.dim)


def _replace(nodes: dict[str, Node], tensor: str, new: Node) -> str:
    """Replace a tensor with a node that has no inputs, and return that node's output."""
    name, index = split(tensor)
    if len(graphs.output_types(nodes[name])) == 1:
        new.name = name
    else:
        new.name = f"{name}/output_{index}"
        for node in nodes.values():
            node.input[:] = [new.name if given in (tensor, short_name(tensor)) else given for given in node.input]
    nodes[new.name] = new
    return f"{new.name}:0"


def _as_placeholder(nodes: dict[str, Node], tensor: str) -> str:
    if nodes[node_of(tensor)].op in _PLACEHOLDERS:
        return tensor
    node = NodeDef(op="Placeholder")
    node.attr["dtype"].type = _dtype(nodes, tensor).as_datatype_enum
    return _replace(nodes, tensor, node)


def _parsed(name: str, value: str) -> float:
    try:
        return float({"true": "1", "false": "0"}.get(value.lower(), value))
    except ValueError:
        raise GraphError(f"--start {name}={value} needs a number, true or false after the =.") from None


def _set_constant(nodes: dict[str, Node], tensor: str, value: float) -> None:
    dtype, node = _dtype(nodes, tensor), NodeDef(op="Const")
    node.attr["dtype"].type = dtype.as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(dtype.as_numpy_dtype(value), dtype))
    _replace(nodes, tensor, node)


def _set_switches(nodes: dict[str, Node], keys: Mapping[str, str], starts: set[str]) -> None:
    """Fix the training flags and dropout rates to their inference values. `keys` maps tensors to signature names."""
    for name, node in list(nodes.items()):
        tensor = f"{name}:0"
        if node.op not in (*_PLACEHOLDERS, "PlaceholderWithDefault") or _rank(node) or tensor in starts:
            continue
        word = re.sub(r"(_(ph|pl|placeholder))?(_\d+)?$", "", keys.get(tensor, name).rpartition("/")[2].lower())
        for kind, pattern, value in _SWITCHES:
            if _dtype(nodes, tensor).name.startswith(kind) and pattern.fullmatch(word):
                _set_constant(nodes, tensor, value)


def _placeholders(nodes: Nodes, among: Sequence[str]) -> list[str]:
    """List the placeholders' tensors. Those with a default value count only if there are no others."""
    found = [name for name in among if nodes[name].op in _PLACEHOLDERS]
    found = found or [name for name in among if nodes[name].op == "PlaceholderWithDefault" and _rank(nodes[name]) != 0]
    return [f"{name}:0" for name in found]


def _pipelines(nodes: Nodes, among: Sequence[str]) -> list[str]:
    ends = [nodes[name] for name in among if _PIPELINE.fullmatch(nodes[name].op)]
    return [f"{node.name}:{index}" for node in ends for index in range(len(graphs.output_types(node)))]


def _guess_outputs(nodes: Nodes, starts: Sequence[str], frozen: bool) -> dict[str, str]:
    """Guess the outputs. A frozen graph ends in them, but any other also has losses, metrics and leftovers."""
    starts = starts or [*_placeholders(nodes, list(nodes)), *_pipelines(nodes, list(nodes))]
    reached, readers = graphs.downstream(nodes, starts), graphs.consumers(nodes)
    awaited = {node_of(tensor) for node in nodes.values() for tensor in node.input if tensor.startswith("^")}
    forward = {
        name for name in reached if not _GRADIENT_SCOPE.search(name) and not _NO_RESULT.fullmatch(nodes[name].op)
    }
    last = [
        name
        for name in nodes
        if name in forward and name not in awaited and nodes[name].input and not reached & {*readers[name]}
    ]
    trains = any(_TRAINING.fullmatch(node.op) for node in nodes.values())
    if last and (frozen or (len(last) == 1 and not trains)):
        return {short_name(tensor): tensor for name in last for tensor in _results(nodes[name])}
    if not starts:
        raise GraphError("it has no placeholder. Name its inputs with --start, and its outputs with --end.")
    # Suggest the last tensors that depend on the first input alone, before the labels come in.
    first = graphs.downstream(nodes, starts[:1]) & forward - graphs.downstream(nodes, starts[1:])
    before_labels = [name for name in nodes if name in first and not first & {*readers[name]}]
    layers = [name for name in nodes if name in first and nodes[name].op in _USUAL_ENDS]
    candidates = list(dict.fromkeys([*before_labels, *layers[::-1][:3], *last]))
    raise GraphError(f"it does not say which tensors are its outputs. Name them with --end: {some(candidates, 12)}")


def _results(node: Node) -> list[str]:
    count = 1 if node.op.startswith("FusedBatchNorm") or node.op == "Merge" else len(graphs.output_types(node))
    return [f"{node.name}:{index}" for index in range(max(count, 1))]


def _inputs(
    nodes: Nodes, starts: Mapping[str, str], declared: Mapping[str, str], ends: Sequence[str]
) -> dict[str, str]:
    needed = set(graphs.upstream(nodes, ends))
    in_order = [name for name in nodes if name in needed]
    if idle := [name for name, tensor in starts.items() if node_of(tensor) not in needed]:
        raise GraphError(f"its outputs do not depend on {some(idle)}. Correct --start or --end.")
    if piped := _pipelines(nodes, in_order):
        raise GraphError(
            f"it reads an input pipeline, which porter does not run. Cut that off with --start: {some(piped, 8)}"
        )
    inputs = dict(starts)
    for name, tensor in declared.items():
        # An input that a whole signature ignores is still one of its inputs.
        wanted = node_of(tensor) in needed or not starts
        if wanted and nodes[node_of(tensor)].op != "Const" and tensor not in inputs.values():
            inputs[name] = tensor
    for tensor in _placeholders(nodes, in_order):
        name = short_name(tensor)
        if tensor in inputs.values() or (inputs and nodes[name].op not in _PLACEHOLDERS):
            continue
        if _rank(nodes[name]) == 0 and _holds_numbers(nodes, tensor):
            raise GraphError(f"it needs a value for the placeholder {name}. Give one with --start {name}=VALUE")
        inputs[name] = tensor
    if not inputs:
        raise GraphError("its outputs depend on no placeholder. Name its inputs with --start.")
    return inputs

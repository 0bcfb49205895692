"""Refuse the operations that reach files, Python or the network, before any of a graph runs."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from porter.frameworks.tf_graph.nodes import GraphError, Node, attribute, definition

# TensorFlow marks most operations with outside effects as stateful. These stateful ones touch only the session.
_HARMLESS_STATE = re.compile(
    r"""Variable(V2|Shape)? | VarHandleOp | VarIsInitializedOp | ReadVariableOp | Assign(Add|Sub)?VariableOp
    | DisableCopyOnRead | Resource(Gather|Scatter|StridedSlice)\w* | TemporaryVariable
    | If | While | Case | StatefulPartitionedCall | Assert | CheckNumerics(V2)? | Print(V2)?
    | TensorArray\w* | Stack(Push|Pop|Close)?(V2)? | Empty | DeepCopy | GuaranteeConst | DeviceIndex
    | Random\w+ | \w*TruncatedNormal | Multinomial | Stateful(Uniform|StandardNormal|RandomBinomial)\w*
    | Rng(ReadAnd)?Skip | StatelessRandomGetAlg | CudnnRNN(V\d)?
    | (Anonymous)?(Mutable)?(Dense)?HashTable\w* | LookupTable\w+ | InitializeTableV2""",
    re.VERBOSE,
)
# These have outside effects, but are not all marked as stateful.
_REACHING = {
    "runs Python code": re.compile(r"PyFunc"),
    "reads an input pipeline": re.compile(r"Dataset|Iterator|Queue|Reader|Barrier"),
    "reaches files": re.compile(
        r"File|^(Save|Restore|Debug|Write)|Checkpoints|ImmutableConst|Vocab|LoadAndRemap|(De|En)codeProto|Summary\w*Writer"
    ),
    "reaches other devices or the network": re.compile(r"Rpc|Remote|Collective|Nccl|TPU|Send|Recv|^Copy(Host)?$"),
    "ends the process": re.compile(r"^Abort"),
    "runs compiled code": re.compile(r"^Xla"),
}
# What TensorFlow's own optimiser writes into graphs.
_FUSED = ("_FusedConv2D", "_FusedMatMul", "_FusedDepthwiseConv2dNative", "_FusedBatchNormEx")
_CONSOLE = (b"stdout", b"stderr", b"log(info)", b"log(warning)", b"log(error)")


def objection(node: Node) -> str | None:
    """Return why an operation must not run, or None if it is safe."""
    for reason, pattern in _REACHING.items():
        if pattern.search(node.op):
            return reason
    known = definition(node.op)
    if known is None or not (hasattr(tf.raw_ops, node.op) or node.op in _FUSED):
        return "is not one of TensorFlow's own operations"
    if node.op == "PrintV2" and attribute(node, "output_stream").s not in _CONSOLE:
        return "reaches files"
    if known.is_stateful and not _HARMLESS_STATE.fullmatch(node.op):
        return "may reach outside the model"
    return None


def only_computes(operation: str) -> bool:
    """Whether an operation is safe, has no state and calls no function."""
    known = definition(operation)
    if known is None or known.is_stateful or any("func" in attribute.type for attribute in known.attr):
        return False
    return objection(tf.compat.v1.NodeDef(op=operation)) is None


def vetted(nodes: Iterable[Node], functions: Mapping[str, Any], advice: str) -> dict[str, Any]:
    """Refuse any unsafe operation in the nodes or in the functions that they can call. Return those functions."""
    used: dict[str, Any] = {}
    pending = list(nodes)
    for node in pending:
        names = list(_functions_in(node.attr.values()))
        if node.op in functions and definition(node.op) is None:
            names.append(node.op)
        elif reason := objection(node):
            raise GraphError(f"{node.name} ({node.op}) {reason}, so porter does not run it. {advice}")
        for name in names:
            # TensorFlow would take the name of an operation here too.
            if name not in functions or definition(name):
                raise GraphError(f"{node.name} calls {name}, which is not one of its functions. {advice}")
            if name not in used:
                used[name] = functions[name]
                pending += functions[name].node_def
    return used


def _functions_in(attributes: Iterable[Any]) -> Iterator[str]:
    for value in attributes:
        for function in [value.func] if value.HasField("func") else value.list.func:
            yield function.name
            yield from _functions_in(function.attr.values())


def disarm(node: Node) -> None:
    """Drop what says where and how a node runs: devices, kernels, compilers and session options."""
    node.device = ""
    for name in list(node.attr):
        if name.startswith("_") or (node.op.endswith("PartitionedCall") and name not in ("f", "Tin", "Tout")):
            del node.attr[name]
    if node.op == "PrintV2":
        node.attr["output_stream"].s = b"stderr"  # stdout is for results

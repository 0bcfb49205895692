"""Recover the names of the author's modules from what torch's exporters leave in a file."""

import ast
import copy
import re
from collections.abc import Iterable

import onnx

from porter.frameworks.onnx import external
from porter.frameworks.tf_graph.lowering import names
from porter.network.steps import Edge, ModulePath, Owner

_SCOPES, _CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"
_PATH = re.compile(r"[A-Za-z_]\w*(\.\w+)*|\d+(\.\w+)+", re.ASCII)
_MADE_UP = re.compile(r"(val|_v|t|clone|view|permute|transpose|slice|select|cat|unsqueeze|expand|const)(_?\d+)?")
_ROLE = re.compile(r"weight\w*|bias\w*|running_(mean|var)")
_ROLE_AT_END = re.compile(
    r"([./_](kernel|weights?(_[ih]h)?|w|W|bias|b|B|gamma|beta|scale|offset|read)(_\d+)?)*(:\d+)?$"
)


def _listed(node: onnx.NodeProto, key: str) -> list[str]:
    """The first entry is the whole model, and the last the operation."""
    text = next((entry.value for entry in node.metadata_props if entry.key == key), "[]")
    try:
        return [str(name) for name in ast.literal_eval(text)][1:-1]
    except (ValueError, SyntaxError, TypeError):
        return []


def _has_metadata(node: onnx.NodeProto) -> bool:
    return any(entry.key == _SCOPES for entry in node.metadata_props)


def _scopes(node: onnx.NodeProto) -> list[ModulePath] | None:
    """List the modules that a node lies in, the outermost first. None if the file does not say."""
    if _has_metadata(node):
        return [tuple(name.split(".")) for name in _listed(node, _SCOPES)]
    if not node.name.startswith("/"):
        return None
    found: list[ModulePath] = [()]
    for scope in node.name.split("/")[1:-1]:
        # The old exporter repeats the name of a list before each number in it.
        *before, last = scope.split(".")
        is_repeated = list(found[-1][len(found[-1]) - len(before) :]) == before
        found.append((*found[-1], *([] if is_repeated else before), last))
    return found[1:]


def _class_name(path: ModulePath) -> str:
    word = next((name for name in reversed(path) if not name.isdigit()), "block")
    if path[-1].isdigit():
        return re.sub(r"s?_?\d*$", "", word) or "block"
    return "_".join(path[-2:]) if word == "self" else word


class AuthorsModules:
    def __init__(self, model: onnx.ModelProto) -> None:
        graphs = list(external.graphs(model.graph))
        stored = [tensor.name for graph in graphs for tensor in graph.initializer if len(tensor.dims) > 1]
        self._has_scopes = any(_scopes(node) for graph in graphs for node in graph.node)
        named = [name for name in stored if _PATH.fullmatch(name) and name.endswith(".weight")]
        #: Whether the file kept them.
        self.are_known = self._has_scopes or 2 * len(named) > len(stored)
        self.root = next((name for node in model.graph.node[:9] for name in self._root_class(node)), "")
        self._owners: dict[ModulePath, Owner] = {}
        self._latest: list[ModulePath] = []
        self._copies: dict[tuple[Edge, ModulePath], Edge] = {}

    @staticmethod
    def _root_class(node: onnx.NodeProto) -> list[str]:
        texts = (entry.value for entry in node.metadata_props if entry.key == _CLASSES)
        return [found[1] for text in texts if (found := re.match(r"\['[\w.<>]*\.(\w+)',", text))]

    def name_weight(self, edge: Edge, *, is_named: bool = True) -> Edge:
        """Make a stored tensor a weight, if it has a name from its author's state dict."""
        path = tuple(edge.name.split("."))
        if (
            is_named
            and edge.is_float
            and self.are_known
            and _PATH.fullmatch(edge.name)
            and not _MADE_UP.fullmatch(edge.name)
        ):
            edge.is_weight, edge.path, edge.label = True, path, path[-1]
            edge.trainable = not re.search(r"running_|mean|std|mask|freq|anchor|grid|window|basis", path[-1])
        elif not self.are_known and re.search("[A-Za-z]{3}", edge.name) and not re.search("::|(?i:const)", edge.name):
            # An inlined function leaves its name before two underscores.
            own = edge.name.rpartition("__")[2]
            edge.layer = names.of_layer(own) if "/" in own else _ROLE_AT_END.sub("", own)
        return edge

    def enter(self, node: onnx.NodeProto, inputs: Iterable[Edge]) -> tuple[tuple[Owner, ...], ModulePath]:
        """Give the modules that a node lies in, and the innermost one's path. Without a sign, it is the last node's."""
        if not self.are_known:
            return (), ()
        scopes, classes = _scopes(node), dict[ModulePath, str]()
        if scopes is not None:
            classes = {
                path: name.rpartition(".")[2] for path, name in zip(scopes, _listed(node, _CLASSES), strict=False)
            }
        elif path := next((edge.path[:-1] for edge in inputs if edge.path[:-1]), None):
            scopes = [path[:length] for length in range(1, len(path) + 1)]
        elif self._has_scopes and node.name.startswith(node.op_type) and node.op_type != "Constant":
            scopes = []
        self._latest = self._latest if scopes is None else scopes
        for path in self._latest:
            name = classes.get(path, "")
            is_telling = name and name not in ("Sequential", "ModuleList", "ModuleDict")
            self._owners.setdefault(path, Owner(path[-1], name if is_telling else _class_name(path), path, path))
        return tuple(self._owners[path] for path in self._latest), scopes[-1] if scopes else ()

    def own_copy(self, edge: Edge, node: onnx.NodeProto) -> Edge:
        """The new exporter stores equal vectors once. Give each layer its own again."""
        scopes = _scopes(node) if _has_metadata(node) else None
        if not scopes or edge.rank > 1 or not edge.path or not _ROLE.fullmatch(edge.path[-1]):
            return edge
        place, roles = list(node.input).index(edge.name) if edge.name in node.input else 0, _ROLES.get(node.op_type)
        if not roles or not place or place > len(roles) or not _listed(node, _CLASSES)[-1].startswith("torch.nn."):
            return edge
        path = (*scopes[-1], roles[place - 1])
        if path != edge.path and (edge, path) not in self._copies:
            own = self._copies[edge, path] = copy.copy(edge)
            own.path, own.trainable = path, not path[-1].startswith("running")
        return self._copies.get((edge, path), edge)


_ROLES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "LayerNormalization", "RMSNormalization"), ("weight", "bias")),
    "BatchNormalization": ("weight", "bias", "running_mean", "running_var"),
    "Add": ("bias",),
}

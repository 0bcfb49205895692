"""Make names for layers and steps from those of a graph's nodes."""

import re

_PLUMBING = re.compile(
    r"(Stateful)?PartitionedCall(_\d+)?|ReadVariableOp(_\d+)?|resource|Tensordot|read|while|body|import"
)
_NAMELESS = re.compile(r"(Variable|Const|unknown)(_\d+)?")


def scopes(name: str) -> list[str]:
    return [part for part in name.partition(":")[0].split("/") if not _PLUMBING.fullmatch(part)] or ["value"]


def of_layer(weight: str) -> str:
    """Name a layer after the scope of its weight. The name is empty if the author gave none."""
    *scope, last = scopes(weight)
    return "/".join(scope) or ("" if _NAMELESS.fullmatch(last) else last)


def of_step(node: str) -> str:
    *scope, last = scopes(node)
    return "/".join([*scope[-1:], re.sub(r"(?<=[a-z])(?=[A-Z])", "_", last).lower()])

"""Nested containers of tensors and plain values, and their flat names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.faults import MAX_HEADER_BYTES, MAX_NESTING, MAX_VALUES, FormatError, OverLimit

#: The name of a tensor that a file holds on its own.
LONE_TENSOR = "tensor"


@dataclass(eq=False, repr=False)
class Placeholder:
    """An object that was not executed, with whatever data could be read from it."""

    kind: str
    contents: Any = None


@dataclass(frozen=True)
class Unreadable:
    """A tensor that has no plain array form: sparse, quantized, or without data."""

    kind: str


def is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | bytes | int | float | complex)


def flatten(tree: Any) -> Checkpoint:
    """Name everything in the tree, joining the keys with `/`."""
    found = Checkpoint({}, tree=tree)
    visits = name_bytes = 0

    def visit(value: Any, name: str, depth: int, in_object: bool) -> None:
        nonlocal visits, name_bytes
        # A small pickle can mention one container many times at each level.
        visits, name_bytes = visits + 1, name_bytes + len(name)
        if depth > MAX_NESTING:
            raise OverLimit(f"its containers are nested more than {MAX_NESTING} deep")
        if visits > MAX_VALUES or name_bytes > MAX_HEADER_BYTES:
            raise OverLimit("its containers expand to too many values")
        if isinstance(value, Tensor):
            if found.tensors.setdefault(name if depth else LONE_TENSOR, value) is not value:
                raise FormatError(f"two tensors would both be named {name}; rename one of them")
        elif isinstance(value, Unreadable):
            found.unreadable[name] = value.kind
        elif isinstance(value, Placeholder):
            if not in_object:
                found.objects[name] = value.kind
            visit(value.contents, name, depth + 1, True)
        elif is_plain(value) or (isinstance(value, list | tuple) and all(map(is_plain, value))):
            visits += len(value) if isinstance(value, list | tuple) else 0
            if not in_object:
                found.metadata[name] = value
        else:
            for key, child in _children(value):
                visit(child, f"{name}/{key}" if name else key, depth + 1, in_object)

    visit(tree, "", 0, False)
    return found


def _children(container: Any) -> list[tuple[str, Any]]:
    pairs = container.items() if isinstance(container, Mapping) else enumerate(container)
    return [(key_text(key), child) for key, child in pairs]


def key_text(key: Any) -> str:
    return key.decode(errors="replace") if isinstance(key, bytes) else str(key)


def subtree(tree: Any, name: str) -> Any:
    """The container with this flat name, or None."""
    if isinstance(tree, Placeholder):
        return subtree(tree.contents, name)
    if isinstance(tree, Mapping | list | tuple):
        for key, child in _children(tree):
            if key == name:
                return child
            if name.startswith(key + "/") and (found := subtree(child, name[len(key) + 1 :])) is not None:
                return found
    return None


def rebuilt(tree: Any, tensor: Callable[[Tensor], Tensor], key: Callable[[Mapping[Any, Any]], list[Any]] = list) -> Any:
    """A copy with each tensor replaced, and each dict's keys replaced by `key(dict)`."""
    if isinstance(tree, Tensor):
        return tensor(tree)
    if isinstance(tree, Placeholder):
        return Placeholder(tree.kind, rebuilt(tree.contents, tensor, key))
    if isinstance(tree, Mapping):
        return {new: rebuilt(child, tensor, key) for new, child in zip(key(tree), tree.values(), strict=True)}
    if isinstance(tree, list | tuple):
        return type(tree)(rebuilt(child, tensor, key) for child in tree)
    return tree

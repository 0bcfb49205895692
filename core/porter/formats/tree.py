"""Nested containers of tensors and plain values, and their flat names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.faults import MAX_HEADER_BYTES, MAX_NESTING, MAX_VALUES, FormatError, OverLimit
from porter.formats.spans import Span
from porter.support.errors import some

#: The name given to the tensor of a file that holds only one, with no name.
LONE_TENSOR = "tensor"
# Bytes of at least this length could be weights. Shorter ones are usually a date, a seed or a hash.
_OPAQUE_BYTES = 1024
_TEXT = (".txt", ".md", ".json", ".yaml", ".yml", ".py", "README", "LICENSE")
# The constructors of functions that are pickled by value. Their bytes are bytecode.
CODE = ("types.CodeType", "dill._dill._create_code")


@dataclass(eq=False, repr=False)
class Placeholder:
    """An object that was not executed, with whatever data could be read from it."""

    kind: str
    contents: Any = None


@dataclass(frozen=True)
class Unreadable:
    """A tensor that has no plain array form: sparse, quantized, or without data."""

    kind: str


class StateDict(dict[Any, Any]):
    """A dict with torch's `_metadata`, which gives `load_state_dict` the version of each module."""

    def __init__(self, items: Mapping[Any, Any], versions: Mapping[Any, Any]) -> None:
        super().__init__(items)
        self.versions = versions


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
            found.unreadable[name or LONE_TENSOR] = value.kind
        elif isinstance(value, Placeholder):
            if not in_object:
                found.objects[name] = value.kind
            if value.kind not in ("object", *CODE) and _holds_bytes(value.contents):
                found.unreadable[name or LONE_TENSOR] = f"{value.kind} with raw bytes, which could be weights"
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


def _holds_bytes(contents: Any, depth: int = 3) -> bool:
    if isinstance(contents, Mapping | list | tuple) and depth:
        parts = contents.values() if isinstance(contents, Mapping) else contents
        return any(_holds_bytes(part, depth - 1) for part in parts)
    return isinstance(contents, bytes) and len(contents) >= _OPAQUE_BYTES


def report(checkpoint: Checkpoint, name: str, kind: str) -> None:
    """Record something that was not read and has no place in the tree, without hiding another of that name."""
    name = name or LONE_TENSOR
    if name in checkpoint.tensors or name in checkpoint.unreadable:
        name = f"{name} ({len(checkpoint.unreadable) + 1})"
    checkpoint.unreadable[name] = kind


def outside_tree(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the checkpoint's unreadable items that are not in its tree."""
    inside = flatten(checkpoint.tree).unreadable if checkpoint.unreadable else {}
    return {name: kind for name, kind in checkpoint.unreadable.items() if name not in inside}


def report_inner(outer: Checkpoint, name: str, inner: Checkpoint) -> None:
    """Copy the notes and unreadable items of a nested file to the outer checkpoint, which holds it under `name`."""
    outer.notes += [f"In {name}: {note}" for note in inner.notes]
    for place, kind in outside_tree(inner).items():
        report(outer, f"{name}/{place}", kind)


def report_rest(checkpoint: Checkpoint, span: Span, end: int) -> None:
    """Report any data after `end`, as left by several saves to one open file. Padding and newlines are ignored."""
    if end < span.size and any(chunk.tobytes().strip(b"\0 \r\n") for chunk in span.chunks(end)):
        report(checkpoint, f"the last {span.size - end:,} bytes", "more data, after the first object that was saved")


def report_members(checkpoint: Checkpoint, members: Mapping[str, Span]) -> None:
    """Report the archive members that the reader did not use. Any that is not text could hold weights."""
    harmless = []
    for name, span in members.items():
        head = span.peek(1024)
        is_text = name.endswith(_TEXT) or name.startswith(("extra/", "extra_files/"))
        if not head or name.startswith("__MACOSX/") or name.endswith(".DS_Store") or (is_text and b"\0" not in head):
            harmless.append(name)
        else:
            report(checkpoint, name, "member of the archive that nothing in it refers to")
    if harmless:
        checkpoint.notes.append(f"These members of the archive were not read: {some(harmless)}.")


def places(tree: Any) -> dict[int, str]:
    """Map the `id` of each tensor, container and object in the tree to its flat name."""
    found: dict[int, str] = {}
    pending = [(tree, "")]
    while pending:
        value, name = pending.pop()
        if is_plain(value) or id(value) in found:
            continue
        found[id(value)] = name
        if isinstance(value, Placeholder):
            pending.append((value.contents, name))
        elif isinstance(value, Mapping | list | tuple):
            pending += [(child, f"{name}/{key}" if name else key) for key, child in reversed(_children(value))]
    return found


def _children(container: Any) -> list[tuple[str, Any]]:
    pairs = container.items() if isinstance(container, Mapping) else enumerate(container)
    return [(key_text(key), child) for key, child in pairs]


def key_text(key: Any) -> str:
    return key.decode(errors="replace") if isinstance(key, bytes) else str(key)


def subtree(tree: Any, name: str) -> Any:
    """Find the container with this flat name, or return None."""
    if isinstance(tree, Placeholder):
        return subtree(tree.contents, name)
    if isinstance(tree, Mapping | list | tuple):
        for key, child in _children(tree):
            if key == name:
                return child
            if name.startswith(key + "/") and (found := subtree(child, name[len(key) + 1 :])) is not None:
                return found
    return None


def rebuilt(
    tree: Any,
    tensor: Callable[[Tensor], Tensor],
    key: Callable[[Mapping[Any, Any]], list[Any]] = list,
    versions: Callable[[Mapping[Any, Any]], Mapping[Any, Any]] = dict,
) -> Any:
    """Copy a tree, applying `tensor` to its tensors, `key` to get each dict's keys, and `versions` to `_metadata`."""
    if isinstance(tree, Tensor):
        return tensor(tree)
    if isinstance(tree, Placeholder):
        return Placeholder(tree.kind, rebuilt(tree.contents, tensor, key, versions))
    if isinstance(tree, Mapping):
        children = [rebuilt(child, tensor, key, versions) for child in tree.values()]
        items = dict(zip(key(tree), children, strict=True))
        return StateDict(items, versions(tree.versions)) if isinstance(tree, StateDict) else items
    if isinstance(tree, list | tuple):
        return type(tree)(rebuilt(child, tensor, key, versions) for child in tree)
    return tree

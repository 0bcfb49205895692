"""Account for every tensor in a pickle, wherever it lies.

The interpreter follows the usual places of an object. This walks all that was parsed, so a tensor in an attribute,
a slot, a key or an argument is listed under its path, or else reported.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.pickled import Interpreter, class_name
from porter.formats.tree import CODE, Placeholder, Unreadable, flatten, is_plain, key_text, places, report
from porter.formats.unpickle import Blob, Instance, Persistent
from porter.support.errors import some

# The dicts in which a torch module keeps its contents. `state_dict()` omits them from its names too.
_TABLES = ("_modules", "_parameters", "_buffers")
_MOST_STEPS = 30
_UNNAMED = "tensor in a place that gives it no name"


@dataclass(frozen=True, slots=True)
class _Place:
    """The location of a value: the nearest container that is in the tree, and the path from there."""

    name: str
    container: Any
    #: None stands for a step with no name, such as into a dict's key.
    steps: tuple[str | None, ...] = ()

    def further(self, steps: tuple[str | None, ...]) -> "_Place":
        steps = self.steps + steps
        # Cap the path's length, since a linked list can be arbitrarily deep.
        return _Place(self.name, self.container, steps if len(steps) <= _MOST_STEPS else (*steps[:_MOST_STEPS], None))

    @property
    def key(self) -> str:
        return ".".join(step for step in self.steps if step is not None)

    @property
    def full_name(self) -> str:
        return "/".join(filter(None, (self.name, self.key)))


def audited(meaning: Interpreter, parsed: Any, dropped: Iterable[Any] = ()) -> Checkpoint:
    """Make the checkpoint of a parsed pickle. `dropped` holds the values that the pickle built and then discarded."""
    tree = meaning(parsed)
    checkpoint = flatten(tree)
    strays = list(_tensors_outside_tree(meaning, tree, parsed, dropped))
    if not strays:
        return checkpoint
    seen: set[Hashable] = {meaning.identity(tensor) for tensor in checkpoint.tensors.values()}
    added, derived, lost = [], [], []
    for place, value, found in strays:
        if meaning.identity(found) in seen:
            continue
        if id(value) in meaning.derived:
            derived.append(place.full_name)
            continue
        seen.add(meaning.identity(found))
        free = isinstance(place.container, dict) and place.key not in place.container
        if free and place.key and None not in place.steps and place.full_name not in checkpoint:
            place.container[place.key] = found
            if isinstance(found, Tensor):
                added.append(place.full_name)
        else:
            lost.append((place.full_name, found.kind if isinstance(found, Unreadable) else _UNNAMED))
    checkpoint = flatten(tree)
    for name, kind in lost:
        report(checkpoint, name, kind)
    if added:
        checkpoint.notes.append(f"Listed, though they are attributes that a state dict would lack: {some(added)}.")
    if derived:
        checkpoint.notes.append(f"Not listed, as their module computes them or does not save them: {some(derived)}.")
    return checkpoint


def _tensors_outside_tree(
    meaning: Interpreter, tree: Any, parsed: Any, dropped: Iterable[Any]
) -> Iterator[tuple[_Place, Any, Tensor | Unreadable]]:
    """Yield each tensor that the tree lacks: its location, its parsed value and its interpreted value."""
    in_tree = places(tree)
    visited: set[int] = set()
    pending = [(value, _Place("<put aside>", None)) for value in dropped] + [(parsed, _Place("", None))]
    while pending:
        value, place = pending.pop()
        if not isinstance(value, Blob | Instance | Persistent | list | tuple) or id(value) in visited:
            continue
        visited.add(id(value))
        if _is_code(value):
            continue
        if _is_long_bytes(value):
            if meaning.known(value) is None:
                yield place, value, Unreadable("raw bytes, which could be weights")
            continue
        found = meaning(value) if meaning.is_tensor(value) else meaning.known(value)
        if isinstance(found, Tensor | Unreadable):
            if id(found) not in in_tree:
                yield place, value, found
            if isinstance(found, Tensor):
                pending += [(attributes, place) for attributes in meaning.attributes(value)]
            continue
        if meaning.is_tensor(value) and not _holds_objects(value):
            continue
        if id(found) in in_tree:
            place = _Place(in_tree[id(found)], found.contents if isinstance(found, Placeholder) else found)
        parts = list(_children(value))
        meaning.spend(len(parts))
        pending += [(part, place.further(steps)) for steps, part in reversed(parts) if not is_plain(part)]


def _holds_objects(value: Any) -> bool:
    """Check for a pickled object array, whose state has a list. Arrays of strings or dates have bytes instead."""
    return (
        isinstance(value, Instance)
        and isinstance(value.state, tuple)
        and any(isinstance(part, list) for part in value.state)
    )


def _is_code(value: Any) -> bool:
    """Check for a function's bytecode, as cloudpickle and dill store it. Closures and defaults are stored apart."""
    if not isinstance(value, Instance):
        return False
    if isinstance(value.maker, Instance):
        return bool(value.maker.args == ("CodeType",))
    return class_name(value.maker) in CODE


def _is_long_bytes(value: Any) -> bool:
    """Check for a long bytes value. Before protocol 3, it is pickled as text and a call to encode it."""
    if isinstance(value, Instance):
        return class_name(value.maker) == "_codecs.encode" and isinstance(value.args[0], Blob)
    return isinstance(value, Blob) and value.kind == "bytes"


def _children(value: Any) -> Iterator[tuple[tuple[str | None, ...], Any]]:
    """Yield the children of a parsed value, each after its path from that value."""
    if isinstance(value, list | tuple):
        yield from (((str(index),), item) for index, item in enumerate(value))
    elif isinstance(value, Instance):
        for index, (key, item) in enumerate(value.pairs):
            if is_plain(key):
                yield () if key in _TABLES else (key_text(key),), item
            else:
                yield (None,), key
                yield (f"<key {index}>",), item
        yield from _children(value.items)
        # With `__slots__`, the state is a pair of dicts of attributes.
        slots = isinstance(value.state, tuple) and len(value.state) == 2 and all(map(_is_attributes, value.state))
        yield from (((), state) for state in (value.state if slots else [value.state]))
        for index, argument in enumerate(value.args if isinstance(value.args, tuple) else [value.args]):
            yield () if _is_attributes(argument) else (str(index),), argument
        yield (None,), value.maker


def _is_attributes(value: Any) -> bool:
    return value is None or (isinstance(value, Instance) and class_name(value.maker) == "builtins.dict")

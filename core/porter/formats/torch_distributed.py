"""`torch.distributed.checkpoint`: a pickled `.metadata` that places each tensor's pieces in `.distcp` files."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from porter.formats import dtypes, torch_zip, zips
from porter.formats.checkpoint import Array, Checkpoint, Shape, Tensor, checked_shape
from porter.formats.companions import companion
from porter.formats.faults import Damaged, FormatError
from porter.formats.pickled import Interpreter, class_name
from porter.formats.spans import Bytes, File, Span
from porter.formats.tree import Unreadable, flatten, report_inner
from porter.formats.unpickle import Instance, Parser

_COMPRESSED = "value stored through a stream extension, such as ZStandard"


@dataclass(frozen=True)
class _Piece:
    start: Shape
    shape: Shape
    span: Span

    def stored(self, dtype: dtypes.DType) -> Tensor:
        found = torch_zip.read_within(self.span).tree
        if isinstance(found, Unreadable):
            raise FormatError(f"{self.span.file.path.name} holds a {found.kind}")
        if not isinstance(found, Tensor) or (found.shape, found.dtype) != (self.shape, dtype):
            raise Damaged(f"a tensor in {self.span.file.path.name} is not the one that the metadata describes")
        return found


def _fields(instance: Instance) -> dict[str, Any]:
    return dict(instance.state.pairs)


def _size(instance: Instance | tuple[int, ...] | list[int]) -> Shape:
    return checked_shape(instance.args[0] if isinstance(instance, Instance) else instance)


def read(path: Path) -> Checkpoint:
    if path.suffix.lower() == ".distcp":
        raise FormatError(
            "it is one data file of a torch.distributed.checkpoint, and holds no names. "
            "Name its folder, which must also hold the hidden file .metadata"
        )
    metadata, meaning = _fields(Parser(File(path).whole()).parse()), Interpreter()
    files: dict[str, File] = {}
    # By name and by the piece's start. None where the bytes are transformed.
    places: dict[tuple[str, Shape | None], Span | None] = {}
    for key, value in metadata["storage_data"].pairs:
        index, place = _fields(key), _fields(value)
        if (home := meaning(place["relative_path"])) not in files:
            files[home] = File(companion(path, home, "its data file"))
        start = None if index.get("offset") is None else _size(index["offset"])
        span = None if place.get("transform_descriptors") else Span(files[home], place["offset"], place["length"])
        places[meaning(index["fqn"]), start] = span
    tree: dict[str, Any] = {}
    saved: dict[str, Checkpoint] = {}
    for key, entry in metadata["state_dict_metadata"].pairs:
        name = meaning(key)
        if not class_name(entry.maker).endswith(".BytesStorageMetadata"):
            tree[name] = _tensor(name, _fields(entry), places)
        elif (span := places[name, None]) is None:
            tree[name] = Unreadable(_COMPRESSED)
        elif not zips.is_zip(span.peek(4)):
            tree[name] = Unreadable("bytes that a custom planner wrote")
        else:
            saved[name] = torch_zip.read_within(span)
            tree[name] = saved[name].tree
    checkpoint = flatten(tree)
    for name, inner in saved.items():
        report_inner(checkpoint, name, inner)
    checkpoint.files = [path, *(file.path for file in files.values())]
    if others := sum(other.name not in files for other in path.parent.glob("*.distcp") if other.stat().st_size):
        checkpoint.notes.append(f"{path.name} does not mention {others} of the .distcp files, so they were not read.")
    return checkpoint


def _tensor(name: str, entry: dict[str, Any], places: dict[tuple[str, Shape | None], Span | None]) -> Any:
    properties = entry["properties"]
    kind = properties.state[0] if isinstance(properties.state, tuple) else _fields(properties)["dtype"]
    dtype_name, shape = class_name(kind).removeprefix("torch."), _size(entry["size"])
    if dtype_name not in dtypes.NUMPY + dtypes.EXTENDED:
        return Unreadable(f"tensor of dtype {dtype_name}")
    dtype, pieces = dtypes.named(dtype_name), []
    # Replicas list the same piece, and ranks that have none of the tensor list an empty one.
    for start, sizes in dict.fromkeys(
        (_size(box["offsets"]), _size(box["sizes"])) for box in map(_fields, entry["chunks"])
    ):
        if 0 in sizes:
            continue
        if any(first + size > whole for first, size, whole in zip(start, sizes, shape, strict=True)):
            raise Damaged(f"a piece of {name} lies outside the tensor")
        if (span := places[name, start]) is None:
            return Unreadable(_COMPRESSED)
        if span.size == math.prod(sizes) * dtype.itemsize:  # an archive around the values would be longer
            return Unreadable("tensor that was written with SerializationFormat.SAFETENSORS")
        pieces.append(_Piece(start=start, shape=sizes, span=span))
    if _overlap(pieces):
        return Unreadable("tensor whose pieces overlap")
    if sum(math.prod(piece.shape) for piece in pieces) != math.prod(shape):
        return Unreadable("tensor of which only some pieces are stored")

    def load() -> Array:
        values = np.empty(shape, dtype)
        for piece in pieces:
            box = tuple(slice(first, first + size) for first, size in zip(piece.start, piece.shape, strict=True))
            values[box] = piece.stored(dtype).read()
        return values

    def stream() -> Iterator[Bytes]:
        for piece in sorted(pieces, key=lambda piece: piece.start):
            yield from piece.stored(dtype).chunks()

    split_by_rows = all(piece.shape[1:] == shape[1:] for piece in pieces)
    return Tensor(shape, dtype, load, stream if split_by_rows else None)


def _overlap(pieces: list[_Piece]) -> bool:
    if len(pieces) < 2:
        return False
    starts = np.array([piece.start for piece in pieces])
    ends = starts + np.array([piece.shape for piece in pieces])
    return any(((starts[:at] < ends[at]) & (starts[at] < ends[:at])).all(axis=1).any() for at in range(1, len(pieces)))

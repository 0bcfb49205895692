"""TensorFlow's V2 checkpoints: an index table, and data files beside it."""

import re
import struct
from functools import cache
from pathlib import Path

from porter.formats import dtypes, tf_graph, tf_tensors
from porter.formats.checkpoint import Checkpoint, Format, Tensor, stored_tensor
from porter.formats.faults import Damaged, Missing, Unsupported, check_header_size, reading
from porter.formats.spans import Checksum, File, Span
from porter.formats.tf_table import SortedTable, crc32c, is_table, masked, unmasked, write_table
from porter.formats.wire import Message, encode, varint
from porter.support.errors import PorterError

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_MAX_SHARDS = 99_999
_SHORT_STRING = 4096
# The start of an .npy or an .npz, or of a pickle with arrays.
_ARRAYS = re.compile(rb"\x93NUMPY|numpy\._?core")
_CODES = {name: code for code, name in tf_tensors.DTYPES.items()}


def _detect(path: Path, _: bytes) -> bool:
    # The first entry counts the shards. A V1 file has a message there.
    return is_table(path) and isinstance(Message(SortedTable(path).get(b"") or b"").fields.get(1, [None])[0], int)


def _read(path: Path) -> Checkpoint:
    entries = {key: Message(value) for key, value in SortedTable(path).items()}
    header, prefix = entries.pop(b""), path.name.removesuffix(".index")
    count = header.number(1)
    if not 0 < count <= _MAX_SHARDS:
        raise Damaged(f"it claims {count} data files")
    if header.number(2):
        raise Unsupported("it was written on a big-endian machine")
    checkpoint = Checkpoint({}, files=[path])

    @cache
    def shard(number: int) -> File:
        data = path.with_name(f"{prefix}.data-{number:05d}-of-{count:05d}")
        if not data.is_file():
            raise Missing(f"its data file {data.name}")
        checkpoint.files.append(data)
        return File(data)

    def span(entry: Message, name: str | None) -> Span:
        checksum = Checksum(crc32c, unmasked(entry.number(6)), name) if name else None
        return Span(shard(entry.number(3)), entry.number(4), entry.number(5), checksum)

    def stored(entry: Message, name: str, dtype: dtypes.DType) -> Tensor:
        tensor = stored_tensor(span(entry, name), tf_tensors.shape_of(entry.child(2)), dtype)
        if tensor.nbytes != entry.number(5):
            raise Damaged(f"the shape of {name} does not match its size")
        return tensor

    unclaimed = {key for key in entries if key.startswith(b"\0")}
    for key, entry in entries.items():
        if key.startswith(b"\0"):
            continue  # a slice, reached through its variable
        name, code = key.decode(errors="backslashreplace"), entry.number(1)
        dtype = tf_tensors.dtype_of(code)
        extents = list(map(tf_tensors.extents_of, entry.children(7)))
        keys = [tf_tensors.slice_key(key, extent) for extent in extents]
        unclaimed.difference_update(keys)
        if dtype is not None and extents:
            slices = [
                (extent, stored(entries[at], name, dtype))
                for extent, at in zip(extents, keys, strict=True)
                if at in entries
            ]
            pieces, size = [(extent, part.read) for extent, part in slices], sum(part.nbytes for _, part in slices)
            checkpoint.tensors[name] = tf_tensors.assembled(
                name, tf_tensors.shape_of(entry.child(2)), dtype, pieces, size
            )
        elif dtype is not None:
            checkpoint.tensors[name] = stored(entry, name, dtype)
        elif name == _OBJECT_GRAPH:
            checkpoint.real_names = _real_names(Message(_read_string(span(entry, None), entry.number(6), name)))
        elif code == tf_tensors.STRING and not extents and _ARRAYS.search(span(entry, None).peek(1024)):
            checkpoint.unreadable[name] = "numpy array saved as a string"
        elif code == tf_tensors.STRING:
            short = not entry.child(2).fields and entry.number(5) < _SHORT_STRING
            text = _read_string(span(entry, None), entry.number(6), name) if short else b"(strings)"
            checkpoint.metadata[name] = text.decode(errors="backslashreplace")
        elif code == tf_tensors.RESOURCE or (code == tf_tensors.VARIANT and "iterator" in name.lower()):
            # A handle, or the position in a dataset.
            checkpoint.objects[name] = "TensorFlow variant"
        else:
            checkpoint.unreadable[name] = tf_tensors.unread_kind(code)
    for key in sorted(unclaimed):
        name = key[1:].partition(b"\0\1")[0].decode(errors="backslashreplace")
        checkpoint.unreadable[f"{name} (slice)"] = "slice that no variable lists"
    _add_constants(checkpoint, path)
    return checkpoint


def _add_constants(checkpoint: Checkpoint, index: Path) -> None:
    """Add the weights that a SavedModel stores as constants in its graph."""
    graph = index.parent.parent / "saved_model.pb"
    if index.parts[-2:] != ("variables", "variables.index") or not graph.is_file() or not graph.stat().st_size:
        return
    with reading(graph):
        constants = tf_graph.weights_beside_variables(graph)
    if constants:
        checkpoint.tensors |= constants
        checkpoint.files.append(graph)


def _read_string(span: Span, checksum: int, name: str) -> bytes:
    """Read a string tensor, which is stored as its length, a checksum of the length, and its bytes."""
    check_header_size(span.size, name)
    data = span.read().tobytes()
    size, position = varint(data, 0)
    if masked(crc32c(data[position:], crc32c(struct.pack("<I", size & 0xFFFFFFFF)))) != checksum:
        raise Damaged(f"the checksum of {name} does not match")
    return data[position + 4 :]


def _real_names(graph: Message) -> dict[str, str]:
    attributes = (attribute for node in graph.children(1) for attribute in node.children(2))
    names = {attribute.text(3): attribute.text(2) for attribute in attributes}
    # An optimizer names its slots after the weights, so only the stored name shows what they are.
    return {key: real for key, real in names.items() if real not in ("", "Variable") and "optimizer" not in key.lower()}


def _write(checkpoint: Checkpoint, path: Path) -> None:
    dtypes.require_held(checkpoint.tensors, _CODES, "a TensorFlow checkpoint")
    if any(not name or name.startswith("\0") for name in checkpoint.tensors):
        raise PorterError("a TensorFlow checkpoint cannot hold a tensor with no name. Choose another format.")
    entries = [(b"", encode(1, 1) + encode(3, encode(1, 1)))]
    with path.with_name(f"{path.name}.data-00000-of-00001").open("wb") as file:
        for name, tensor in checkpoint.tensors.items():
            offset, crc = file.tell(), 0
            for chunk in tensor.chunks():
                crc = crc32c(chunk, crc)
                file.write(chunk.data)
            shape = b"".join(encode(2, encode(1, size)) for size in tensor.shape)
            entry = encode(1, _CODES[dtypes.name_of(tensor.dtype)]) + encode(2, shape)
            entry += encode(4, offset) + encode(5, tensor.nbytes) + struct.pack("<BI", 6 << 3 | 5, masked(crc))
            entries.append((name.encode(), entry))
    write_table(path.with_name(f"{path.name}.index"), sorted(entries))


FORMAT = Format("tf-bundle", _detect, _read, _write, (".ckpt",))

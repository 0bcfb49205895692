"""safetensors: a JSON header, then the tensors back to back."""

import json
import re
import struct
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from porter.formats import dtypes
from porter.formats.checkpoint import Checkpoint, Format, Tensor, stored_tensor
from porter.formats.faults import Damaged, Truncated, check_header_size
from porter.formats.sink import write_pieces
from porter.formats.spans import Bytes, File, Span
from porter.support import progress
from porter.support.errors import PorterError

_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32",
    "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16", "F32": "float32",
    "F64": "float64", "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
# Floats of fewer than 8 bits are packed, and new 8-bit ones keep appearing.
_OTHER_DTYPES = re.compile(r"F4|F[468]_E\dM\d[A-Z]*")
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def _detect(_: Path, head: bytes) -> bool:
    return head[8:9] == b"{" and (head[5:8] == bytes(3) or head[9:10] == b'"')


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        raise Damaged("its header lists a name twice")
    return found


def _read(path: Path) -> Checkpoint:
    file = File(path)
    (header_size,) = struct.unpack("<Q", file.whole().peek(8))
    if 8 + header_size > file.size:
        raise Truncated(f"its header claims {header_size:,} bytes, but the file has {file.size:,}")
    check_header_size(header_size)
    header = json.loads(Span(file, 8, header_size).read().tobytes().decode(), object_pairs_hook=_unique)
    checkpoint = Checkpoint({}, metadata=dict(header.pop("__metadata__", None) or {}))
    position = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        begin, end = entry["data_offsets"]
        if begin != position or type(begin) is not int or type(end) is not int:
            raise Damaged(f"the data of {name} overlaps another tensor or leaves a gap")
        span, position = Span(file, 8 + header_size + begin, end - begin), end
        if entry["dtype"] not in _DTYPES:
            if not _OTHER_DTYPES.fullmatch(entry["dtype"]):
                raise Damaged(f"{name} has the unknown dtype {entry['dtype']}")
            checkpoint.unreadable[name] = f"tensor of dtype {entry['dtype']}"
            continue
        tensor = stored_tensor(span, entry["shape"], dtypes.named(_DTYPES[entry["dtype"]]))
        if tensor.nbytes != span.size:
            raise Damaged(f"the shape of {name} does not match its {span.size:,} bytes")
        checkpoint.tensors[name] = tensor
    if 8 + header_size + position != file.size:
        raise Damaged("it has bytes that belong to no tensor")
    return checkpoint


def write(checkpoint: Checkpoint, path: Path) -> None:
    dtypes.require_held(checkpoint.tensors, _CODES, "safetensors")
    if "__metadata__" in checkpoint.tensors:
        raise PorterError("safetensors cannot hold a tensor named __metadata__. Choose another format.")
    texts = {
        name: value if isinstance(value, str) else json.dumps(value, default=repr)
        for name, value in checkpoint.metadata.items()
    }
    # transformers refuses a file that has metadata but no format.
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **texts}} if texts else {}
    # Widest elements first, so that every tensor is aligned.
    tensors = sorted(checkpoint.tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    position = 0
    for name, tensor in tensors:
        offsets = [position, position := position + tensor.nbytes]
        code = _CODES[dtypes.name_of(tensor.dtype)]
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    write_pieces(path, chain([struct.pack("<Q", len(text)) + text], _data(tensors, path.name)))


def _data(tensors: list[tuple[str, Tensor]], file_name: str) -> Iterator[Bytes]:
    for number, (_, tensor) in enumerate(tensors):
        progress.detail(f"{file_name}: {number} of {len(tensors)} tensors")
        yield from tensor.chunks()


FORMAT = Format("safetensors", _detect, _read, write, (".safetensors",))

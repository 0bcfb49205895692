"""The initializers and constants of an ONNX model, with their external data."""

import math
from functools import cache
from pathlib import Path

import numpy as np

from porter.formats import dtypes, onnx_stored
from porter.formats.checkpoint import Array, Checkpoint, Format, Tensor, checked_shape, stored_tensor
from porter.formats.companions import companion
from porter.formats.faults import MAX_REPEATED_BYTES, Damaged, Truncated
from porter.formats.spans import File, Span
from porter.formats.unique import UniqueNames
from porter.formats.wire import Message, mapped
from porter.support.errors import some

DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
    11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128", 16: "bfloat16",
    17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4",
    24: "float8_e8m0fnu",
}  # fmt: skip
_SEGMENT, _STRING, _RAW, _EXTERNAL = 3, 8, 9, 13
_FLOAT_FIELDS = {"float32": 4, "complex64": 4, "float64": 10, "complex128": 10}
_INTEGER_FIELDS = {"int64": 7, "uint32": 11, "uint64": 11}


def _detect(_: Path, head: bytes) -> bool:
    # The IR version, then the producer, its version, the domain, the model's version, the doc or the graph.
    return len(head) > 2 and head[0] == 8 and 0 < head[1] < 64 and head[2] in b'\x12\x1a"(2:'


def _numbers(attribute: Message) -> Array:
    single = attribute.number(20) in (1, 2) or 2 in attribute.fields or 3 in attribute.fields
    if not onnx_stored.is_float(attribute):
        return np.array(attribute.number(3), np.int64) if single else attribute.integers(8)
    if single:
        return np.frombuffer(bytearray(attribute.raw(2) or bytes(4)), np.float32).reshape(())
    return attribute.floats(7, np.float32)


def _typed_values(message: Message, dtype: dtypes.DType) -> Array:
    """Read values from a typed field. Dtypes without a field of their own store their bits in 32-bit integers."""
    name = dtypes.name_of(dtype)
    if name in _FLOAT_FIELDS:
        return message.floats(_FLOAT_FIELDS[name], dtype)
    return message.integers(_INTEGER_FIELDS.get(name, 5)).astype(f"u{dtype.itemsize}").view(dtype)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.file = File(path)
        self.checkpoint = Checkpoint({}, files=[path])
        self._data_file = cache(self._open_data_file)

    def _open_data_file(self, location: str, sha1: str) -> File:
        file = File(companion(self.file.path, location, "its external data file"))
        if file.path not in self.checkpoint.files:
            self.checkpoint.files.append(file.path)
        if sha1:
            import hashlib

            with file.open() as handle:
                if hashlib.file_digest(handle, "sha1").hexdigest() != sha1.lower():
                    raise Damaged(f"the checksum of {location} does not match")
        return file

    def _bytes(self, message: Message, size: int) -> Span | None:
        if message.number(14) != 1:
            return message.span(self.file, _RAW) if _RAW in message.fields else None
        place = {entry.text(1): entry.text(2) for entry in message.children(_EXTERNAL)}
        file = self._data_file(place["location"], place.get("checksum", ""))
        return Span(file, int(place.get("offset", 0)), int(place.get("length", 0)) or size)

    def add(self, name: str, message: Message) -> None:
        code, shape = message.number(2), checked_shape(message.integers(1).tolist())
        if code == _STRING:
            self.checkpoint.metadata[name] = "(strings)"
            return
        if code not in DTYPES:
            self.checkpoint.unreadable[name] = f"tensor of ONNX's dtype {code}"
            return
        if _SEGMENT in message.fields:
            self.checkpoint.unreadable[name] = "segment of a tensor"
            return
        dtype, count = dtypes.named(DTYPES[code]), math.prod(shape)
        packed = DTYPES[code].endswith("int4")
        size = (count + 1) // 2 if packed else count * dtype.itemsize
        raw, whole = self._bytes(message, size), message.span(self.file)
        if (raw.size != size) if raw else (count > 2 * whole.size):
            raise Damaged(f"the shape of {name} does not match its data")

        def load() -> Array:
            values = raw.read() if raw else _typed_values(Message(whole.read().data), dtype)
            if packed:
                pairs = values.view(np.uint8)
                values = np.stack([pairs & 15, pairs >> 4], 1).reshape(-1)[:count].view(dtype)
            return values.reshape(shape)

        self.checkpoint.tensors[name] = (
            stored_tensor(raw, shape, dtype) if raw and not packed else Tensor(shape, dtype, load)
        )

    def add_sparse(self, name: str, message: Message) -> None:
        """Add a sparse tensor in its dense form, as a runtime would load it."""
        self.add(name, message.child(1))
        if (values := self.checkpoint.tensors.pop(name, None)) is None:
            return
        shape = checked_shape(message.integers(3).tolist())
        if math.prod(shape) * values.dtype.itemsize > max(MAX_REPEATED_BYTES, 100 * values.nbytes):
            self.checkpoint.unreadable[name] = "sparse tensor that is too large to make dense"
            return
        indices = Tensor.of(np.empty(0, np.int64))
        if values.size:
            self.add(name, message.child(2))
            indices = self.checkpoint.tensors.pop(name)
        if indices.dtype.kind != "i" or indices.shape not in ((values.size,), (values.size, len(shape))):
            raise Damaged(f"the indices of {name} do not match its values")

        def load() -> Array:
            dense, places = np.zeros(math.prod(shape), values.dtype), indices.read()
            # Each is a row of coordinates, or a position in the flat tensor.
            axes = shape if places.ndim == 2 else (dense.size,)
            if ((places < 0) | (places >= np.array(axes))).any():
                raise Damaged(f"an index of {name} lies outside it")
            dense[np.ravel_multi_index(tuple(places.T), shape) if places.ndim == 2 else places] = values.read()
            return dense.reshape(shape)

        self.checkpoint.tensors[name] = Tensor(shape, values.dtype, load)


def _read(path: Path) -> Checkpoint:
    reader = _Reader(path)
    with mapped(reader.file) as model:
        if 7 not in model.fields or (8 not in model.fields and model.number(1) >= 3):
            raise Truncated("the model ends before its graph or its opsets")
        reader.checkpoint.metadata |= {entry.text(1): entry.text(2) for entry in model.children(14)}
        found, names = list(onnx_stored.in_model(model)), UniqueNames()
        has_initializers, shapes = any(stored.is_initializer for stored in found), []
        for stored in found:
            name = names.claim(stored.name)
            if has_initializers and stored.is_shape:
                shapes.append(name)
            elif stored.form is onnx_stored.Form.SPARSE:
                reader.add_sparse(name, stored.message)
            elif stored.form is onnx_stored.Form.COMPILED:
                reader.checkpoint.unreadable[name] = "model that a runtime compiled"
            elif stored.form is onnx_stored.Form.NUMBERS:
                reader.checkpoint.tensors[name] = Tensor.of(_numbers(stored.message))
            else:
                reader.add(name, stored.message)
    if shapes:
        reader.checkpoint.notes.append(f"Constants that look like shapes or axes are not listed: {some(shapes)}.")
    return reader.checkpoint


FORMAT = Format("onnx", _detect, _read)

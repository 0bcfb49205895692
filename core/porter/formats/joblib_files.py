"""joblib's pickles, in which each array's bytes follow the object that describes it."""

import bz2
import gzip
import lzma
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from porter.formats import dtypes, on_demand
from porter.formats.checkpoint import Checkpoint, checked_shape
from porter.formats.faults import MAX_EXPANSION, MAX_REPEATED_BYTES, Damaged, OverLimit, Truncated, Unsupported
from porter.formats.pickle_audit import audited
from porter.formats.pickled import Constructor, Interpreter, class_name, class_of, has_objects
from porter.formats.spans import CHUNK_BYTES, File, Span
from porter.formats.tree import Unreadable, report_rest
from porter.formats.unpickle import Blob, Global, Instance, Parser

_STREAMS: dict[bytes, Any] = {b"\x1f": gzip.open, b"B": bz2.open, b"\xfd": lzma.open, b"\x5d": lzma.open}
_LZ4 = b"\x04"
# Not torch's older container, which starts with a pickle of its magic number.
_TORCH_STREAM = rb"(?s)\x80[\2-\5](\x95.{8})?\x8a\x0a\x6c\xfc"
_CONSTRUCTORS: dict[str, Constructor] = {
    f"{package}joblib.{module}.{name}": lambda *_: Unreadable("array in a file of its own, from joblib before 0.10")
    for package in ("", "sklearn.externals.")
    for module in ("numpy_pickle", "numpy_pickle_compat")
    for name in ("NDArrayWrapper", "ZNDArrayWrapper")
}


def is_compressed_pickle(path: Path, head: bytes) -> bool:
    if head.startswith(_LZ4):
        # A frame's first bytes of data are stored as they are, after two short headers.
        return bool(re.match(rb"(?s).{11,40}?\x80[\2-\5]", head))
    try:
        start = next(_unpacked(path, head[:1], 32), b"")
    except Damaged:
        return False
    return on_demand.is_pickle(start) and not re.match(_TORCH_STREAM, start)


def read(path: Path) -> Checkpoint:
    file = File(path)
    first = file.whole().peek(1)
    if first in (b"x", _LZ4, *_STREAMS):
        file = File.spooled(lambda target: _unpack(path, first, target))
    parser = _Parser(file.whole())
    checkpoint = audited(Interpreter(_CONSTRUCTORS), parser.parse(), parser.dropped)
    report_rest(checkpoint, parser.span, parser.position)
    return checkpoint


def _unpack(path: Path, first: bytes, target: Path) -> None:
    if first == _LZ4:
        _unpack_lz4(path, target)
        return
    most = MAX_REPEATED_BYTES + MAX_EXPANSION * path.stat().st_size
    with target.open("wb") as out:
        for chunk in _unpacked(path, first, CHUNK_BYTES):
            out.write(chunk)
            if out.tell() > most:
                raise OverLimit(f"it unpacks to more than {most:,} bytes")


def _unpack_lz4(path: Path, target: Path) -> None:
    import cramjam

    try:
        # cramjam opens a file only for writing, which the source must never be.
        cramjam.lz4.decompress_into(path.read_bytes(), cramjam.File(str(target)))
    except cramjam.DecompressionError:
        raise Damaged("its compressed data is corrupt or ends early") from None


def _unpacked(path: Path, first: bytes, size: int) -> Iterator[bytes]:
    with path.open("rb") as packed:
        try:
            if first in _STREAMS:
                with _STREAMS[first](packed) as stream:
                    while chunk := stream.read(size):
                        yield chunk
                return
            while packed.peek(1):  # each dump to an open file is a stream of its own
                inflater = zlib.decompressobj()
                while not inflater.eof:
                    data = inflater.unconsumed_tail or packed.read(1 << 16)
                    if chunk := inflater.decompress(data, size):
                        yield chunk
                    elif not data:
                        raise EOFError
                packed.seek(-len(inflater.unused_data), 1)
        except EOFError:
            raise Truncated("its compressed data ends early") from None
        except (OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):
                raise  # the disk's fault; gzip and bz2 raise OSError without a number
            raise Damaged("its compressed data is corrupt") from None


class _Parser(Parser):
    """Turns each of joblib's wrappers into the instance that a plain pickle of the array would have."""

    def _apply(self, name: str, argument: Any, stack: list[Any]) -> None:
        super()._apply(name, argument, stack)
        if name == "BUILD" and class_of(stack[-1]).endswith("joblib.numpy_pickle.NumpyArrayWrapper"):
            self._attach_data(stack[-1])

    def _attach_data(self, wrapper: Instance) -> None:
        fields = dict(wrapper.state.pairs)
        shape, kind = checked_shape(fields["shape"]), fields["dtype"]
        if has_objects(kind):  # it follows as a pickle of its own
            array = self._run()
            wrapper.maker, wrapper.args, wrapper.state = array.maker, array.args, array.state
            return
        if fields.get("numpy_array_alignment_bytes") is not None:
            self._file.read(int.from_bytes(self._file.read(1), "little"))
        item_size = kind.state[5] if kind.state[5] >= 0 else _item_size(kind.args[0])
        span = Span(self.span.file, self._file.tell(), math.prod(shape) * item_size)
        self._file.seek(span.size, 1)
        wrapper.maker = Global("numpy.core.multiarray._reconstruct")
        wrapper.state = (1, shape, kind, fields["order"] == "F", Blob(span, "bytes"))


def _item_size(code: Any) -> int:
    if isinstance(code, str):
        return int(code[1:])
    if (name := class_name(code).rpartition(".")[2]) not in dtypes.NUMPY + dtypes.EXTENDED:
        raise Unsupported(f"it holds an array of the unknown dtype {name}")
    return dtypes.named(name).itemsize

"""The signatures of the formats whose readers are imported only when a file matches."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

from porter.formats import numpy_files, zips
from porter.formats.checkpoint import Checkpoint, Format
from porter.formats.faults import MALFORMED, FormatError
from porter.formats.spans import CHUNK_BYTES

_DISTRIBUTED = rb"(?s)\x80[\2-\5].{1,12}torch\.distributed\.(_shard\.)?checkpoint\.metadata.{1,4}Metadata"
_EXPORTED = r"([^/]*/)?archive_format|serialized_exported_program\.json"
_MAP = rb"([\x81-\x8f]|\xde..|\xdf\0...)"
# Perhaps lists and maps with numbers for keys, then a map whose first key is a string, or an array.
_FLAX = (
    rb"(?s)([\x91-\x9f]|\xdc..|" + _MAP + rb"[\0-\x7f])*"
    rb"(" + _MAP + rb"([\xa1-\xbf]|\xd9.)[^\0-\x1f]|(\xc7.|\xc8..|\xc9....|\xd8)\x01\x93)"
)
# zlib, gzip, bzip2, xz, lzma and lz4
_COMPRESSED = rb"\x78[\x01\x5e\x9c\xda]|\x1f\x8b|BZh\d|\xfd7zXZ|\x5d\0\0|\x04\x22\x4d\x18"
_JOBLIB_MODULE = b"joblib.numpy_pickle"


def _reader(name: str) -> Any:
    return import_module(f"porter.formats.{name}")


def _is_distributed(path: Path, head: bytes) -> bool:
    # A data file that holds one tensor is also a valid torch file, so only its name tells.
    return bool(re.match(_DISTRIBUTED, head)) or (path.suffix.lower() == ".distcp" and bool(head))


def _is_exported(path: Path, head: bytes) -> bool:
    return any(re.fullmatch(_EXPORTED, name) for name in zips.member_names(path, head))


def _mentions_joblib(path: Path, within: int) -> bool:
    with path.open("rb") as file:
        tail = b""
        while file.tell() < within and (chunk := file.read(min(within, CHUNK_BYTES))):
            if _JOBLIB_MODULE in tail + chunk:
                return True
            tail = chunk[-len(_JOBLIB_MODULE) :]
    return False


def _is_joblib(path: Path, head: bytes) -> bool:
    if re.match(_COMPRESSED, head):
        return bool(_reader("joblib_files").is_compressed_pickle(path, head))
    return numpy_files.is_pickle(head) and _mentions_joblib(path, 1 << 20)


def read_pickle(path: Path) -> Checkpoint:
    """joblib shows itself only at its first array, which may lie too far in to look for in every pickle."""
    try:
        checkpoint = numpy_files.PICKLE.read(path)
    except (FormatError, *MALFORMED):
        if not _mentions_joblib(path, path.stat().st_size):
            raise
        return JOBLIB.read(path)
    # An array of objects is a pickle within the pickle, and its end passes for that of the whole.
    if checkpoint.unreadable and _mentions_joblib(path, path.stat().st_size):
        return JOBLIB.read(path)
    return checkpoint


DISTRIBUTED = Format("torch-distributed", _is_distributed, lambda path: _reader("torch_distributed").read(path))
EXPORTED = Format("torch-export", _is_exported, lambda path: _reader("torch_export").read(path))
FLAX = Format("flax", lambda _, head: bool(re.match(_FLAX, head)), lambda path: _reader("flax_files").read(path))
GGUF = Format("gguf", lambda _, head: head.startswith(b"GGUF"), lambda path: _reader("gguf_files").read(path))
JOBLIB = Format("joblib", _is_joblib, lambda path: _reader("joblib_files").read(path))

"""The signatures of the formats whose readers are imported only when a file matches."""

import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from porter.formats import zips
from porter.formats.checkpoint import Checkpoint, Format
from porter.formats.faults import MALFORMED, FormatError
from porter.formats.spans import CHUNK_BYTES

NPY_MAGIC = b"\x93NUMPY"
#: The members by which torch's and Keras's zip archives are recognised.
TORCH_PICKLE = re.compile(r"([^/]*/)data\.pkl")
KERAS_WEIGHTS = re.compile(r"(.*/)?model(_\d+)?\.weights\.h5")
_KERAS_NPZ_WEIGHTS = r"(.*/)?model\.weights\.npz"
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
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


def _lazy(module: str, function: str) -> Callable[..., Any]:
    """Wrap a function of a reader's module, so that the module is imported at the first call."""
    return lambda *arguments: getattr(_reader(module), function)(*arguments)


def _has_member(*patterns: str | re.Pattern[str]) -> Callable[[Path, bytes], bool]:
    """Make a detector for zip archives that have a member whose name matches one of the patterns."""

    def detect(path: Path, head: bytes) -> bool:
        return any(re.fullmatch(pattern, name) for name in zips.member_names(path, head) for pattern in patterns)

    return detect


def is_pickle(head: bytes) -> bool:
    # Protocols 0 and 1 have no magic number, and start with a dict, a list or a class, perhaps inside tuples.
    return bool(re.match(rb"\x80[\2-\5]|\(*(\([dl]p|[}\]]q|c(collections\n|numpy|copy_reg\n))", head))


def _is_torch_stream(_: Path, head: bytes) -> bool:
    return _TORCH_MAGIC.to_bytes(10, "little") in head[:32] or str(_TORCH_MAGIC).encode() in head[:32]


def _is_torch_tar(_: Path, head: bytes) -> bool:
    first_names = (b"././@PaxHeader", b"sys_info", b"pickle", b"storages", b"tensors")
    return head[257:262] == b"ustar" and head.partition(b"\0")[0] in first_names


def _is_distributed(path: Path, head: bytes) -> bool:
    # A data file that holds one tensor is also a valid torch file, so only its name tells.
    return bool(re.match(_DISTRIBUTED, head)) or (path.suffix.lower() == ".distcp" and bool(head))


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
    return is_pickle(head) and _mentions_joblib(path, 1 << 20)


def _read_pickle(path: Path) -> Checkpoint:
    """Read a pickle, falling back to joblib's reader.

    A joblib file differs from a plain pickle only from its first array on, which may be too far in for detection.
    """
    try:
        checkpoint: Checkpoint = _reader("numpy_files").read_pickle(path)
    except (FormatError, *MALFORMED):
        if not _mentions_joblib(path, path.stat().st_size):
            raise
        return JOBLIB.read(path)
    # An array of objects is a pickle within the pickle, and its end passes for that of the whole.
    if checkpoint.unreadable and _mentions_joblib(path, path.stat().st_size):
        return JOBLIB.read(path)
    return checkpoint


DISTRIBUTED = Format("torch-distributed", _is_distributed, _lazy("torch_distributed", "read"))
EXPORTED = Format("torch-export", _has_member(_EXPORTED), _lazy("torch_export", "read"))
FLAX = Format("flax", lambda _, head: bool(re.match(_FLAX, head)), _lazy("flax_files", "read"))
GGUF = Format("gguf", lambda _, head: head.startswith(b"GGUF"), _lazy("gguf_files", "read"))
JOBLIB = Format("joblib", _is_joblib, _lazy("joblib_files", "read"))
KERAS_ARCHIVE = Format(
    "keras-archive", _has_member(KERAS_WEIGHTS, _KERAS_NPZ_WEIGHTS), _lazy("keras_files", "read_archive")
)
KERAS_HDF5 = Format(
    "keras-h5", lambda _, head: _HDF5_MAGIC in (head[:8], head[512:520]), _lazy("keras_files", "read_hdf5")
)
LITE = Format("tflite", lambda _, head: head[4:8] == b"TFL3", _lazy("lite_files", "read"))
NPY = Format(
    "npy",
    detect=lambda _, head: head.startswith(NPY_MAGIC),
    read=_lazy("numpy_files", "read_npy"),
    write=_lazy("numpy_files", "write_npy"),
    extensions=(".npy",),
)
NPZ = Format(
    "npz",
    detect=_has_member(r"(?s).*\.npy"),
    read=_lazy("numpy_files", "read_npz"),
    write=_lazy("numpy_files", "write_npz"),
    extensions=(".npz",),
)
ORBAX = Format("orbax", lambda _, head: bool(re.match(rb'\{\s*"tree_metadata"', head)), _lazy("orbax", "read"))
PICKLE = Format(
    "pickle",
    detect=lambda _, head: is_pickle(head),
    read=_read_pickle,
    write=_lazy("numpy_files", "write_pickle"),
    extensions=(".pkl", ".pickle"),
)
TORCH_STREAM = Format("torch-legacy", _is_torch_stream, _lazy("torch_legacy", "read_stream"))
TORCH_TAR = Format("torch-tar", _is_torch_tar, _lazy("torch_legacy", "read_tar"))
TORCH_ZIP = Format(
    "torch-zip",
    detect=_has_member(TORCH_PICKLE),
    read=_lazy("torch_zip", "read"),
    write=_lazy("torch_zip", "write"),
    extensions=(".pt", ".pth", ".bin", ".pth.tar"),
)

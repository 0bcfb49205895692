"""Tell a file's format by its content, and say what it is when it is no checkpoint."""

import re
from collections.abc import Iterable
from pathlib import Path

from porter.formats import zips
from porter.formats.checkpoint import Checkpoint, Format
from porter.formats.faults import (
    MAX_EXPANSION,
    MAX_REPEATED_BYTES,
    MAX_TENSORS,
    OverLimit,
    Truncated,
    reading,
)
from porter.support import reads
from porter.support.errors import PorterError, some

_AGAIN = "Download it again."
LFS_POINTER = rb"version https://(git-lfs|hawser)"
_IMPOSTORS = [
    (rb"\Z", f"is empty (0 bytes). {_AGAIN}"),
    (LFS_POINTER, "is a git-LFS pointer, not the weights. Fetch them with: git lfs pull"),
    (
        rb"(/annex/objects|.*\.git/annex/objects)/",
        "is a git-annex pointer, not the weights. Fetch them with: git annex get",
    ),
    (
        rb"(?is)\s*(<!--.*?-->\s*)*<(!doctype|html|head|body|meta|script|title|\?xml)",
        "is a web page (HTML or XML), not the weights. Download the file itself, from its raw or direct link.",
    ),
    (
        rb"(?s)\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!|.{257}ustar",
        "is a compressed file or an archive. Unpack it first.",
    ),
    (rb"PK\x03\x04", "is a zip archive, but not a checkpoint. Unpack it first; if it should be one, it is corrupt."),
    (rb"\0{16}", f"starts with zeros, as an incomplete download does. {_AGAIN}"),
]


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)


def read_file(path: Path, formats: Iterable[Format]) -> Checkpoint:
    with reading(path):
        head = head_of(path)
        form = next((candidate for candidate in formats if candidate.detect(path, head)), None)
        if form is None:
            if path.suffix == ".index" and head and not _is_text(head):
                raise Truncated("the index has lost its end, or is corrupt there")
            raise PorterError(f"{path} {_what_it_is(path, head)}")
        checkpoint = form.read(path)
        checkpoint.path, checkpoint.format, checkpoint.files = path, form.name, checkpoint.files or [path]
        _check_totals(checkpoint)
    reads.add(path, *checkpoint.files)
    return checkpoint


def _is_text(head: bytes) -> bool:
    return not re.search(rb"[\0-\x08\x0e-\x1a]", head)


def _what_it_is(path: Path, head: bytes) -> str:
    from porter.formats import foreign

    if known := foreign.of_file(head) or foreign.of_archive(zips.member_names(path, head)):
        return known
    for pattern, description in _IMPOSTORS:
        if re.match(pattern, head.removeprefix(b"\xef\xbb\xbf")):
            return description
    if _is_text(head) and len(head) > 8:
        start = " ".join(head.decode(errors="replace").split())[:60]
        return f"is text, not a checkpoint. It begins: {start!r}. Name the weights file instead."
    return (
        "is not a checkpoint in a format that porter reads. Save its weights as safetensors or .npz with the "
        "library that wrote it. If porter should read it, it is truncated or corrupt; download it again."
    )


def _check_totals(checkpoint: Checkpoint) -> None:
    if len(checkpoint) > MAX_TENSORS:
        raise OverLimit(f"it has more than {MAX_TENSORS:,} tensors")
    stored = sum(file.stat().st_size for file in checkpoint.files)
    claimed = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if claimed > MAX_REPEATED_BYTES + MAX_EXPANSION * stored:
        raise OverLimit(f"its {stored:,} bytes claim to hold {claimed:,}")


def require_tensors(checkpoint: Checkpoint) -> None:
    # A graph is a model even without weights.
    if not checkpoint.tensors and checkpoint.format not in ("onnx", "tflite"):
        others = sorted({*checkpoint.unreadable.values(), *checkpoint.objects.values()}) or list(checkpoint.metadata)
        only = f", only: {some(others)}" if any(others) else ""
        raise PorterError(f"{checkpoint.path} holds no tensors that porter can read{only}. Is it the weights file?")

"""torch's two older containers: a stream of pickles (until 1.6), and a tar archive (until 0.1.11)."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.faults import MAX_RANK, Damaged, Truncated
from porter.formats.pickle_audit import audited
from porter.formats.spans import File, Span
from porter.formats.torch_objects import Storage, TorchInterpreter, storage_dtype, view
from porter.formats.tree import report, report_rest
from porter.formats.unpickle import Parser

_TAR_MEMBERS = ("storages", "tensors", "pickle")
_TAR_BLOCK = 512


def _integers(parser: Parser, layout: str) -> tuple[int, ...]:
    size = struct.calcsize(layout)
    data = Span(parser.span.file, parser.span.offset + parser.position, size).peek(size)
    parser.position += size
    return struct.unpack(layout, data)


def _read_storage(parser: Parser, kind: Any) -> Storage:
    """Read a storage, which is an element count followed by the elements."""
    dtype, (count,) = storage_dtype(kind), _integers(parser, "<q")
    span = Span(parser.span.file, parser.span.offset + parser.position, count * dtype.itemsize)
    parser.position += span.size
    return Storage(span, dtype)


def _storage_slice(storage: Storage, offset: int, count: int) -> Storage:
    size = storage.dtype.itemsize
    if offset < 0 or (offset + count) * size > storage.span.size:
        raise Damaged("a view lies outside its storage")
    return Storage(Span(storage.span.file, storage.span.offset + offset * size, count * size), storage.dtype)


def _checked_key(key: Any) -> str | int:
    if not isinstance(key, str | int):
        raise Damaged("a storage has no valid key")
    return key


def read_stream(path: Path) -> Checkpoint:
    parser = Parser(File(path).whole())
    _magic, _version, _system, tree, keys = (parser.parse() for _ in range(5))
    references = [reference.key for reference in parser.references if reference.key[0] in ("storage", b"storage")]
    declared = {_checked_key(key[2]): key for key in references}
    storages = {key: _read_storage(parser, declared[_checked_key(key)][1]) for key in keys}
    for key, storage in storages.items():
        if storage.span.size != declared[key][4] * storage.dtype.itemsize:
            raise Damaged("a storage does not have the size that its tensors declare")

    def find(key: Any) -> Storage:
        storage, part = storages[_checked_key(key[2])], key[5] if len(key) > 5 else None
        return _storage_slice(storage, *part[1:]) if part else storage

    checkpoint = audited(TorchInterpreter(find), tree, parser.dropped)
    report_rest(checkpoint, parser.span, parser.position)
    return checkpoint


def _tar_members(file: File) -> Iterator[tuple[str, Span]]:
    """List the members of a tar archive.

    `tarfile.open` is avoided: it allocates whatever an extended header claims, and loops on a negative size.
    """
    import tarfile

    position = 0
    while position < file.size and any(header := Span(file, position, _TAR_BLOCK).peek(_TAR_BLOCK)):
        try:
            member = tarfile.TarInfo.frombuf(header, "utf-8", "replace")
        except tarfile.HeaderError as error:
            raise Damaged(f"a header of the tar archive is corrupt ({error})") from None
        yield member.name, Span(file, position + _TAR_BLOCK, member.size)
        position += _TAR_BLOCK + member.size + -member.size % _TAR_BLOCK


def read_tar(path: Path) -> Checkpoint:
    members = {name: Parser(span) for name, span in _tar_members(File(path)) if name in _TAR_MEMBERS}
    if len(members) < len(_TAR_MEMBERS):
        raise Truncated("the tar archive lacks torch's members; if it is an ordinary archive, unpack it")
    storages: dict[Any, Storage] = {}
    for _ in range((parser := members["storages"]).parse()):
        key, _location, kind = parser.parse()
        storages[_checked_key(key)] = _read_storage(parser, kind)
    for key, root, offset, count in parser.parse():
        storages[_checked_key(key)] = _storage_slice(storages[_checked_key(root)], offset, count)
    tensors: dict[Any, Tensor] = {}
    for _ in range((parser := members["tensors"]).parse()):
        key, storage, _kind = parser.parse()
        (rank,) = _integers(parser, "<i4x")
        if not 0 <= rank <= MAX_RANK:
            raise Damaged("a tensor's shape is not valid")
        *sizes, offset = _integers(parser, f"<{2 * rank + 1}q")
        # Scalars did not exist yet: no axes meant no elements.
        shape, strides = (sizes[:rank], sizes[rank:]) if rank else ([0], [1])
        tensors[_checked_key(key)] = view(storages[_checked_key(storage)], offset, shape, strides)
    known: dict[Any, Storage | Tensor] = {**storages, **tensors}
    parser = members["pickle"]
    checkpoint = audited(TorchInterpreter(lambda key: known[int(key)]), parser.parse(), parser.dropped)
    used = {int(reference.key) for reference in parser.references if not isinstance(reference.key, tuple)}
    for key in tensors:
        if key not in used:
            report(checkpoint, f"tensors/{key}", "tensor that nothing in the file refers to")
    return checkpoint

"""TensorFlow's V1 checkpoints: one table with the values inside, or several numbered ones."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from porter.formats import dtypes, tf_tensors
from porter.formats.checkpoint import Array, Checkpoint, Format, Shape
from porter.formats.faults import Damaged, Missing
from porter.formats.tf_table import SortedTable, is_table
from porter.formats.wire import Message

SHARD = re.compile(r"(.*)-(\d{5}|\?{5})-of-(\d{5})")


def _shards(path: Path) -> list[Path]:
    if not (numbered := SHARD.fullmatch(path.name)):
        return [path]
    paths = [path.with_name(f"{numbered[1]}-{number:05d}-of-{numbered[3]}") for number in range(int(numbered[3]))]
    for shard in paths:
        if not shard.is_file():
            raise Missing(f"its shard {shard.name}")
    return paths


def _slice(table: SortedTable, key: bytes, dtype: dtypes.DType) -> Array:
    value = table.get(key)
    if value is None:
        raise Damaged("the data of a slice is missing")
    return tf_tensors.values_of(Message(value).child(2).child(3), dtype)


def _read(path: Path) -> Checkpoint:
    checkpoint = Checkpoint({}, files=_shards(path))
    found: dict[str, tuple[Shape, dtypes.DType, list[tuple[tf_tensors.Extents, Callable[[], Array]]]]] = {}
    for table in map(SortedTable, checkpoint.files):
        for meta in Message(table.get(b"") or b"").child(1).children(1):
            name, dtype = meta.text(1), tf_tensors.dtype_of(meta.number(3))
            if meta.number(3) == tf_tensors.STRING:
                checkpoint.metadata[name] = "(strings)"
                continue
            if dtype is None:
                checkpoint.unreadable[name] = tf_tensors.unread_kind(meta.number(3))
                continue
            pieces = found.setdefault(name, (tf_tensors.shape_of(meta.child(2)), dtype, []))[2]
            for extents in map(tf_tensors.extents_of, meta.children(4)):
                pieces.append((extents, partial(_slice, table, tf_tensors.slice_key(meta.raw(1), extents), dtype)))
    stored = 32 * sum(shard.stat().st_size for shard in checkpoint.files)
    checkpoint.tensors = {name: tf_tensors.assembled(name, *found[name], stored) for name in sorted(found)}
    return checkpoint


FORMAT = Format("tf-v1", lambda path, _: is_table(path), _read)

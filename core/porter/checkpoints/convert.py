"""Put a checkpoint in another container, selecting, renaming or casting on the way."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.checkpoints.inspect import blocks
from porter.formats import dtypes, shards
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.faults import reading
from porter.formats.spans import Bytes
from porter.formats.tree import flatten, rebuilt, subtree
from porter.support import progress
from porter.support.errors import PorterError, some, unknown
from porter.support.staging import staged

_ALIASES = {
    "fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "f32": "float32",
    "float": "float32", "fp64": "float64", "double": "float64",
}  # fmt: skip
_KEEP_NESTING = ("torch-zip", "pickle", "npy")


def convert(
    registry: Registry,
    path: str,
    out: Path,
    *,
    select: str | None = None,
    prefixes: Sequence[str] = (),
    dtype: str | None = None,
    shard_size: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    form, kind = files.format_for(registry, out), _float_dtype(dtype) if dtype else None
    if shard_size:
        if form.name != "safetensors":
            raise PorterError(f"only safetensors can be sharded, and {out} is {form.name}. Leave --max-shard-size out.")
        form = replace(form, write=partial(shards.write_safetensors, limit=_bytes(shard_size)))
    source, overflow = files.open_with(registry, path), dict[Tensor, int]()
    with reading(source.path):
        tree = source.tensors if source.tree is None else source.tree
        tree = _selected(source, tree, select) if select else tree
        tree = _stripped(tree, prefixes, path) if prefixes else tree
        tree = rebuilt(tree, cache(partial(_cast, dtype=kind, overflow=overflow))) if kind else tree
        result = flatten(tree) if tree is not source.tensors and tree is not source.tree else replace(source)
    if source.tree is None:
        result.metadata, result.unreadable = source.metadata, {} if select else source.unreadable
        result.objects = source.objects
    elif "porter" in source.metadata:
        result.metadata = {"porter": source.metadata["porter"], **result.metadata}
    files.require_readable(result, path)
    if not result.tensors:
        raise PorterError(f"there are no tensors to convert in {path}. See what it holds with: porter inspect {path}")
    progress.say(f"Writing {out}")
    with staged(out, sources=source.files, may_replace=lambda _: force) as stage:
        with reading(source.path, os_errors=False):
            files.write(form, result, stage.folder / out.name)
        written = stage.commit(files.earlier_shards(out))
    return {
        "output": str(out),
        "files": [str(one) for one in written],
        "format": form.name,
        "tensors": len(result),
        "overflow": {name: overflow[one] for name, one in result.tensors.items() if overflow.get(one)},
        "notes": [*source.notes, *_losses(result, form.name, source.tree is not None)],
    }


def _losses(result: Checkpoint, format_name: str, was_nested: bool) -> Iterator[str]:
    nested = format_name in _KEEP_NESTING and was_nested
    if result.objects:
        kinds = some(sorted(set(result.objects.values())))
        yield f"Objects were not executed ({kinds}); only their {'data' if nested else 'tensors'} was kept."
    values = [name for name in result.metadata if name not in ("format", "porter")]
    if values and format_name != "safetensors" and not nested:
        yield f"Left out, as they are not tensors: {some(values)}."


def _float_dtype(name: str) -> dtypes.DType:
    known = [one for one in dtypes.NUMPY + dtypes.EXTENDED if "float" in one]
    plain = name.lower().rpartition(".")[2]
    if _ALIASES.get(plain, plain) not in known:
        raise unknown("float dtype", name, known)
    return dtypes.named(_ALIASES.get(plain, plain))


def _bytes(size: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?)b?", size.strip().lower())
    if not found:
        raise PorterError(f"--max-shard-size takes a size such as 5GB or 500MiB, not {size!r}.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def _selected(source: Checkpoint, tree: Any, key: str) -> Any:
    key = key.rstrip("/.")
    if (found := subtree(tree, key)) is not None:
        return {key.rpartition("/")[2]: found} if isinstance(found, Tensor) else found
    every = {**source.tensors, **dict.fromkeys(source.unreadable)}
    inside = {name[len(key) + 1 :]: one for name, one in every.items() if name.startswith((f"{key}/", f"{key}."))}
    if key in every:
        inside[key.rpartition("/")[2]] = every[key]
    if lost := [name for name, one in inside.items() if one is None]:
        raise PorterError(f"{source.path} holds tensors that would be lost: {some(lost)}. Make them dense.")
    if not inside:
        raise unknown(f"key in {source.path}:", key, dict.fromkeys(re.split(r"[/.]", name)[0] for name in source))
    return inside


def _stripped(tree: Any, prefixes: Sequence[str], label: str) -> Any:
    """Whole leading segments only, in any order and as often as they occur, from the keys of every dict."""
    pattern = re.compile("(?:(?:" + "|".join(re.escape(one.rstrip("/.")) for one in prefixes) + r")[/.])+(?=.)")
    used = False

    def keys(mapping: Mapping[Any, Any]) -> list[Any]:
        nonlocal used
        origins: dict[Any, Any] = {}
        for key in mapping:
            found = pattern.match(key) if isinstance(key, str) else None
            short, used = key[found.end() :] if found else key, used or bool(found)
            if origins.setdefault(short, key) != key:
                raise PorterError(f"in {label}, {origins[short]} and {key} would both become {short}. Strip less.")
        return list(origins)

    stripped = rebuilt(tree, lambda tensor: tensor, keys)
    if not used:
        # The prefix may run through containers, as `net/module.` does.
        stripped = rebuilt(flatten(tree).tensors, lambda tensor: tensor, keys)
    if not used:
        raise PorterError(f"no name in {label} starts with the segment {some(prefixes)}. See: porter inspect {label}")
    return stripped


def _cast(tensor: Tensor, dtype: dtypes.DType, overflow: dict[Tensor, int]) -> Tensor:
    """Counters, masks and other integers stay as they are."""
    if tensor.dtype == dtype or not dtypes.is_float(tensor.dtype):
        return tensor

    def stream() -> Iterator[Bytes]:
        overflow[result] = 0
        for block in blocks(tensor):
            with np.errstate(all="ignore"):
                values = (block if block.itemsize > 2 else block.astype(np.float32)).astype(dtype)
                overflow[result] += int((np.isfinite(block) & ~np.isfinite(values)).sum())
            yield values.view(np.uint8)

    def load() -> Any:
        return np.concatenate([np.empty(0, np.uint8), *stream()]).view(dtype).reshape(tensor.shape)

    result = Tensor(tensor.shape, dtype, load, stream)
    return result

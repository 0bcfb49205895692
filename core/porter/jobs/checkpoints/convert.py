"""Put a checkpoint in another container, selecting, renaming or casting on the way."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.formats import dtypes, shards
from porter.formats.checkpoint import Array, Checkpoint, Tensor
from porter.formats.faults import reading
from porter.formats.spans import Bytes
from porter.formats.tree import Placeholder, StateDict, flatten, outside_tree, rebuilt, subtree
from porter.jobs.checkpoints.inspect import blocks
from porter.jobs.delivery import Output, delivery, hand_over
from porter.support import progress, reads
from porter.support.errors import PorterError, some, typed, unknown

_ALIASES = {
    "fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "f32": "float32",
    "float": "float32", "fp64": "float64", "double": "float64",
}  # fmt: skip
_KEEP_NESTING = ("torch-zip", "pickle", "npy")


class Conversion(TypedDict):
    """What `porter convert --json` prints."""

    output: str
    files: list[str]
    format: str
    tensors: int
    #: For each tensor, how many of its values the cast made infinite.
    overflow: dict[str, int]
    notes: list[str]


@reads.command()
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
) -> Conversion:
    form = files.format_for(registry, out)
    kind = _float_dtype(dtype) if dtype else None
    if shard_size:
        if form.name != "safetensors":
            raise PorterError(f"only safetensors can be sharded, and {out} is {form.name}. Leave --max-shard-size out.")
        form = replace(form, write=partial(shards.write_safetensors, limit=_bytes(shard_size)))
    source = files.open_with(registry, path)
    overflow: dict[Tensor, int] = {}
    with reading(source.path):
        tree = original = source.tensors if source.tree is None else source.tree
        if select:
            tree = _selected(source, tree, select)
        if prefixes:
            tree = _stripped(tree, prefixes, path)
        if kind:
            tree = rebuilt(tree, cache(partial(_cast, dtype=kind, overflow=overflow)))
        result = replace(source) if tree is original else flatten(tree)
    unplaced = outside_tree(source)
    if select:
        key = select.rstrip("/.")
        unplaced = {
            name: what for name, what in unplaced.items() if name == key or name.startswith((f"{key}/", f"{key}."))
        }
    result.unreadable = result.unreadable | unplaced
    if source.tree is None:
        result.metadata = source.metadata
        result.objects = source.objects
    elif "porter" in source.metadata:
        result.metadata = {"porter": source.metadata["porter"], **result.metadata}
    files.require_readable(result, path)
    if not result.tensors:
        raise PorterError(f"there are no tensors to convert in {path}. See: {typed('inspect', path)}")
    progress.say(f"Writing {out}")
    output = _ConvertedFile(out)
    with delivery(output, force=force) as stage:
        with reading(source.path, os_errors=False):
            files.write(form, result, stage.folder / out.name)
        written = hand_over(output, stage)
    return Conversion(
        output=str(out),
        files=[str(file) for file in written],
        format=form.name,
        tensors=len(result),
        overflow={name: overflow[tensor] for name, tensor in result.tensors.items() if overflow.get(tensor)},
        notes=[*source.notes, *_losses(result, form.name, source.tree is not None)],
    )


class _ConvertedFile(Output):
    def files(self) -> list[Path]:
        """The format decides whether it is one file or several, and how they are named."""
        return []

    def leftovers(self) -> list[Path]:
        return list(files.earlier_shards(self.path))


def _losses(result: Checkpoint, format_name: str, was_nested: bool) -> Iterator[str]:
    nested = format_name in _KEEP_NESTING and was_nested
    if result.objects:
        kinds = some(sorted(set(result.objects.values())))
        yield f"Objects were not executed ({kinds}); only their {'data' if nested else 'tensors'} was kept."
    # A module with no stored version is loaded as of version 1.
    versions = [version for _, state in _state_dicts(result.tree) for version in state.versions.values()]
    if not nested and any(version not in ({}, {"version": 1}) for version in versions):
        yield "Left out: the modules' versions (_metadata), which a few torch models need to load. A .pt keeps them."
    values = [name for name in result.metadata if name not in ("format", "porter")]
    if values and format_name != "safetensors" and not nested:
        yield f"Left out, as they are not tensors: {some(values)}."


def _float_dtype(name: str) -> dtypes.DType:
    floats = [known for known in dtypes.NUMPY + dtypes.EXTENDED if "float" in known]
    plain = name.lower().rpartition(".")[2]
    plain = _ALIASES.get(plain, plain)
    if plain not in floats:
        raise unknown("float dtype", name, floats)
    return dtypes.named(plain)


def _bytes(size: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?)b?", size.strip().lower())
    if not found:
        raise PorterError(f"--max-shard-size takes a size such as 5GB or 500MiB, not {size!r}.")
    number, prefix, binary = found.groups()
    base = 1024 if binary else 1000
    return int(float(number) * base ** ("", "k", "m", "g", "t").index(prefix))


def _selected(source: Checkpoint, tree: object, key: str) -> Any:
    key = key.rstrip("/.")
    if (found := subtree(tree, key)) is not None:
        return {key.rpartition("/")[2]: found} if isinstance(found, Tensor) else found
    every = {**source.tensors, **dict.fromkeys(source.unreadable)}
    starts = (f"{key}/", f"{key}.")
    inside = {name[len(key) + 1 :]: tensor for name, tensor in every.items() if name.startswith(starts)}
    if key in every:
        inside[key.rpartition("/")[2]] = every[key]
    if lost := [name for name, tensor in inside.items() if tensor is None]:
        raise PorterError(f"{source.path} holds tensors that would be lost: {some(lost)}. Make them dense.")
    if not inside:
        raise unknown(f"key in {source.path}:", key, dict.fromkeys(re.split(r"[/.]", name)[0] for name in source))
    # The key may end inside a state dict, as `net/backbone` does.
    outer, _, module = key.rpartition("/")
    state = subtree(tree, outer) if outer else tree
    if isinstance(state, StateDict):
        own = {path: version for path, version in state.versions.items() if f"{path}.".startswith(f"{module}.")}
        return StateDict(inside, {str(path)[len(module) + 1 :]: version for path, version in own.items()})
    return inside


def _stripped(tree: object, prefixes: Sequence[str], label: str) -> Any:
    """Whole leading segments only, in any order and as often as they occur, from the keys of every dict."""
    segment = "|".join(re.escape(prefix.rstrip("/.")) for prefix in prefixes)
    pattern = re.compile(f"(?:(?:{segment})[/.])+(?=.)")
    used = False

    def keys(mapping: Mapping[object, object]) -> list[object]:
        nonlocal used
        origins: dict[object, object] = {}
        for key in mapping:
            short = key
            if isinstance(key, str) and (found := pattern.match(key)):
                short = key[found.end() :]
                used = True
            if origins.setdefault(short, key) != key:
                raise PorterError(f"in {label}, {origins[short]} and {key} would both become {short}. Strip less.")
        return list(origins)

    def versions(by_path: Mapping[object, object]) -> dict[object, object]:
        # Parents come first, so the module that a prefix names takes the place of its wrapper.
        renamed: dict[object, object] = {}
        for path, version in by_path.items():
            found = pattern.match(f"{path}.x")
            renamed[str(path)[found.end() :] if found else path] = version
        return renamed

    stripped = rebuilt(tree, lambda tensor: tensor, keys, versions)
    if not used:
        # The prefix may run through containers, as `net/module.` does.
        flat = flatten(tree)
        files.require_readable(flat, label)
        by_path = {
            f"{name}/{path}".strip("/"): version
            for name, state in _state_dicts(tree)
            for path, version in state.versions.items()
        }
        stripped = rebuilt(
            StateDict(flat.tensors, by_path) if by_path else flat.tensors, lambda tensor: tensor, keys, versions
        )
    if not used:
        raise PorterError(
            f"no name in {label} starts with the segment {some(prefixes)}. See: {typed('inspect', label)}"
        )
    return stripped


def _state_dicts(tree: object, name: str = "") -> Iterator[tuple[str, StateDict]]:
    if isinstance(tree, StateDict):
        yield name, tree
    elif isinstance(tree, Placeholder):
        yield from _state_dicts(tree.contents, name)
    elif isinstance(tree, Mapping | list | tuple):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _state_dicts(child, f"{name}/{key}" if name else str(key))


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

    def load() -> Array:
        return np.concatenate([np.empty(0, np.uint8), *stream()]).view(dtype).reshape(tensor.shape)

    result = Tensor(tensor.shape, dtype, load, stream)
    return result

"""What is in a checkpoint."""

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from porter.catalogue.registry import Registry
from porter.formats import dtypes
from porter.formats.checkpoint import Array, Checkpoint, Tensor
from porter.formats.faults import reading
from porter.formats.onnx_graph import outline
from porter.mapping import names
from porter.mapping.listing import listing_of
from porter.mapping.recognise import Choices, candidates
from porter.support.errors import PorterError, nearest

_BLOCK = 1 << 20


def select(checkpoint: Checkpoint, pattern: str | None) -> list[str]:
    """The names that a glob matches, or else that contain the text."""
    if pattern is None:
        return list(checkpoint)
    spellings = {name: (name, checkpoint.real_names.get(name, name)) for name in checkpoint}
    found = [
        name for name, both in spellings.items() if any(one == pattern or fnmatchcase(one, pattern) for one in both)
    ]
    found = found or [name for name, both in spellings.items() if any(pattern in one for one in both)]
    if not found:
        close = nearest(pattern, list(checkpoint)[:20_000])
        hint = f"Nearest: {', '.join(close)}" if close else "Leave --filter out to see them all."
        raise PorterError(f"no tensor in {checkpoint.path} matches {pattern!r}. {hint}")
    return found


def blocks(tensor: Tensor) -> Iterator[Array]:
    """The flat values, in pieces that are small even once widened."""
    for chunk in tensor.chunks():
        values = chunk.view(tensor.dtype)
        yield from (values[start : start + _BLOCK] for start in range(0, values.size, _BLOCK))


def statistics(tensor: Tensor) -> dict[str, Any]:
    """Over the finite values; the others are counted."""
    count = nan = infinite = 0
    mean, squares, low, high = 0.0, 0.0, math.inf, -math.inf
    for block in blocks(tensor):
        with np.errstate(all="ignore"):
            values = (np.abs(block) if block.dtype.kind == "c" else block).astype(np.float64)
            nan, infinite = nan + int(np.isnan(values).sum()), infinite + int(np.isinf(values).sum())
            if (values := values[np.isfinite(values)]).size:
                shift, total = float(values.mean()) - mean, count + values.size
                squares += float(values.var()) * values.size + shift * shift * count * values.size / total
                mean, count = mean + shift * values.size / total, total
                low, high = min(low, float(values.min())), max(high, float(values.max()))
    found = {"min": low, "max": high, "mean": mean, "std": math.sqrt(squares / max(count, 1))}
    return {**(found if count else dict.fromkeys(found)), "nan": nan, "inf": infinite}


def matches(registry: Registry, checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The installed flavours of which the file holds every tensor."""
    listing, found = listing_of(checkpoint)[0], []
    for plugin, architecture in registry.unvalidated.values():
        try:
            if architecture.lookalike and architecture.lookalike(listing):
                continue
            readings = candidates(architecture, architecture.flavours, listing, Choices())
        except PorterError:
            continue
        except Exception as error:
            registry.problems.append((plugin, f"failed on this file: {type(error).__name__}: {error}"))
            continue
        found += [
            {
                "architecture": architecture.name,
                "flavour": one.model.flavour.name,
                "prefix": one.prefix,
                "model": str(one.model),
            }
            for one in readings
            if one.complete
        ]
    return found


def describe(
    registry: Registry, checkpoint: Checkpoint, pattern: str | None, *, sha256: bool, stats: bool, values: bool
) -> dict[str, Any]:
    rows = []
    with reading(checkpoint.path):
        for name in select(checkpoint, pattern):
            tensor = checkpoint.tensors[name]
            row = {"name": name, "shape": tensor.shape, "dtype": dtypes.name_of(tensor.dtype)}
            row |= {"sha256": tensor.sha256() if sha256 else None}  # type: ignore[dict-item]
            extra = {
                "real_name": checkpoint.real_names.get(name),
                "role": names.role(name),
                "stats": statistics(tensor) if stats else None,
                "values": _listed(tensor) if values else None,
            }
            rows.append(row | {key: value for key, value in extra.items() if value is not None})
    tensors = checkpoint.tensors.values()
    return {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "totals": {
            "tensors": len(tensors),
            "values": sum(one.size for one in tensors),
            "bytes": sum(one.nbytes for one in tensors),
        },
        "matches": matches(registry, checkpoint),
        "metadata": checkpoint.metadata,
        "objects": checkpoint.objects,
        "unreadable": checkpoint.unreadable,
        "notes": checkpoint.notes,
        **({"graph": outline(checkpoint.path)} if checkpoint.format == "onnx" else {}),
        "tensors": rows,
    }


def _listed(tensor: Tensor) -> Any:
    # A tensor with no values may still claim a billion empty rows.
    return dtypes.readable(tensor.read()).tolist() if tensor.size else []

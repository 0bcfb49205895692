"""What is in a checkpoint."""

import math
import shlex
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NotRequired, TypedDict

import numpy as np

from porter.catalogue import identifying
from porter.catalogue.registry import Registry
from porter.formats import dtypes, lite_files, on_demand, onnx_graph, onnx_weights
from porter.formats.checkpoint import Array, Checkpoint, Shape, Tensor
from porter.formats.faults import reading
from porter.mapping import names
from porter.mapping.recognise import Found
from porter.support.errors import PorterError, nearest

_BLOCK = 1 << 20
_OUTLINES = {onnx_weights.FORMAT.name: onnx_graph.outline, on_demand.LITE.name: lite_files.outline}


class Statistics(TypedDict):
    #: None if no value is finite.
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    inf: int


class TensorRow(TypedDict):
    name: str
    shape: Shape
    dtype: str
    sha256: str | None
    real_name: NotRequired[str]
    role: NotRequired[str]
    stats: NotRequired[Statistics]
    values: NotRequired[object]


class ArchitectureMatch(TypedDict):
    architecture: str
    flavour: str
    prefix: str
    model: str


class Totals(TypedDict):
    tensors: int
    values: int
    bytes: int


class _Summary(TypedDict):
    path: str
    format: str
    totals: Totals
    matches: list[ArchitectureMatch]
    command: str | None
    metadata: dict[str, object]
    objects: dict[str, str]
    unreadable: dict[str, str]
    notes: list[str]
    graph: NotRequired[dict[str, Any]]


class Description(_Summary):
    """What `porter inspect --json` prints."""

    tensors: list[TensorRow]


def select(checkpoint: Checkpoint, pattern: str | None) -> list[str]:
    """Return the names that match the glob or, if none does, those that contain it as text."""
    if pattern is None:
        return list(checkpoint)
    globbed, containing = [], []
    for name in checkpoint:
        spellings = (name, checkpoint.real_names.get(name, name))
        if any(spelling == pattern or fnmatchcase(spelling, pattern) for spelling in spellings):
            globbed.append(name)
        elif any(pattern in spelling for spelling in spellings):
            containing.append(name)
    found = globbed or containing
    if not found:
        close = nearest(pattern, list(checkpoint)[:20_000])
        hint = f"Nearest: {', '.join(close)}" if close else "Leave --filter out to see them all."
        raise PorterError(f"no tensor in {checkpoint.path} matches {pattern!r}. {hint}")
    return found


def blocks(tensor: Tensor) -> Iterator[Array]:
    """Yield the flat values in pieces that stay small even as float64."""
    for chunk in tensor.chunks():
        values = chunk.view(tensor.dtype)
        yield from (values[start : start + _BLOCK] for start in range(0, values.size, _BLOCK))


def statistics(tensor: Tensor) -> Statistics:
    """Compute statistics over the finite values, and count the NaNs and infinities."""
    count = nan = infinite = 0
    mean = squares = 0.0
    low, high = math.inf, -math.inf
    for block in blocks(tensor):
        with np.errstate(all="ignore"):
            values = (np.abs(block) if block.dtype.kind == "c" else block).astype(np.float64)
            nan += int(np.isnan(values).sum())
            infinite += int(np.isinf(values).sum())
            values = values[np.isfinite(values)]
            if not values.size:
                continue
            # Merging means and squared deviations loses less precision than summing squares.
            shift = float(values.mean()) - mean
            total = count + values.size
            squares += float(values.var()) * values.size + shift * shift * count * values.size / total
            mean += shift * values.size / total
            count = total
            low, high = min(low, float(values.min())), max(high, float(values.max()))
    if not count:
        return Statistics(min=None, max=None, mean=None, std=None, nan=nan, inf=infinite)
    return Statistics(min=low, max=high, mean=mean, std=math.sqrt(squares / count), nan=nan, inf=infinite)


def _matches(held: list[Found]) -> list[ArchitectureMatch]:
    """List the flavours that the file matches completely or, failing that, in all but a head."""
    complete = [found for found in held if found.complete]
    return [
        ArchitectureMatch(
            architecture=model.architecture.name, flavour=model.flavour.name, prefix=prefix, model=str(model)
        )
        for model, prefix in ((found.model, found.prefix) for found in complete or held)
    ]


def _port_command(checkpoint: Checkpoint, address: str | None, held: list[Found]) -> str | None:
    """Suggest the command that would port this file."""
    path = shlex.quote(address or str(checkpoint.path))
    is_model = identifying.whole_model(checkpoint) is not None
    if held:
        best = held[0]
        leave = " --option leave='*'" if best.unused and not best.intruders and not is_model else ""
        return f"porter port {best.model.architecture.name} {path}{leave}"
    return f"porter translate {path} -o model.pt" if is_model else None


def describe(
    registry: Registry,
    checkpoint: Checkpoint,
    pattern: str | None,
    *,
    sha256: bool,
    stats: bool,
    values: bool,
    address: str | None = None,
) -> Description:
    """Describe a checkpoint. `address` is what the user typed, which for a download is not the checkpoint's path."""
    with reading(checkpoint.path):
        selected = select(checkpoint, pattern)
        rows = [_row(checkpoint, name, sha256=sha256, stats=stats, values=values) for name in selected]
    tensors = checkpoint.tensors.values()
    held = [likeness.found for likeness in identifying.likenesses(registry, checkpoint) if likeness.found.has_body]
    summary = _Summary(
        path=str(checkpoint.path),
        format=checkpoint.format,
        totals=Totals(
            tensors=len(tensors),
            values=sum(tensor.size for tensor in tensors),
            bytes=sum(tensor.nbytes for tensor in tensors),
        ),
        matches=_matches(held),
        command=_port_command(checkpoint, address, held),
        metadata=checkpoint.metadata,
        objects=checkpoint.objects,
        unreadable=checkpoint.unreadable,
        notes=checkpoint.notes,
    )
    if outline := _OUTLINES.get(checkpoint.format):
        summary["graph"] = outline(checkpoint.path)
    return {**summary, "tensors": rows}


def _row(checkpoint: Checkpoint, name: str, *, sha256: bool, stats: bool, values: bool) -> TensorRow:
    tensor = checkpoint.tensors[name]
    row = TensorRow(name=name, shape=tensor.shape, dtype=dtypes.name_of(tensor.dtype), sha256=None)
    if sha256:
        row["sha256"] = tensor.sha256()
    if name in checkpoint.real_names:
        row["real_name"] = checkpoint.real_names[name]
    if role := names.role(name):
        row["role"] = role
    if stats:
        row["stats"] = statistics(tensor)
    if values:
        # A tensor with no values may still claim a billion empty rows.
        row["values"] = dtypes.readable(tensor.read()).tolist() if tensor.size else []
    return row

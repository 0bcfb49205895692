"""What inspect and diff show."""

import reprlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from porter.formats.checkpoint import Checkpoint
from porter.formats.dtypes import readable
from porter.mapping import names
from porter.support.text import entry, table

if TYPE_CHECKING:
    from porter.jobs.checkpoints.diff import Change, CheckpointDifference
    from porter.jobs.checkpoints.inspect import ArchitectureMatch, Description, Statistics, TensorRow

_MOST = 12
_HEADING = ("name", "shape", "dtype", "real name", "role", "min", "max", "mean", "std", "NaN", "inf", "sha256", "count")


def _size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.4g} {unit}"


def _shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def _truncated(lines: list[str], most: int = _MOST) -> list[str]:
    if len(lines) <= most:
        return lines
    return [*lines[:most], f"and {len(lines) - most:,} more; --json shows all"]


def of_checkpoint(found: "Description", values: Checkpoint | None, *, fold: bool) -> Iterator[str]:
    totals = found["totals"]
    amount = f"{totals['tensors']:,} tensors, {totals['values']:,} values, {_size(totals['bytes'])}"
    yield f"{found['path']}: {found['format']}, {amount}"
    yield from entry("matches", [_match(match) for match in found["matches"]])
    yield from entry("port it", [found["command"]] if found["command"] else [])
    yield from entry("metadata", _truncated(_metadata(found["metadata"])))
    objects = [f"{name or 'the whole file'}: {kind}, not executed" for name, kind in found["objects"].items()]
    yield from entry("objects", _truncated(objects))
    yield from entry("not read", _truncated([f"{name}: {kind}" for name, kind in found["unreadable"].items()]))
    yield from entry("note", found["notes"])
    if "graph" in found:
        yield from _graph(found["graph"], nodes=fold)
    yield ""
    if found["tensors"]:
        yield from _tensors(found["tensors"], values, fold=fold)


def _match(match: "ArchitectureMatch") -> str:
    return f"{match['model']}, under {match['prefix']}" if match["prefix"] else match["model"]


def _metadata(metadata: dict[str, object]) -> list[str]:
    short = reprlib.Repr()
    short.maxstring = 80
    # What stands at the top, such as the epoch, matters more than an optimizer's settings.
    by_depth = sorted(metadata, key=lambda name: name.count("/"))
    return [f"{name} = {short.repr(metadata[name])}" for name in by_depth]


def _graph(graph: dict[str, Any], *, nodes: bool) -> Iterator[str]:
    if "opsets" in graph:
        opsets = ", ".join(f"{domain} {version}" for domain, version in graph["opsets"].items())
        versions = f"IR {graph['ir_version']}; opset {opsets}"
    else:
        versions = f"schema {graph['schema_version']}"
    if graph["producer"]:
        versions += f"; by {graph['producer']}"
    yield from entry("versions", [versions])
    for side in ("inputs", "outputs"):
        yield from entry(side, [f"{value['name']}: {value['dtype']} {_shape(value['shape'])}" for value in graph[side]])
    if nodes:
        rows = [("node", "op", "tensors")]
        for node in graph["nodes"]:
            flow = f"{', '.join(node['inputs'])} -> {', '.join(node['outputs'])}"
            rows.append((node["name"] or "-", node["op"], flow))
        yield ""
        yield from table(rows)


def _tensors(rows: list["TensorRow"], values: Checkpoint | None, *, fold: bool) -> Iterator[str]:
    named = [(row["name"], _cells(row)) for row in rows]
    counted = names.folded(named) if fold else [(name, cells, 1) for name, cells in named]
    grid = []
    for name, cells, count in counted:
        assert isinstance(cells, tuple)
        grid.append((name, *cells, f"× {count}" if count > 1 else ""))
    filled_columns = [column for column in zip(_HEADING, *grid, strict=True) if any(column[1:])]
    lines = table(list(zip(*filled_columns, strict=True)))
    yield next(lines)
    for line, (name, _, _) in zip(lines, counted, strict=True):
        yield line
        if values is not None:
            for part in np.array2string(readable(values[name]), max_line_width=116).splitlines():
                yield f"    {part}"


def _cells(row: "TensorRow") -> tuple[str, ...]:
    real = row.get("real_name", "")
    # Where the stored name shows the real one, a second column would only stop rows from folding.
    if row["name"].removesuffix(":0").endswith(real):
        real = ""
    stats = _statistics(row.get("stats"))
    return (_shape(row["shape"]), row["dtype"], real, row.get("role", ""), *stats, row["sha256"] or "")


def _statistics(stats: "Statistics | None") -> list[str]:
    if stats is None:
        return ["", "", "", "", "", ""]
    numbers = (stats["min"], stats["max"], stats["mean"], stats["std"])
    cells = ["" if number is None else f"{number:.4g}" for number in numbers]
    return [*cells, str(stats["nan"]), str(stats["inf"])]


def of_diff(found: "CheckpointDifference", first: str, second: str) -> Iterator[str]:
    changed, only_a, only_b = found["changed"], found["only_a"], found["only_b"]
    if found["passed"]:
        yield f"Same: all {found['same']:,} tensors"
    else:
        unpaired = f"{len(only_a):,} only in A ({first}), {len(only_b):,} only in B ({second})"
        yield f"Different: {found['same']:,} same, {len(changed):,} changed, {unpaired}"
    worst_first = sorted(changed, key=_error_for_sorting, reverse=True)
    yield from entry(
        "changed", _truncated([f"{change['name']}: {_describe_change(change)}" for change in worst_first], 40)
    )
    yield from entry("only in A", _truncated(names.brief(only_a), 40))
    yield from entry("only in B", _truncated(names.brief(only_b), 40))
    yield from entry("metadata", _truncated([f"{name} differs" for name in found["metadata_changed"]], 5))


def _error_for_sorting(change: "Change") -> float:
    return np.inf if change["error"] is None else change["error"]


def _describe_change(change: "Change") -> str:
    shape, other_shape = change["shapes"]
    if shape != other_shape:
        return f"shape {_shape(shape)} against {_shape(other_shape)}"
    values = "equal values"
    if change["count"]:
        largest, error = _gap(change["max_abs"]), _gap(change["error"])
        values = f"{change['count']:,} values differ, by up to {largest}; relative error {error}"
    dtype, other_dtype = change["dtypes"]
    return values if dtype == other_dtype else f"{dtype} against {other_dtype}; {values}"


def _gap(size: float | None) -> str:
    return "not finite" if size is None else f"{size:.2g}"

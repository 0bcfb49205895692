"""What inspect and diff show."""

import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from porter.cli.terminal import entry, table
from porter.formats.checkpoint import Checkpoint
from porter.formats.dtypes import readable
from porter.mapping import names

_MOST = 12


def _size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.4g} {unit}"


def _shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def _first(lines: list[str], most: int = _MOST) -> list[str]:
    return lines[:most] + [f"and {len(lines) - most:,} more; --json shows all"] * (len(lines) > most)


def of_checkpoint(found: dict[str, Any], values: Checkpoint | None, *, fold: bool) -> Iterator[str]:
    totals, short = found["totals"], reprlib.Repr()
    short.maxstring = 80
    amount = f"{totals['tensors']:,} tensors, {totals['values']:,} values, {_size(totals['bytes'])}"
    yield f"{found['path']}: {found['format']}, {amount}"
    yield from entry(
        "matches", [one["model"] + f", under {one['prefix']}" * bool(one["prefix"]) for one in found["matches"]]
    )
    # What stands at the top, such as the epoch, matters more than an optimizer's settings.
    metadata = sorted(found["metadata"].items(), key=lambda item: item[0].count("/"))
    yield from entry("metadata", _first([f"{name} = {short.repr(value)}" for name, value in metadata]))
    objects = [f"{name or 'the whole file'}: {kind}, not executed" for name, kind in found["objects"].items()]
    yield from entry("objects", _first(objects))
    yield from entry("not read", _first([f"{name}: {kind}" for name, kind in found["unreadable"].items()]))
    yield from entry("note", found["notes"])
    yield from _graph(found["graph"], nodes=fold) if "graph" in found else ()
    yield ""
    rows = [(row["name"], _cells(row)) for row in found["tensors"]]
    lines = [(name, cells, 1) for name, cells in rows] if not fold else names.folded(rows)
    heading = (
        "name",
        "shape",
        "dtype",
        "real name",
        "role",
        "min",
        "max",
        "mean",
        "std",
        "NaN",
        "inf",
        "sha256",
        "count",
    )
    grid = [(name, *cells, f"× {count}" if count > 1 else "") for name, cells, count in lines]  # type: ignore[misc]
    columns = [column for column in zip(heading, *grid, strict=True) if any(column[1:])]
    text = table(list(zip(*columns, strict=True)))
    yield from [next(text)] if columns else []
    for line, (name, _, _) in zip(text, lines, strict=True):
        yield line
        if values is not None:
            yield from (f"    {part}" for part in np.array2string(readable(values[name]), 116).splitlines())


def _graph(graph: dict[str, Any], *, nodes: bool) -> Iterator[str]:
    opsets = ", ".join(f"{domain} {version}" for domain, version in graph["opsets"].items())
    yield from entry(
        "versions",
        [f"IR {graph['ir_version']}; opset {opsets}" + f"; by {graph['producer']}" * bool(graph["producer"])],
    )
    for side in ("inputs", "outputs"):
        yield from entry(side, [f"{one['name']}: {one['dtype']} {_shape(one['shape'])}" for one in graph[side]])
    if nodes:
        rows = [
            (one["name"] or "-", one["op"], f"{', '.join(one['inputs'])} -> {', '.join(one['outputs'])}")
            for one in graph["nodes"]
        ]
        yield from ["", *table([("node", "op", "tensors"), *rows])]


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    stats = row.get("stats", {})
    numbers = ["" if stats.get(key) is None else f"{stats[key]:.4g}" for key in ("min", "max", "mean", "std")]
    counts = [str(stats.get(key, "")) for key in ("nan", "inf")]
    real = row.get("real_name", "")
    # Where the stored name shows the real one, a second column would only stop rows from folding.
    real = "" if row["name"].removesuffix(":0").endswith(real) else real
    return (_shape(row["shape"]), row["dtype"], real, row.get("role", ""), *numbers, *counts, row["sha256"] or "")


def of_diff(found: dict[str, Any], first: str, second: str) -> Iterator[str]:
    changed, only_a, only_b = (len(found[key]) for key in ("changed", "only_a", "only_b"))
    counts = f"{changed:,} changed, {only_a:,} only in A ({first}), {only_b:,} only in B ({second})"
    yield f"Same: all {found['same']:,} tensors" if found["passed"] else f"Different: {found['same']:,} same, {counts}"
    worst = sorted(found["changed"], key=lambda one: -np.inf if one["error"] is None else -one["error"])
    yield from entry("changed", _first([f"{one['name']}: {_how(one)}" for one in worst], 40))
    yield from entry("only in A", _first(names.brief(found["only_a"]), 40))
    yield from entry("only in B", _first(names.brief(found["only_b"]), 40))
    yield from entry("metadata", _first([f"{name} differs" for name in found["metadata_changed"]], 5))


def _how(change: dict[str, Any]) -> str:
    (shape, other_shape), (dtype, other_dtype) = change["shapes"], change["dtypes"]
    if shape != other_shape:
        return f"shape {_shape(shape)} against {_shape(other_shape)}"
    error, largest = ("not finite" if change[key] is None else f"{change[key]:.2g}" for key in ("error", "max_abs"))
    values = f"{change['count']:,} values differ, by up to {largest}; relative error {error}"
    kinds = f"{dtype} against {other_dtype}; " if dtype != other_dtype else ""
    return kinds + (values if change["count"] else "equal values")

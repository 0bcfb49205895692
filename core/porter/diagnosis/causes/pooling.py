"""Detect a pool with a different padding or stride, or that counts its padding differently."""

from typing import NamedTuple

import numpy as np

from porter.diagnosis import readings, windows
from porter.diagnosis.site import Finding, Site, contrast
from porter.running.trace import Call
from porter.support.arrays import Array

_CHANNELS = 6
_SIZES = (2, 3, 4, 5, 7, 1)


class _Pool(NamedTuple):
    kind: str
    size: int


#: For each pool that could explain a step, the strides and paddings with which it does.
Readings = dict[_Pool, list[windows.WindowPlacement]]


def _pooled(x: Array, size: int) -> dict[tuple[str, str], Array]:
    """Pool x at stride 1, for each kind of pool and each way to treat the padding."""
    kernel = (size,) * (x.ndim - 1)
    margins = (size - 1,) * (x.ndim - 1)

    def stack(values: Array, fill: float) -> Array:
        padded = windows.padded(values, margins, fill=fill)
        return np.stack([seen for _, seen in windows.shifted(padded, kernel, (1,) * len(kernel))])

    zeros = stack(x, 0)
    return {
        ("max", "ignores the padding"): stack(x, -np.inf).max(0),
        ("max", "pads with zeros"): zeros.max(0),
        ("average", "leaves the padding out of the count"): zeros.sum(0) / stack(np.ones_like(x[:1]), 0).sum(0),
        ("average", "counts the padding"): zeros.mean(0),
    }


def _pools_between(x: Array, y: Array) -> Readings:
    """Find the pools that map x to y. Both have their channels first."""
    found: Readings = {}
    lively = np.argsort(-x[0].reshape(x.shape[1], -1).std(1))[:_CHANNELS]
    sizes = _SIZES[:3] if x.ndim > 4 else _SIZES
    for size in sizes:
        margins = (size - 1,) * (x.ndim - 2)
        for (kind, padding), full in _pooled(x[0, lively], size).items():
            if fits := list(windows.locate(full, margins, y[0, lively], padding)):
                found.setdefault(_Pool(kind, size), []).extend(fits)
    return found


def _find_pool(start: Array, steps: list[Call]) -> tuple[Call | None, Readings]:
    """Find the last step that pools `start`, and the pools that could explain it."""
    pools = [call for call in steps if "pool" in call.label.lower() and call.outputs[0].ndim == start.ndim]
    # A later step of the same shape may correct the pool's count.
    steps = [call for call in steps if any(call.outputs[0].shape == pool.outputs[0].shape for pool in pools)]
    for call in reversed(steps):
        output = call.outputs[0]
        for x in (start, np.moveaxis(start, -1, 1)):
            for y in (output, np.moveaxis(output, -1, 1)):
                if x.shape[:2] == y.shape[:2] and (found := _pools_between(x, y)):
                    # Report the first step with this output, since later ones only pass it on.
                    return next(step for step in steps if np.array_equal(step.outputs[0], output)), found
    return None, {}


def explain(site: Site) -> Finding | None:
    ours, theirs = site.lead_up(site.target), site.lead_up(site.source)
    # On a flat input, a pool may give its input back, and so seem to agree already.
    their_steps = theirs.steps or [
        call for call in theirs.starts if call.inputs and np.array_equal(call.inputs[0], call.outputs[0])
    ]
    for start in site.agreed_values(ours.starts):
        if start.ndim < 3:
            continue
        _, wanted = _find_pool(start, their_steps)
        call, found = _find_pool(start, ours.steps)
        if not wanted or call is None:
            continue
        at = site.module_of(call)
        where = at if call.is_layer else f"the {call.label} before {at}"
        shared = next((pool for pool in wanted if pool in found), None)
        if shared is None:
            their_pool, our_pool = next(iter(wanted)), next(iter(found))
            source, target = (f"takes the {pool.kind} of {pool.size}" for pool in (their_pool, our_pool))
            return contrast("operation", source, f"{target}, in {where}", "Pool as the source does.", at)
        if difference := readings.difference(wanted[shared], found[shared], windows.words):
            kind = "stride" if "stride" in difference.fields else "pool-padding"
            change = f"Use the source's {kind.removeprefix('pool-')} in {where}."
            return contrast(kind, f"pool {difference.source}", f"pool {difference.target}", change, at)
    return None

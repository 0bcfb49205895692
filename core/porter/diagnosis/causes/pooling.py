"""A pool with other padding, another way to count it, or another stride."""

import numpy as np

from porter.diagnosis import windows
from porter.diagnosis.site import Finding, Site
from porter.running.trace import Call
from porter.support.arrays import Array

_CHANNELS = 6
_SIZES = (2, 3, 4, 5, 7, 1)


def _pooled(x: Array, size: int) -> dict[tuple[str, str], Array]:
    kernel, margins = (size,) * (x.ndim - 1), (size - 1,) * (x.ndim - 1)

    def stack(values: Array, fill: float) -> Array:
        padded = windows.padded(values, margins, constant_values=fill)
        return np.stack([seen for _, seen in windows.shifted(padded, kernel, (1,) * len(kernel))])

    zeros = stack(x, 0)
    return {
        ("max", "ignored"): stack(x, -np.inf).max(0),
        ("max", "zeros"): zeros.max(0),
        ("average", "left out of the count"): zeros.sum(0) / stack(np.ones_like(x[:1]), 0).sum(0),
        ("average", "counted"): zeros.mean(0),
    }


def _readings(start: Array, steps: list[Call]) -> tuple[Call | None, dict[tuple[str, int], list[windows.Window]]]:
    """The last step that is a pool of `start`, and the pools that it may be, by their kind and size."""
    pools = [call for call in steps if "pool" in call.label.lower() and call.outputs[0].ndim == start.ndim]
    # A later step of the same shape may correct the pool's count.
    steps = [call for call in steps if any(call.outputs[0].shape == pool.outputs[0].shape for pool in pools)]
    for call in reversed(steps):
        found: dict[tuple[str, int], list[windows.Window]] = {}
        for x in (start, np.moveaxis(start, -1, 1)):
            for y in (call.outputs[0], np.moveaxis(call.outputs[0], -1, 1)):
                if x.shape[:2] != y.shape[:2] or found:
                    continue
                lively = np.argsort(-x[0].reshape(x.shape[1], -1).std(1))[:_CHANNELS]
                for size in _SIZES[: 3 if x.ndim > 4 else None]:
                    for (kind, padding), full in _pooled(x[0, lively], size).items():
                        if fits := list(windows.locate(full, (size - 1,) * (x.ndim - 2), y[0, lively], padding)):
                            found.setdefault((kind, size), []).extend(fits)
        if found:
            # A step that changes nothing is not the pool.
            return next(one for one in steps if np.array_equal(one.outputs[0], call.outputs[0])), found
    return None, {}


def explain(site: Site) -> Finding | None:
    (starts, ours), (their_starts, theirs) = site.lead_up(site.target), site.lead_up(site.source)
    # On a flat input, a pool may give its input back, and so seem to agree already.
    theirs = theirs or [
        call for call in their_starts if call.inputs and np.array_equal(call.inputs[0], call.outputs[0])
    ]
    for start in (values for call in starts if call in site.pairing.agreed for values in call.outputs):
        if start.ndim < 3:
            continue
        (_, wanted), (call, found) = _readings(start, theirs), _readings(start, ours)
        if not wanted or call is None:
            continue
        at, shared = site.module_of(call), [pool for pool in wanted if pool in found]
        where = at if call.is_layer else f"the {call.label} before {at}"
        if not shared:
            (kind, size), (our_kind, our_size) = next(iter(wanted)), next(iter(found))
            return Finding(
                "unknown", f"the source takes the {kind} of {size}, but {where} the {our_kind} of {our_size}.", at
            )
        if two := windows.nearest_two(wanted[shared[0]], found[shared[0]]):
            kind = "stride" if two[0].stride != two[1].stride else "pool-padding"
            return Finding(kind, f"the source's {shared[0][0]} pool uses {two[0]}, but {where} uses {two[1]}.", at)
    return None

"""Fit a checkpoint's names to those of the user's own class: what `strict=False` would only pretend to do."""

import collections
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from porter.mapping import names
from porter.support.errors import PorterError, nearest, some

Shapes = Mapping[str, tuple[int, ...]]
_WRAPPERS = re.compile(r"(?<![^./])(module|_orig_mod)\.")
COUNTER = "num_batches_tracked"


@dataclass
class Fit:
    #: For each of the model's tensors, the checkpoint's. Counters that it lacks are left out.
    origins: dict[str, str]
    #: What the model's names have in front of the checkpoint's.
    prefix: str
    adaptations: list[str] = field(default_factory=list)


def _only_size_one_axes(have: tuple[int, ...], want: tuple[int, ...]) -> bool:
    """A 1×3 kernel is no 3×1 kernel, so with several real axes, only trailing ones may come or go."""
    real = [size for size in have if size != 1]
    if real != [size for size in want if size != 1]:
        return False
    return len(real) <= 1 or have[: len(want)] == want[: len(have)]


def _unwrapped(shapes: Shapes, whose: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in shapes:
        if found.setdefault(short := _WRAPPERS.sub("", name), name) != name:
            raise PorterError(
                f"{whose} has both {found[short]} and {name}, which only a wrapper tells apart. Remove one."
            )
    return found


def reconcile(
    have: Shapes, want: Shapes, label: str, tied: Mapping[str, str] | None = None, prefix: str | None = None
) -> Fit:
    """`tied` gives the first name of each of the model's tensors that has several."""
    if set(have) == set(want):
        theirs = ours = {name: name for name in have}
    else:
        theirs, ours = _unwrapped(have, label), _unwrapped(want, "the model")
    common = os.path.commonprefix(list(ours))  # noqa: RUF071 - cut into whole segments next
    starts = [start for start, _ in names.splits(common)]
    index = {start: {name.removeprefix(start) for name in ours} for start in starts}
    votes = collections.Counter(
        (outer, start)
        for name in theirs
        for outer, rest in names.splits(name)
        for start in starts
        if rest in index[start]
    )
    if prefix is not None:
        votes = collections.Counter(
            {two: count for two, count in votes.items() if two[0].rstrip("./") == prefix.rstrip("./")}
        )
    best = [two for two, count in votes.items() if count == max(votes.values())]
    best = [two for two in best if not names.role(two[0])] or best
    # One model matches again at each longer prefix that both sides share.
    best = [two for two in best if len(two[1]) == min(len(start) for _, start in best)]
    if len(best) > 1:
        raise PorterError(
            f"{label} fits the model under {some([repr(outer) for outer, _ in best])}. Choose one with prefix=."
        )
    outer, start = best[0] if best else ("", "")
    origins = {own: theirs[key] for name, own in ours.items() if (key := outer + name.removeprefix(start)) in theirs}
    fit = Fit(origins, next(iter(ours.values()), "").removesuffix(next(iter(ours), "").removeprefix(start)))

    groups = {name: (tied or {}).get(name, name) for name in want}
    loaded = {groups[name] for name in origins}
    absent = [name for name in want if name not in origins]
    missing = [name for name in absent if not name.endswith(COUNTER) and groups[name] not in loaded]
    container, used = outer[: outer.rfind("/") + 1], set(origins.values())
    spare = {name: key for key, name in theirs.items() if name not in used}
    inside = container if prefix is None else outer
    aside = dict.fromkeys(name for name, key in spare.items() if names.role(name) or not key.startswith(inside))
    unused = [name for name in spare if not name.endswith(COUNTER) and name not in aside]
    reshaped = [name for name, origin in origins.items() if have[origin] != want[name]]
    misshapen = [name for name in reshaped if not _only_size_one_axes(have[origins[name]], want[name])]
    if missing or unused or misshapen:
        shapes = [
            f"{origins[name]} is {have[origins[name]]}, but the model's {name} is {want[name]}" for name in misshapen
        ]
        raise PorterError(_complaint(label, missing, unused, shapes, outer))

    if renamed := next(((origin, name) for name, origin in origins.items() if origin != name), None):
        fit.adaptations.append(f"reconciled prefixes, as in {renamed[0]} -> {renamed[1]}")
    counted = {
        f"{COUNTER} left as the model has it": [name for name in absent if name.endswith(COUNTER)],
        f"{COUNTER} in the file ignored": [name for name in spare if name.endswith(COUNTER) and name not in aside],
        "tied weights loaded through their other name": [name for name in absent if not name.endswith(COUNTER)],
        "tensors beside the weights ignored": list(aside),
    }
    fit.adaptations += [
        f"{len(found)} {what} ({some(names.brief(found), 3)})" for what, found in counted.items() if found
    ]
    fit.adaptations += [f"reshaped {name} from {have[origins[name]]} to {want[name]}" for name in reshaped]
    return fit


def _complaint(label: str, missing: list[str], unused: list[str], shapes: list[str], outer: str) -> str:
    def hint(name: str) -> str:
        close = nearest(outer + name, unused[:2000], 1)
        return f"{name}   (the file has {close[0]})" if close else name

    lines = [f"{label} does not fit the model, which was left as it was"]
    for heading, items, shown in (
        ("missing", missing, map(hint, missing[:6])),
        ("unused", unused, unused[:6]),
        ("shape", shapes, shapes[:6]),
    ):
        lines += [f"  {heading:8} {item}" for item in shown] + [f"  {'':8} and {len(items) - 6} more"] * (
            len(items) > 6
        )
    return "\n".join(
        [*lines, "If the file is from another library, name its architecture; else `porter match` can find the map."]
    )

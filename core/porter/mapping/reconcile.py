"""Match a checkpoint's names to those of the user's own model, accounting for every tensor, unlike `strict=False`."""

import collections
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from porter.mapping import names
from porter.mapping.allowances import Allowances
from porter.support.errors import PorterError, nearest, some

Shapes = Mapping[str, tuple[int, ...]]
_WRAPPERS = re.compile(r"(?<![^./])(module|_orig_mod)\.")
COUNTER = names.COUNTER


@dataclass
class Fit:
    #: For each of the model's tensors, the checkpoint's. Counters that it lacks are left out.
    origins: dict[str, str]
    #: What the model's names have in front of the checkpoint's.
    prefix: str
    adaptations: list[str] = field(default_factory=list)
    #: For each tensor that the model computes itself, the checkpoint's copy, which is not loaded.
    passed_over: dict[str, str] = field(default_factory=dict)


def _only_size_one_axes(have: tuple[int, ...], want: tuple[int, ...]) -> bool:
    """Check if two shapes differ only in axes of size one.

    With several larger axes, only trailing ones may differ: a 1×3 kernel is not a 3×1 kernel.
    """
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
    have: Shapes,
    want: Shapes,
    label: str,
    tied: Mapping[str, str] | None = None,
    prefix: str | None = None,
    allowances: Allowances | None = None,
) -> Fit:
    """Pair the file's tensors (`have`) with the model's (`want`). `tied` maps a tied tensor's names to its first."""
    allowances, tied = allowances or Allowances(), tied or {}
    if set(have) == set(want):
        theirs = ours = {name: name for name in have}
    else:
        theirs, ours = _unwrapped(have, label), _unwrapped(want, "the model")
    aliases = {_WRAPPERS.sub("", alias.other): alias for alias in allowances.aliases}
    # A tied head does not keep the file of a bare model from fitting the model inside.
    common = os.path.commonprefix([name for name, own in ours.items() if own not in tied])  # noqa: RUF071 - cut later
    outer, start = _prefixes(theirs, [*ours, *aliases], common, label, prefix)
    origins = {}
    for name, own in ours.items():
        key = outer + name.removeprefix(start)
        if key in theirs:
            origins[own] = theirs[key]
    prefixed = [f"{origin} -> {name}" for name, origin in origins.items() if origin != name]
    respelled: dict[str, list[str]] = {}
    for name, alias in aliases.items():
        key = outer + name.removeprefix(start)
        if key in theirs and alias.own not in origins:
            origins[alias.own] = theirs[key]
            respelled.setdefault(alias.what, []).append(f"{theirs[key]} -> {alias.own}")

    groups = {name: tied.get(name, name) for name in want}
    loaded = {groups[name] for name in origins}
    absent = [name for name in want if name not in origins]
    missing = [name for name in absent if not name.endswith(COUNTER) and groups[name] not in loaded]
    container, used = outer[: outer.rfind("/") + 1], set(origins.values())
    spare = {name: key for key, name in theirs.items() if name not in used}
    inside = container if prefix is None else outer
    aside = dict.fromkeys(name for name, key in spare.items() if names.role(name) or not key.startswith(inside))
    unused = [name for name in spare if not name.endswith(COUNTER) and name not in aside]
    as_ours = {name: start + spare[name].removeprefix(outer) for name in unused if spare[name].startswith(outer)}
    excused, passed_over = _excused(as_ours, allowances)
    unused = [name for name in unused if name not in excused]
    reshaped = [name for name, origin in origins.items() if have[origin] != want[name]]
    misshapen = [
        f"{origins[name]} is {have[origins[name]]}, but the model's {name} is {want[name]}"
        for name in reshaped
        if name in allowances.rigid or not _only_size_one_axes(have[origins[name]], want[name])
    ]
    if missing or unused or misshapen:
        raise PorterError(_mismatch_message(label, missing, unused, misshapen, outer))

    short, full = next(iter(ours.items()), ("", ""))
    fit = Fit(origins, full.removesuffix(short.removeprefix(start)), passed_over=passed_over)
    if prefixed:
        fit.adaptations.append(f"reconciled prefixes, as in {prefixed[0]}")
    for what, pairs in respelled.items():
        fit.adaptations.append(f"{len(pairs)} tensors of {what} read under their other names, as in {pairs[0]}")
    counted = {
        f"{COUNTER} left as the model has it": [name for name in absent if name.endswith(COUNTER)],
        f"{COUNTER} in the file ignored": [name for name in spare if name.endswith(COUNTER) and name not in aside],
        "tied weights loaded through their other name": [name for name in absent if not name.endswith(COUNTER)],
        "tensors beside the weights ignored": list(aside),
    }
    for name, what in excused.items():
        counted.setdefault(f"{what} ignored", []).append(name)
    for what, found in counted.items():
        if found:
            fit.adaptations.append(f"{len(found)} {what} ({some(names.brief(found), 3)})")
    fit.adaptations += [f"reshaped {name} from {have[origins[name]]} to {want[name]}" for name in reshaped]
    return fit


def _excused(unused: Mapping[str, str], allowances: Allowances) -> tuple[dict[str, str], dict[str, str]]:
    """Find the tensors that may stay unused. `unused` maps their names in the file to those in the model.

    Return the reason for each, and `Fit.passed_over`.
    """
    computed = {_WRAPPERS.sub("", name): name for name in allowances.computed}
    rules = [(_WRAPPERS.sub("", rule.scope), rule) for rule in allowances.ignored]
    excused, passed_over = {}, {}
    for stored, name in unused.items():
        if name in computed:
            excused[stored] = "buffers that the model computes itself"
            passed_over[computed[name]] = stored
            continue
        for scope, rule in rules:
            if name.startswith(scope) and rule.pattern.search(name.removeprefix(scope)):
                excused.setdefault(stored, rule.what)
    return excused, passed_over


def _prefixes(
    theirs: Collection[str], ours: Collection[str], common: str, label: str, given: str | None
) -> tuple[str, str]:
    """Find the prefixes that the file and the model each put before the names that they share."""
    rests = {start: {name.removeprefix(start) for name in ours} for start, _ in names.splits(common)}
    votes: collections.Counter[tuple[str, str]] = collections.Counter()
    for name in theirs:
        for outer, rest in names.splits(name):
            if given is None or outer.rstrip("./") == given.rstrip("./"):
                votes.update((outer, start) for start in rests if rest in rests[start])
    if not votes:
        return "", ""
    most = max(votes.values())
    best = [pair for pair, count in votes.items() if count == most]
    best = [(outer, start) for outer, start in best if not names.role(outer)] or best
    # One model matches again at each longer prefix that both sides share.
    shortest = min(len(start) for _, start in best)
    best = [(outer, start) for outer, start in best if len(start) == shortest]
    if len(best) > 1:
        choices = some([repr(outer) for outer, _ in best])
        raise PorterError(f"{label} fits the model under {choices}. Choose one with prefix=.")
    return best[0]


def _mismatch_message(label: str, missing: list[str], unused: list[str], misshapen: list[str], outer: str) -> str:
    def hint(name: str) -> str:
        close = nearest(outer + name, unused[:2000], 1)
        return f"   (the file has {close[0]})" if close else ""

    lines = [
        f"{label} does not fit the model, which was left as it was",
        *names.headed("missing", missing, hint),
        *names.headed("unused", unused),
        *names.headed("shape", misshapen),
        "If the file is from another library, name its architecture; else `porter match` can find the map.",
    ]
    return "\n".join(lines)

"""Express fused parts and reordered rows as slots with named axes, the only form that a plugin's rules have."""

import collections
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from porter.jobs.match.placement import Pairs
from porter.jobs.match.unit import RowOrder, WeightUnit
from porter.mapping.layout import Layout, parse
from porter.running.slots import Slot
from porter.support.errors import PorterError

Pair = tuple[WeightUnit, WeightUnit]


def _refusal(unit: WeightUnit, reason: str) -> PorterError:
    name = (unit.whole or unit).name
    return PorterError(f"a plugin's rules cannot say what match did with {name}: {reason}.\nLeave --plugin out.")


def _bundles(pairs: Pairs) -> list[list[Pair]]:
    """Group the pairs that share a fused layer."""
    found: list[list[Pair]] = []
    holding: dict[WeightUnit, list[Pair]] = {}
    for pair in pairs.items():
        touched = [holding[unit.whole] for unit in pair if unit.whole in holding]
        if not touched:
            found.append([])
        bundle = touched[0] if touched else found[-1]
        if touched and touched[-1] is not bundle:
            bundle += touched[-1]
            touched[-1].clear()
        bundle.append(pair)
        holding |= {unit.whole: bundle for member in bundle for unit in member if unit.whole}
    return [bundle for bundle in found if bundle]


def _is_copied_whole(bundle: Sequence[Pair]) -> bool:
    wholes = {(ours.whole, theirs.whole) for ours, theirs in bundle}
    return len(wholes) == 1 and all(np.all(ours.rows == theirs.rows) and not ours.change for ours, theirs in bundle)


def _stacked(slot: Slot, rank: int, prefixes: Sequence[str], runs: int, order: RowOrder | None) -> Slot:
    """Split the slot's rows into one block for each prefix. `order` reorders the canonical rows into the stored."""
    if slot.layout:
        layout = parse(slot.layout)
    else:
        same = tuple((axis,) for axis in ("o", "i", *(f"w{number}" for number in range(rank)))[:rank])
        layout = Layout(same, same)
    (rows,) = layout.canonical[0]
    canonical: tuple[str, ...] = (rows,)
    stored, axes = canonical, dict(slot.axes)
    if order:
        halves, twos = (rows, "two", "angle"), (rows, "angle", "two")
        canonical, stored = (halves, twos) if order.to_pairs else (twos, halves)
        axes |= {"two": 2, "angle": order.head // 2}
    stack = (("n",),) if len(prefixes) > 1 else ()
    if stack:
        stored = ("n", *stored)
    if runs > 1:
        canonical, stored = ("run", *canonical), ("run", *stored)
        axes["run"] = runs
    if stack and len(stored) > 1:
        axes["n"] = len(prefixes)
    spread = tuple(
        tuple(name for axis in group for name in (stored if axis == rows else (axis,))) for group in layout.stored
    )
    layout = Layout((*stack, canonical, *layout.canonical[1:]), spread)
    return Slot(slot.name, tuple(prefix + slot.roles[0] for prefix in prefixes), str(layout), axes)


def _restacked(unit: WeightUnit, prefixes: Sequence[str], runs: int, order: RowOrder | None) -> list[Slot]:
    if unit.prefix and len(prefixes) == 1 and runs == 1 and not order:
        return unit.slots
    if unit.prefix or any(slot.layout.startswith("(") for slot in unit.slots):
        raise _refusal(unit, "its rows are split in two ways")
    roles = unit.roles()
    return [_stacked(slot, roles[slot.roles[0]].ndim, prefixes, runs, order) for slot in unit.slots]


def _row_orders(ours: WeightUnit, theirs: WeightUnit) -> dict[WeightUnit, RowOrder]:
    """Choose the side on which to reorder rows: the one that is not fused, since a layout covers a whole tensor."""
    change = ours.change
    if change is None:
        return {}
    if not isinstance(change, RowOrder):
        raise _refusal(ours, f"it is the source's, {change}")
    if change.turned != change.head or (ours.whole and theirs.whole):
        raise _refusal(ours, "only some of its rows are reordered")
    return {theirs: change._replace(to_pairs=not change.to_pairs)} if ours.whole else {ours: change}


def _in_blocks(bundle: Sequence[Pair]) -> dict[WeightUnit, WeightUnit]:
    """Cut the parts into blocks of their greatest common size, since stacked tensors must have one shape."""
    size = math.gcd(*(ours.shape[0] for ours, _ in bundle))
    runs, *others = {unit.whole.runs for pair in bundle for unit in pair if unit.whole} or {1}
    if others:
        raise _refusal(bundle[0][0], "the two models interleave its parts differently")
    prefixes: dict[WeightUnit, list[str]] = {}
    row_orders: dict[WeightUnit, RowOrder] = {}
    for number, (ours, theirs) in enumerate(bundle, 1):
        count = ours.shape[0] // size
        stem = (ours.prefix or theirs.prefix or (f"part{number}_" if len(bundle) > 1 else "")).removesuffix("_")
        own = [f"{stem}_{block}_" for block in range(count)] if count > 1 else [stem and f"{stem}_"]
        prefixes[ours] = prefixes[theirs] = own
        row_orders |= _row_orders(ours, theirs)
    held = collections.defaultdict[WeightUnit, list[str]](list)
    for unit in sorted(prefixes, key=lambda unit: 0 if unit.rows is None else int(unit.rows[0])):
        held[unit.whole or unit] += prefixes[unit]
    slots = {layer: _restacked(layer, own, runs, row_orders.get(layer)) for layer, own in held.items()}

    def block(unit: WeightUnit, prefix: str) -> WeightUnit:
        layer = unit.whole or unit
        return replace(layer, slots=slots[layer], prefix=prefix, parts=[], change=None)

    return {block(ours, prefix): block(theirs, prefix) for ours, theirs in bundle for prefix in prefixes[ours]}


def spelled(pairs: Pairs) -> dict[WeightUnit, WeightUnit]:
    """Restate the pairs using only slots. Raise an error for a pairing that a plugin's rules cannot express."""
    found: dict[WeightUnit, WeightUnit] = {}
    for bundle in _bundles(pairs):
        for ours, theirs in bundle:
            if ("length" in ours.roles()) != ("length" in theirs.roles()):
                raise _refusal(ours, "only one of the models has it under weight norm")
            if ours.offset != theirs.offset:
                raise _refusal(ours, "only one of the models scales by 1 + weight")
            if theirs.first_rows:
                raise _refusal(ours, "it has only the first rows of the source's table")
        ours, theirs = bundle[0]
        if _is_copied_whole(bundle):
            found[ours.whole or ours] = theirs.whole or theirs
        else:
            found |= _in_blocks(bundle)
    return found

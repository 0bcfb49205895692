"""Express fused layers and reordered rows as the stacks and layouts of a plugin's rules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from porter.jobs.match.unit import RowOrder, WeightUnit
from porter.mapping.layout import Layout, parse
from porter.running.slots import Slot

#: The source's unit and the target's.
Pair = tuple[WeightUnit, WeightUnit]


def _with_layout(unit: WeightUnit, slot: Slot, before: tuple[str, ...], after: tuple[str, ...], stack: bool) -> Slot:
    """Split the slot's row axis into `before` in the canonical layout and `after` in the stored one.

    With `stack`, the canonical tensor also gets a leading axis of pieces.
    """
    layout = parse(slot.layout, unit.call.weights[slot.name].ndim)
    if len(slot.roles) > 1 or not layout.canonical[0]:
        return slot
    rows = layout.canonical[0][0]
    before, after = (tuple(axis or rows for axis in axes) for axes in (before, after))
    canonical = (before + layout.canonical[0][1:], *layout.canonical[1:])
    stored = tuple(
        tuple(new for axis in group for new in (after if axis == rows else (axis,))) for group in layout.stored
    )
    return replace(slot, layout=str(Layout((("piece",), *canonical) if stack else canonical, stored)))


def _with_row_order(unit: WeightUnit, turn: RowOrder, *, to_pairs: bool) -> WeightUnit:
    halves, pairs = ("", "two", "half"), ("", "half", "two")
    before, after = (halves, pairs) if to_pairs else (pairs, halves)
    slots = [_with_layout(unit, slot, before, after, stack=False) for slot in unit.slots]
    return replace(unit, slots=[replace(slot, axes={**slot.axes, "two": 2, "half": turn.head // 2}) for slot in slots])


def with_turn(theirs: WeightUnit, ours: WeightUnit) -> Pair:
    """Express a RoPE reordering of rows as a layout, on a side that is not fused."""
    turn = ours.change
    if not isinstance(turn, RowOrder) or turn.turned != turn.head:
        return theirs, ours
    if not ours.whole:
        return theirs, _with_row_order(ours, turn, to_pairs=turn.to_pairs)
    return (theirs if theirs.whole else _with_row_order(theirs, turn, to_pairs=not turn.to_pairs)), ours


def _piece_size(pairs: Sequence[Pair]) -> int:
    """Return the largest number of rows that divides every contiguous run of every part."""
    edges = []
    for rows in (unit.rows for pair in pairs for unit in pair if unit.rows is not None):
        edges += [len(rows), rows[0], *rows[1:][np.diff(rows) != 1], *(np.flatnonzero(np.diff(rows) != 1) + 1)]
    return math.gcd(*map(int, edges))


def _stacked(unit: WeightUnit, pieces: Mapping[str, Sequence[str]]) -> WeightUnit:
    """Make the unit's slots stacks of pieces. `pieces` maps each prefix of its roles to the pieces' prefixes."""
    slots = []
    for slot in unit.slots:
        prefixes = {role: max((old for old in pieces if role.startswith(old)), key=len) for role in slot.roles}
        roles = tuple(new + role.removeprefix(old) for role, old in prefixes.items() for new in pieces[old])
        if len(roles) > len(slot.roles):
            slot = _with_layout(unit, slot, ("",), ("piece", ""), stack=True)
        slots.append(replace(slot, roles=roles))
    return WeightUnit(unit.name, unit.kind, unit.call, slots)


def _stacked_units(units: Sequence[WeightUnit], names: Sequence[list[str]], size: int) -> list[WeightUnit]:
    placed: dict[WeightUnit, dict[int, str]] = {}
    by_call: dict[object, dict[str, Sequence[str]]] = {}
    for unit, pieces in zip(units, names, strict=True):
        if unit.whole and unit.rows is not None:
            placed.setdefault(unit.whole, {}).update(zip(unit.rows[::size], pieces, strict=True))
        else:
            by_call.setdefault(unit.call, {})[unit.prefix] = pieces
    fused = [_stacked(whole, {"": [at[row] for row in sorted(at)]}) for whole, at in placed.items()]
    return fused + [_stacked(unit, by_call[unit.call]) for unit in units if not unit.whole]


def in_pieces(pairs: Sequence[Pair]) -> tuple[list[WeightUnit], list[WeightUnit]]:
    """Express each side's layers as stacks of equal pieces, so that parts of unequal size can be fused."""
    size = _piece_size(pairs)
    names = []
    for number, (theirs, ours) in enumerate(pairs):
        count = ours.shape[0] // size if theirs.whole or ours.whole else 1
        names.append([f"part{number}_{piece}_" if count > 1 else f"part{number}_" for piece in range(count)])
    source, target = zip(*pairs, strict=True)
    return _stacked_units(source, names, size), _stacked_units(target, names, size)

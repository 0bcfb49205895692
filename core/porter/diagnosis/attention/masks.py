"""Say in words which keys a mask hides."""

import numpy as np

from porter.support.arrays import Array


def _padding(hidden: Array) -> Array:
    """The keys that no query of a sample sees."""
    return np.asarray(hidden.all(1, keepdims=True))


def _reach(hidden: Array) -> str | None:
    """How far a query sees, if that depends only on the distance."""
    rows, columns = hidden.shape[1:]
    back = np.arange(columns - rows, columns)[:, None] - np.arange(columns)
    seen = back[~hidden.all(0)]
    if not seen.size or not np.array_equal(hidden.all(0), (back < seen.min()) | (back > seen.max())):
        return None
    ahead, behind = -int(seen.min()), int(seen.max())
    sees_ahead, sees_behind = ahead == rows - 1, behind == columns - 1
    if sees_ahead and sees_behind:
        return "has no causal mask or window"
    if ahead == 0:
        return "has a causal mask" if sees_behind else f"has a causal mask with a window of {behind + 1}"
    if behind == 0 and sees_ahead:
        return "has a mask that hides the past"
    return f"has a mask that shows keys from {behind} back to {ahead} ahead"


def described(theirs: Array, ours: Array) -> tuple[str, str]:
    """Of two masks that differ, as (samples × heads, queries, keys)."""
    their_padding, our_padding = _padding(theirs), _padding(ours)
    if np.array_equal(their_padding, ~our_padding):
        return "masks some keys", "masks just the others: its mask is inverted"
    if their_padding.any() != our_padding.any() and np.array_equal(theirs | our_padding, ours | their_padding):
        masks, lacks = "masks the padded keys", "has no padding mask"
        return (masks, lacks) if their_padding.any() else (lacks, masks)
    source, target = _reach(theirs), _reach(ours)
    if source and target and source != target:
        return source, target
    if not theirs.any() or not ours.any():
        return ("has no mask", "has a mask") if ours.any() else ("has a mask", "has no mask")
    return f"masks {theirs.mean():.0%} of the scores", f"masks others, {ours.mean():.0%} of them"

"""Detect a different scale, mask or split into heads in attention, working back from its result."""

import itertools

import numpy as np

from porter.diagnosis.alignment import common_name, only_moves
from porter.diagnosis.attention import core, rotation, steps
from porter.diagnosis.attention.core import Core, Habit, factor
from porter.diagnosis.causes import positions
from porter.diagnosis.site import Finding, Site, Stretches, contrast
from porter.proof import views
from porter.support.arrays import Array, sample_count
from porter.verdict.measure import relative_error

_NEWEST = "aligns its causal mask with the newest key"
_TOP_LEFT = "aligns its causal mask with the first key, as is_causal=True does when there are more keys than queries"
_HABITS = {
    Habit.TOP_LEFT: ("lets each query see all the earlier keys", _TOP_LEFT, "With a cache, pass it an explicit mask."),
    Habit.CHANGES_KEYS: (
        "computes each key once",
        "changes the keys in its cache from step to step, as rotating them again does",
        "Apply each step to the new keys only.",
    ),
    Habit.SEES_EMPTY_SLOTS: ("attends to real keys only", "also attends to the empty slots of its cache", "Mask them."),
}


def _padded_keys(hidden: Array) -> Array:
    """Return the keys that are masked for every query of a sample."""
    return np.asarray(hidden.all(1, keepdims=True))


def _describe_window(hidden: Array) -> str | None:
    """Describe a mask that depends only on the distance between query and key. Return None for any other."""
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


def describe_masks(theirs: Array, ours: Array) -> tuple[str, str]:
    """Describe how two masks differ. Both are (samples × heads, queries, keys)."""
    if steps.is_top_left(ours) != steps.is_top_left(theirs):
        return (_NEWEST, _TOP_LEFT) if steps.is_top_left(ours) else (_TOP_LEFT, _NEWEST)
    their_padding, our_padding = _padded_keys(theirs), _padded_keys(ours)
    if np.array_equal(their_padding, ~our_padding):
        return "masks some keys", "masks just the others: its mask is inverted"
    # For one query, any mask hides some keys from all the queries.
    is_one_step = theirs.shape[1] == 1
    if (
        not is_one_step
        and their_padding.any() != our_padding.any()
        and np.array_equal(theirs | our_padding, ours | their_padding)
    ):
        masks, lacks = "masks the padded keys", "has no padding mask"
        return (masks, lacks) if their_padding.any() else (lacks, masks)
    source, target = _describe_window(theirs), _describe_window(ours)
    if source and target and source != target:
        return source, target
    if not theirs.any() or not ours.any():
        return ("has no mask", "has a mask") if ours.any() else ("has a mask", "has no mask")
    return f"masks {theirs.mean():.0%} of the scores", f"masks others, {ours.mean():.0%} of them"


# The largest relative error that still counts as a fit.
_FITS = 1e-3
# Some masks only subtract 100.
_AS_GOOD_AS_HIDDEN = 50


def explain(site: Site) -> Finding | None:
    if (sides := site.operations) is None:
        return None
    theirs, ours = steps.before_end(sides.source), steps.before_end(sides.target)
    if theirs is None or ours is None:
        return None
    return _Comparison(site, sides, theirs, ours).finding()


def centred(scores: Array, seen: Array) -> Array:
    """Subtract each row's mean from its unmasked scores, since a softmax ignores that."""
    scores = np.where(seen, scores, 0)
    return np.asarray((scores - scores.sum(-1, keepdims=True) / np.maximum(seen.sum(-1, keepdims=True), 1))[seen])


def head_sharing(heads: Array) -> str:
    """Describe how the first sample's key or value heads are repeated for the query heads."""
    first_equal = [next(place for place, other in enumerate(heads) if np.array_equal(other, head)) for head in heads]
    distinct = len(set(first_equal))
    if first_equal == [place % distinct for place in range(len(heads))]:
        return "tiles the grouped heads (0, 1, 0, 1, as repeat does)"
    if first_equal == sorted(first_equal):
        return "repeats each grouped head in turn (0, 0, 1, 1, as repeat_interleave does)"
    return f"takes the grouped heads in the order {first_equal}"


def _heads(count: int) -> str:
    return f"{count} head{'s' * (count != 1)}"


def _normalised(values: Array) -> Array:
    return np.asarray(values / np.linalg.norm(values))


class _Comparison:
    def __init__(self, site: Site, sides: Stretches, theirs: Core, ours: Core) -> None:
        self._site = site
        self._sides = sides
        self._theirs = theirs
        self._ours = ours
        self._samples = sample_count(site.target_inputs) or 1
        self._unexplained = sides.target.unexplained(ours.mix) or [ours.softmax]
        self._at = site.place_of(self._unexplained[0])

    def _report(self, source: str, target: str, change: str, by: tuple[str, ...] = ()) -> Finding:
        """Make a finding, located at the first unexplained operation that is named in `by`, if there is one."""
        doing = [call for call in self._unexplained if common_name(call) in by]
        return contrast("attention", source, target, change, self._site.place_of(doing[0]) if doing else self._at)

    def _agree(self, expected: Array, actual: Array) -> bool:
        return relative_error(expected, actual) <= self._site.tolerance

    def finding(self) -> Finding | None:
        theirs, ours = self._theirs, self._ours
        if theirs.shares.shape != ours.shares.shape:
            return self._check_head_shape()
        if finding := self._check_roles():
            return finding
        if ours.habit and not theirs.habit and not self._agree(theirs.shares, ours.shares):
            return self._report(*_HABITS[ours.habit])
        if self._agree(theirs.shares, ours.shares):
            if self._agree(theirs.result, ours.result):
                return self._check_head_merging()
            return self._check_head_split(theirs.values, ours.values)
        everywhere = np.ones(ours.shares.shape, bool)
        if factor(centred(theirs.products, everywhere), centred(ours.products, everywhere))[1] <= self._site.tolerance:
            return self._check_mask() or self._check_scores()
        return (
            self._check_grouping(theirs.keys.heads, ours.keys.heads)
            or positions.of_rotation(self._site, theirs, ours, self._at)
            or self._check_head_split(theirs.queries, ours.queries)
            or self._check_head_split(theirs.keys, ours.keys)
        )

    def _check_roles(self) -> Finding | None:
        """Detect that two of the queries, the keys and the values are exchanged, by what each was before any RoPE."""
        theirs, ours = (
            {
                role: turn.before if (turn := rotation.turn_of(operand)) else operand.heads[0]
                for role, operand in (("queries", side.queries), ("keys", side.keys), ("values", side.values))
            }
            for side in (self._theirs, self._ours)
        )

        # Where one layer gives them all, the search through its weights may say more.
        operands = self._ours.queries, self._ours.keys, self._ours.values
        layers = {
            next((call for call in [part.call, *part.call.ancestors()] if call.weights), None) for part in operands
        }

        def is_like(their_role: str, our_role: str) -> bool:
            return factor(theirs[their_role], ours[our_role])[1] <= self._site.tolerance

        for first, second in itertools.combinations(theirs, 2):
            if is_like(first, second) and is_like(second, first) and not is_like(first, first):
                message = (
                    f"the target's {first} are the source's {second}, and the reverse. Exchange their projections."
                )
                return Finding("weights-swapped", message, self._at, partial=len(layers) == 1)
        return None

    def _check_head_shape(self) -> Finding | None:
        theirs, ours = self._theirs.values.heads, self._ours.values.heads
        if not views.same_values(theirs, ours, self._site.tolerance):
            return None
        if theirs.shape[1] == ours.shape[1]:
            source, target = (f"has {_heads(len(side) // self._samples)} of {side.shape[2]}" for side in (theirs, ours))
            return self._report(source, target, f"Give it {_heads(len(theirs) // self._samples)}.")
        if ours.shape[1] == self._samples and theirs.shape[2] == ours.shape[2]:
            source, target = f"attends over {theirs.shape[1]} positions", f"attends across the {self._samples} samples"
            return self._report(source, target, "Exchange the two axes, or set batch_first.")
        source, target = (
            f"attends within {side.shape[1]} positions, by heads of {side.shape[2]}" for side in (theirs, ours)
        )
        return self._report(source, target, "Split the positions and the heads as the source does.")

    def _check_head_merging(self) -> Finding | None:
        """Detect that both sides compute the same heads, but merge them in different orders."""
        side = self._sides.target
        for call in side.following(self._ours.mix):
            if call.weights or not views.same_values(self._ours.result, call.outputs[0], views.ROUNDING):
                fed = call.inputs[0]
                is_mixed_up = call in side.steps and not side.has_twin(call.parents[0])
                break
            if call is side.end:
                fed, is_mixed_up = call.outputs[0], not side.has_twin(call)
                break
        else:
            return None
        by_position = self._ours.result.reshape(self._samples, -1, *self._ours.result.shape[1:]).swapaxes(1, 2)
        usual = (by_position, by_position.swapaxes(0, 1))
        if not is_mixed_up or any(relative_error(order.ravel(), fed.ravel()) <= views.ROUNDING for order in usual):
            return None
        change = "Move the head axis behind the positions before you reshape."
        moves = [step for step in side.following(self._ours.mix) if step in side.steps and only_moves(step)]
        at = self._site.place_of(moves[-1] if moves else self._ours.mix)
        return contrast(
            "attention", "merges the heads position by position", "merges them in another order", change, at
        )

    def _check_grouping(self, theirs: Array, ours: Array) -> Finding | None:
        count = max(len(ours) // self._samples, 1)
        theirs, ours = _normalised(theirs)[:count], _normalised(ours)[:count]
        is_reordered = all(any(self._agree(other, head) for other in theirs) for head in ours)
        if not is_reordered or head_sharing(theirs) == head_sharing(ours):
            return None
        return self._report(head_sharing(theirs), head_sharing(ours), "Repeat the keys and values as the source does.")

    def _check_head_split(self, theirs: core.Operand, ours: core.Operand) -> Finding | None:
        if finding := self._check_grouping(theirs.heads, ours.heads):
            return finding
        turns = rotation.turn_of(theirs), rotation.turn_of(ours)
        if not turns[0] or not turns[1] or factor(theirs.heads, ours.heads)[1] <= self._site.tolerance:
            return None
        for side, operand, turn in zip(self._sides, (theirs, ours), turns, strict=True):
            projections = [call for call in operand.call.ancestors(lambda step: not step.weights) if call.weights]
            if not (turn and side.has_counterpart(turn.origin) and projections and side.has_twin(projections[0])):
                return None
        if factor(turns[0].before, turns[1].before)[1] <= self._site.tolerance and turns[0].form:
            return None
        change = "Split the projections into heads as the source does."
        return self._report(
            "takes each head from some channels", "takes it from others, of the same projection", change
        )

    def _check_mask(self) -> Finding | None:
        theirs, ours = self._theirs, self._ours
        # A masked score matters only if the other side gives that key some attention.
        matters = (ours.shares[theirs.hidden] > 0).any() or (theirs.shares[ours.hidden] > 0).any()
        if not matters:
            return None
        if np.array_equal(theirs.hidden, ours.hidden):
            answered = ~ours.hidden.all(-1)
            if not self._agree(theirs.shares[answered], ours.shares[answered]):
                return None
            return self._report(
                "treats a query whose keys are all masked in one way", "in another", "Use its mask value."
            )
        source, target = describe_masks(theirs.hidden, ours.hidden)
        if ours.held is not None and (dropped := ~ours.held & ~theirs.hidden.all(0)).any():
            window = _describe_window(ours.hidden)
            source = _describe_window(theirs.hidden) or "sees those keys"
            target = f"lacks {int(dropped.sum())} keys in its cache when it needs them" + (
                f", and so {window}" if window else ""
            )
            return self._report(source, target, "Keep those keys in the cache from step to step.")
        if not ours.hidden.any():
            seen = ~theirs.hidden
            added = ours.scores - factor(centred(ours.products, seen), centred(ours.scores, seen))[0] * ours.products
            gap = float(added[theirs.hidden].mean() - added[seen].mean())
            if abs(gap) > _FITS and np.ptp(added[theirs.hidden]) < _FITS:
                target = f"only adds {gap:.3g} to the masked scores"
        return self._report(source, target, "Give it the source's mask.", ("where", "add", "softmax"))

    def _check_scores(self) -> Finding | None:
        theirs, ours = self._theirs, self._ours
        seen = ~(theirs.hidden | ours.hidden)
        gap = np.where(seen, ours.scores, 0) - np.where(seen, theirs.scores, 0)
        extra, error = factor(centred(theirs.products, seen), centred(gap, seen))
        if error > _FITS and (masked := np.abs(gap) > _AS_GOOD_AS_HIDDEN).any() and np.abs(gap[~masked]).max() < _FITS:
            return self._report(*describe_masks(masked & (gap > 0), masked & (gap < 0)), "Give it the source's mask.")
        if error > _FITS:
            return positions.of_bias(gap, seen, self._samples, self._at)
        own, _ = factor(centred(theirs.products, seen), centred(theirs.scores, seen))
        turns = rotation.turn_of(theirs.queries), rotation.turn_of(theirs.keys)
        earlier = turns[0].scale * turns[1].scale if turns[0] and turns[1] else 1
        source, target = (f"scales the scores by {scale * earlier:.4g}" for scale in (own, own + extra))
        return self._report(source, target, f"Scale them by {own * earlier:.4g}.", ("mul", "div"))

"""Detect a layer that gets the right input in steps or chunks, and lacks what the earlier ones should hand on."""

import numpy as np

from porter.diagnosis.site import Finding, Site, contrast
from porter.proof import views
from porter.running.slots import RECURRENT
from porter.running.trace import Call
from porter.support.arrays import Array


def _differing_positions(site: Site, joined: Call, whole: Call) -> Array | None:
    _, expected, actual = views.closest(whole.outputs[:1], joined.outputs[:1])
    if expected is None or actual is None or joined.time_axis is None:
        return None
    gaps, sizes = (views.by_channel(values, joined.time_axis) for values in (expected - actual, expected))
    return np.asarray(np.linalg.norm(gaps, axis=1) > site.tolerance * np.linalg.norm(sizes, axis=1))


def explain(site: Site) -> Finding | None:
    is_target = site.target.time_axis is not None
    joined, whole = (site.target, site.source) if is_target else (site.source, site.target)
    differs = _differing_positions(site, joined, whole) if site.fed_alike else None
    if differs is None or not differs.any() or joined.time_axis is None:
        return None
    cuts = np.cumsum([step.outputs[0].shape[joined.time_axis] for step in joined.steps])[:-1]
    runs = [run for run in np.split(np.arange(len(differs)), np.flatnonzero(np.diff(differs)) + 1) if differs[run[0]]]
    if not all(((cuts >= run[0]) & (cuts <= run[-1] + 1)).any() for run in runs) or differs[0]:
        return None
    in_parts, at_once = f"runs {joined.name} on {len(cuts) + 1} chunks", f"runs {whole.name} on the whole sequence"
    if joined.kind in RECURRENT or differs[cuts[0] :].all():
        kind, effect = "recurrence", "and only the first chunk agrees"
        change = "Hand its state on from each chunk to the next."
    else:
        kind, effect = "padding", f"and only the {int(differs.sum())} positions beside the cuts differ"
        change = "Give each chunk its neighbours' edges as context, in place of padding."
    if is_target:
        return contrast(kind, at_once, f"{in_parts}, {effect}", change)
    return contrast(kind, in_parts, f"{at_once}, {effect}", "Run it on the same chunks.")

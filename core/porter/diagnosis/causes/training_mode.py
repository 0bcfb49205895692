"""Detect dropout that is on, or a norm that uses the batch's own statistics."""

import numpy as np

from porter.diagnosis.site import Finding, Site
from porter.proof import views, weight_roles
from porter.running.runner import Runner
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs
from porter.verdict.measure import relative_error

_FIX = "Put the model in inference mode: model.eval(), or training=False."


def _differ(first: Array, second: Array, tolerance: float) -> bool:
    """Equal arrays never differ, even empty ones or those with NaNs, whose relative error is not finite."""
    return not np.array_equal(first, second, equal_nan=True) and relative_error(first, second) > tolerance


def _first_random_step(site: Site, call: Call, trace: Trace, again: Trace) -> Call | None:
    """Find the first step, up to `call`, whose output changes in a second run."""
    upstream = {call, *call.ancestors()}
    for step in trace.calls:
        # An output's values are from a plain run, which may rightly differ from a traced one.
        if step in upstream and not (step.kind == "output" and step.parents):
            second = trace.same_call(step, again)
            # A model that is given its random key draws the same numbers in each run.
            if step.config.get("draws") or (second and _differ(step.outputs[0], second.outputs[0], site.tolerance)):
                # If both sides drew the same random numbers, randomness is not why they differ.
                return None if step in site.pairing.agreed else step
    return None


def _second_trace(runner: Runner, inputs: Inputs) -> Trace:
    """Trace twice and keep the second, since the first run may draw the same random numbers as the proof."""
    runner.trace(inputs, inner=False)
    return runner.trace(inputs)


def explain(site: Site) -> Finding | None:
    theirs, ours = site.pairing.joined(
        _second_trace(site.source_runner, site.source_inputs), _second_trace(site.target_runner, site.target_inputs)
    )
    for side, call, trace, again in (
        ("source", site.source, site.pairing.source, theirs),
        ("target", site.target, site.pairing.target, ours),
    ):
        if step := _first_random_step(site, call, trace, again):
            message = f"the {side}'s {step.name} ({step.label}) gives other values on each run. {_FIX}"
            return Finding("training-mode", message, site.module_of(step) if side == "target" else None)
    if site.target.kind != "batch_norm":
        return None
    # Each run in training mode has moved the running statistics too.
    filled = weight_roles.fill(site.target, weight_roles.canonical(site.source) or {})
    if site.target.config.get("training") and (site.restored_by() or (filled and site.restored_by(filled.weights))):
        return Finding(
            "training-mode", f"{site.target.name} uses the batch's statistics; in inference it agrees. {_FIX}"
        )
    inference = site.rerun(site.source) if site.source.config.get("training") else []
    if views.closest(inference, site.target.outputs).error <= site.tolerance:
        return Finding("training-mode", f"the source's {site.source.name} uses the batch's statistics. {_FIX}")
    return None

"""`porter.load_into`: fill the user's own model, strictly, and say what was adapted."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from porter.catalogue import files
from porter.catalogue import record as records
from porter.catalogue.registry import Registry
from porter.declare.spellings import spelled
from porter.formats import dtypes
from porter.formats.checkpoint import Tensor
from porter.formats.dtypes import readable
from porter.frameworks.framework import Framework, framework_of
from porter.jobs.port import adapter, beside, stock
from porter.jobs.port.lookup import find
from porter.jobs.port.output import planned_tensors
from porter.mapping import numbering
from porter.mapping.allowances import Allowances
from porter.mapping.listing import listing_of
from porter.mapping.plan import retarget
from porter.mapping.reconcile import COUNTER, Fit, Shapes, reconcile
from porter.running.runner import Variable
from porter.support.errors import PorterError, some

Variables = Mapping[str, Variable]


@dataclass(frozen=True)
class _Offer:
    """A checkpoint's tensors, fitted to the model."""

    tensors: Mapping[str, Tensor]
    fit: Fit
    #: What the weights need that the stock class lacks.
    traits: Mapping[str, object]


@dataclass(frozen=True)
class Loaded:
    """What `porter.load_into` did to make the checkpoint fit."""

    adaptations: list[str]

    def __str__(self) -> str:
        return "\n".join(self.adaptations) or "loaded as it is"


def load_into(
    model: object,
    path: files.PathLike,
    arch: str | None = None,
    *,
    prefix: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Loaded:
    """Load a checkpoint into a torch module or a Keras model, or raise and leave the model untouched.

    With `arch`, the file may be of any flavour of that architecture. This proves nothing about what the
    model computes; `porter.port(..., into=)` and `porter.compare` do.
    """
    label, registry = os.fspath(path), Registry()
    framework = registry.framework_for(model)
    runner = framework.runner_with_weights(model)
    variables = runner.variables() if runner else {}
    if runner is None or not variables:
        raise PorterError("the model has no weights to load. Give a torch module, or a Keras model that is built.")
    allowances = framework.allowances(model)
    if arch:
        given = dict(options or {})
        if prefix is not None:
            given["prefix"] = prefix
        offer = _ported(registry, arch, label, given, framework, variables, allowances)
    else:
        offer = _as_stored(registry, label, framework, variables, allowances, prefix)
    adaptations = offer.fit.adaptations
    chosen = {name: offer.tensors[origin] for name, origin in offer.fit.origins.items()}
    # Everything is read, and its checksums verified, before the model is touched.
    values = {name: readable(tensor.read()).reshape(variables[name].shape) for name, tensor in chosen.items()}
    for name, first in _ties(variables).items():
        if name in values and first in values and values[name].tobytes() != values[first].tobytes():
            raise PorterError(f"the model ties {name} to {first}, but {label} has other values for each. Untie them.")
    adaptations += _casts(chosen, variables, label)
    differing = _computed_otherwise(offer, allowances)
    runner.assign(values)
    if differing:
        adaptations.append(
            f"the model computes other values for {some(differing)} than the file has; check its settings"
        )
        warnings.warn(f"{label}: {adaptations[-1]}", stacklevel=2)
    if offer.traits:
        needed = ", ".join(f"{name}={spelled(value)}" for name, value in offer.traits.items())
        adaptations.append(f"these weights need {needed}, which the stock class lacks; it may give wrong answers")
        warnings.warn(f"{label}: {adaptations[-1]}", stacklevel=2)
    return Loaded(adaptations)


def _ties(variables: Variables) -> dict[str, str]:
    return {name: variable.tied_to for name, variable in variables.items() if variable.tied_to}


def _computed_otherwise(offer: _Offer, allowances: Allowances) -> list[str]:
    """A table of another length is no sign of trouble, but one with other values is."""
    differing = []
    for name, origin in offer.fit.passed_over.items():
        own, stored = allowances.computed[name](), offer.tensors[origin]
        if own is None or own.shape != stored.shape:
            continue
        # Either may have been rounded to 16 bits.
        if not np.allclose(readable(stored.read()), own, rtol=2**-7, atol=2**-24, equal_nan=True):
            differing.append(name)
    return differing


def _fit(have: Shapes, variables: Variables, allowances: Allowances, label: str, prefix: str | None = None) -> Fit:
    want = {name: variable.shape for name, variable in variables.items()}
    return reconcile(have, want, label, _ties(variables), prefix, allowances)


def _casts(chosen: Mapping[str, Tensor], variables: Variables, label: str) -> list[str]:
    """Refuses one between floats and integers."""
    casts: dict[tuple[str, str], list[str]] = {}
    for name, tensor in chosen.items():
        before, after = dtypes.name_of(tensor.dtype), variables[name].dtype
        if before != after and not name.endswith(COUNTER):
            casts.setdefault((before, after), []).append(name)
    for (before, after), names in casts.items():
        if ("float" in before) != ("float" in after):
            raise PorterError(f"{label} has {before} for {some(names)}, where the model has {after}.")
    return [f"cast {before} to {after}" for before, after in casts]


def _that_matter(traits: dict[str, Any], stock_traits: Mapping[str, Any]) -> dict[str, Any]:
    """Keras's epsilon of 1.001e-5 is as good as torch's 1e-5."""
    return {
        name: value
        for name, value in traits.items()
        if not (isinstance(value, float) and math.isclose(value, stock_traits[name], rel_tol=2e-3))
    }


def _as_stored(
    registry: Registry,
    label: str,
    framework: Framework,
    variables: Variables,
    allowances: Allowances,
    prefix: str | None,
) -> _Offer:
    checkpoint = files.open_with(registry, label)
    if beside.has_adapter(checkpoint, label):
        checkpoint = adapter.read(checkpoint, ()).merged
    if checkpoint.unreadable:
        raise PorterError(f"{label} holds tensors that porter cannot read: {some(list(checkpoint.unreadable))}.")
    stored = listing_of(checkpoint)[1] if framework.renames_in_files else {name: name for name in checkpoint}
    new_names = numbering.renumbered(stored, variables, allowances.numbered)
    stored = {new_names[own]: name for own, name in stored.items()}
    roles = numbering.with_roles(stored, variables)
    stored = {roles[own] if name in checkpoint.real_names else own: name for own, name in stored.items()}
    tensors = {own: checkpoint.tensors[name] for own, name in stored.items()}
    record = records.beside(checkpoint)
    measured = record.document.get("stock", {}) if record else {}
    traits = {} if measured.get("default_agrees", True) else {**measured["arguments"], **measured["patches"]}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    fit = _fit(shapes, variables, allowances, label, prefix)
    if moved := [f"{old} -> {new}" for old, new in new_names.items() if old != new]:
        numbering.require_same_order(stored, variables, label)
        fit.adaptations.insert(
            0, f"{len(moved)} tensors renumbered by their layers' order of creation, as in {moved[0]}"
        )
    return _Offer(tensors, fit, traits)


def _ported(
    registry: Registry,
    arch: str,
    label: str,
    given: Mapping[str, object],
    framework: Framework,
    variables: Variables,
    allowances: Allowances,
) -> _Offer:
    """Through whichever flavour has the model's names."""
    architecture = registry.architecture(arch)
    source, options = find(registry, architecture, label, None, given)
    complaints = []
    for flavour in architecture.flavours:
        if framework_of(flavour) is not framework:
            continue
        try:
            plan = source.plan(retarget(source.model, flavour, trim=options.trim))
            fit = _fit(plan.shapes(), variables, allowances, f"{label}, as {flavour.name},")
        except PorterError as error:
            complaints.append(error)
            continue
        if flavour is not source.model.flavour:
            fit.adaptations.insert(0, f"ported from {source.model.flavour.name} to {flavour.name}")
        fit.adaptations += [*source.notes, *(f"folded {what}" for what in plan.folds)]
        departures = stock.departures(plan.target)
        traits = _that_matter(departures.arguments | departures.patches, flavour.traits)
        return _Offer(planned_tensors(source, plan), fit, traits)
    raise complaints[0] if complaints else PorterError(f"{arch} has no flavour for a {framework.name} model.")

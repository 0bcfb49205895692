"""`porter.load_into`: fill the user's own model, strictly, and say what was adapted."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.formats import dtypes
from porter.formats.checkpoint import Tensor
from porter.formats.dtypes import readable
from porter.frameworks.choose import runner_for
from porter.mapping.listing import listing_of
from porter.mapping.plan import retarget
from porter.mapping.reconcile import COUNTER, Fit, Shapes, reconcile
from porter.porting import record as records
from porter.porting import stock
from porter.porting.finding import find
from porter.porting.options import spelled
from porter.porting.output import planned_tensors
from porter.support.errors import PorterError, some


@dataclass(frozen=True)
class Loaded:
    """What `porter.load_into` did to make the checkpoint fit."""

    adaptations: list[str]

    def __str__(self) -> str:
        return "\n".join(self.adaptations) or "loaded as it is"


def load_into(
    model: Any,
    path: files.PathLike,
    arch: str | None = None,
    *,
    prefix: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Loaded:
    """Load a checkpoint into a torch module or a Keras model, or raise and leave the model untouched.

    With `arch`, the file may be of any flavour of that architecture. This proves nothing about what the
    model computes; `porter.port(..., into=)` and `porter.compare` do.
    """
    runner: Any = runner_for(model)
    if runner.style not in ("torch", "keras") or not (want := runner.shapes()):
        raise PorterError("the model has no weights to load. Give a torch module, or a Keras model that is built.")
    label, registry = os.fspath(path), Registry()
    if arch:
        given = {**(options or {}), **({} if prefix is None else {"prefix": prefix})}
        tensors, fit, traits = _ported(registry, arch, label, given, runner, want)
    else:
        tensors, traits = _as_stored(registry, label, runner.style)
        fit = reconcile({name: one.shape for name, one in tensors.items()}, want, label, runner.shared(), prefix)
    # Everything is read, and its checksums verified, before the model is touched.
    values = {name: readable(tensors[origin].read()).reshape(want[name]) for name, origin in fit.origins.items()}
    for name, first in runner.shared().items():
        if name in values and first in values and values[name].tobytes() != values[first].tobytes():
            raise PorterError(f"the model ties {name} to {first}, but {label} has other values for each. Untie them.")
    kinds = runner.dtypes()
    casts = {name: dtypes.name_of(tensors[origin].dtype) for name, origin in fit.origins.items()}
    casts = {name: kind for name, kind in casts.items() if kind != kinds[name] and not name.endswith(COUNTER)}
    if lossy := [name for name, kind in casts.items() if ("float" in kind) != ("float" in kinds[name])]:
        raise PorterError(f"{label} has {casts[lossy[0]]} for {some(lossy)}, where the model has {kinds[lossy[0]]}.")
    runner.assign(values)
    fit.adaptations += [
        f"cast {before} to {after}" for before, after in dict.fromkeys((casts[name], kinds[name]) for name in casts)
    ]
    if traits:
        needs = ", ".join(f"{name}={spelled(value)}" for name, value in traits.items())
        fit.adaptations.append(f"these weights need {needs}, which the stock class lacks; it may give wrong answers")
        warnings.warn(f"{label}: {fit.adaptations[-1]}", stacklevel=2)
    return Loaded(fit.adaptations)


def _that_matter(traits: dict[str, Any], stock_traits: Mapping[str, Any]) -> dict[str, Any]:
    """Keras's epsilon of 1.001e-5 is as good as torch's 1e-5."""
    return {
        name: value
        for name, value in traits.items()
        if not (isinstance(value, float) and math.isclose(value, stock_traits[name], rel_tol=2e-3))
    }


def _as_stored(registry: Registry, label: str, style: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    checkpoint = files.open_with(registry, label)
    if checkpoint.unreadable:
        raise PorterError(f"{label} holds tensors that porter cannot read: {some(list(checkpoint.unreadable))}.")
    stored = listing_of(checkpoint)[1] if style == "keras" else {name: name for name in checkpoint}
    measured = record.document.get("stock", {}) if (record := records.beside(checkpoint)) else {}
    traits = {} if measured.get("default_agrees", True) else {**measured["arguments"], **measured["patches"]}
    return {own: checkpoint.tensors[name] for own, name in stored.items()}, traits


def _ported(
    registry: Registry, arch: str, label: str, given: Mapping[str, Any], runner: Any, want: Shapes
) -> tuple[dict[str, Tensor], Fit, dict[str, Any]]:
    """Through whichever flavour has the model's names."""
    architecture, complaints = registry.architecture(arch), []
    source, options = find(registry, architecture, label, None, given)
    for flavour in (one for one in architecture.flavours if one.runner == runner.style):
        try:
            plan = source.plan(retarget(source.model, flavour, trim=options.trim))
            fit = reconcile(plan.shapes(), want, f"{label}, as {flavour.name},", runner.shared())
        except PorterError as error:
            complaints.append(error)
            continue
        if flavour is not source.model.flavour:
            fit.adaptations.insert(0, f"ported from {source.model.flavour.name} to {flavour.name}")
        fit.adaptations += [*source.notes, *(f"folded {what}" for what in plan.folds)]
        departures = stock.departures(plan.target)
        return (
            planned_tensors(source, plan),
            fit,
            _that_matter(departures.arguments | departures.patches, flavour.traits),
        )
    raise complaints[0] if complaints else PorterError(f"{arch} has no flavour for a {runner.style} model.")

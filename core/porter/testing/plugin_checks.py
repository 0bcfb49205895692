"""The checks behind `porter.testing`. Each raises AssertionError with what a plugin's author must change."""

import collections
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.declare.listing import Listing
from porter.declare.model import Model
from porter.declare.rules import Map
from porter.jobs.port import recognition
from porter.jobs.port.job import port_source
from porter.jobs.port.options import Options
from porter.jobs.port.request import PortRequest
from porter.mapping.plan import Plan, retarget
from porter.mapping.recognise import Choices, recognise
from porter.mapping.sample import fullest_model, sample_model, sample_tensors
from porter.mapping.table import expand
from porter.proof import cases
from porter.proof.hosted import Hosted
from porter.support.arrays import Array, listed
from porter.support.errors import some
from porter.verdict.measure import relative_error
from porter.verdict.standard import standard_for

_MUTATIONS_PER_RULE = 2


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def accounting(architecture: Architecture, flavour: Flavour) -> None:
    """Every size expands with no gap or clash, is recognised again from its shapes, and every rule is used."""
    used = []
    for size in filter(flavour.offers, architecture.sizes):
        model = fullest_model(architecture, flavour, size)
        rows = expand(model).rows
        used += [row.rule for row in rows.values()]
        listing = Listing({name: row.shapes(model)[0] for name, row in rows.items()})
        found = recognise(architecture, [flavour], listing, Choices(), f"the sample of {model}")[0].model
        _require(found.settings.items() <= model.settings.items(), f"the sample of {model} is taken for {found}")
    idle = [rule.stored for rule in flavour.rules if isinstance(rule, Map) and not any(rule is other for other in used)]
    _require(not idle, f"these rules of {flavour.name} match no tensor: {some(idle)}")


def _ported(model: Model, tensors: Mapping[str, Array], flavour: Flavour) -> tuple[Plan, dict[str, Array]]:
    plan = Plan(model, retarget(model, flavour), tensors.__getitem__)
    return plan, {name: plan.tensor(name) for name in expand(plan.target).rows}


def round_trips(architecture: Architecture, flavour: Flavour) -> None:
    """Port to each other flavour and back. Without folds, that must be bit-exact."""
    model = sample_model(architecture, flavour)
    tensors = sample_tensors(model)
    for other in architecture.flavours:
        if other is flavour or not other.offers(model.settings):
            continue
        there, moved = _ported(model, tensors, other)
        back, returned = _ported(there.target, moved, flavour)
        if there.folds or back.folds:
            # A fold cannot be undone, but it must not happen twice.
            again = _ported(back.target, returned, other)[1]
            wrong = [name for name in moved if relative_error(moved[name], again[name]) > 1e-6]
        else:
            wrong = [name for name in returned if not np.array_equal(returned[name], tensors[name])]
        _require(not wrong, f"from {flavour.name} to {other.name} and back changes {some(wrong)}")


def parity(registry: Registry, architecture: Architecture, source: str, target: str, folder: Path) -> None:
    """A real port of the sample, proven on every declared case."""
    sample = recognition.sample(architecture, architecture.choose(source)[0], Options())
    name = "sample.gguf" if architecture.choose(target)[0].gguf else "sample.safetensors"
    report = port_source(registry, sample, PortRequest(to=target, out=folder / name, cached=False)).report
    _require(report.passed, f"{source} and {target} part at {report.first_divergence}: {report.cause}")
    _require(not report.unproven, f"no probe exercises {some(report.unproven)} in {target}")


def mutation(architecture: Architecture, flavour: Flavour, *, every_tensor: bool = False) -> None:
    """Permute the values of mapped tensors, one at a time. Some probe must move by more than the tolerance."""
    sample, random = recognition.sample(architecture, flavour, Options()), np.random.default_rng(0)
    model, by_rule = sample.model, collections.defaultdict(list)
    for name, row in expand(model).rows.items():
        by_rule[id(row.rule)].append(name)
    count = None if every_tensor else _MUTATIONS_PER_RULE
    chosen = [str(name) for names in by_rule.values() for name in random.permutation(names)[:count]]
    tolerance = standard_for(architecture.tolerance).tolerance
    unpaired = model.unpaired_probes()
    probes = [probe for probe in model.taps() if probe not in unpaired]
    batch = min(cases.for_flavour(model, None), key=lambda batch: listed(batch.inputs)[0].size)
    with Hosted(model) as hosted:
        hosted.narrow_to(probes)
        sample.fill(hosted)
        right = hosted.start(batch)()
        unnoticed = [name for name in hosted.runner.unexercised() if name not in chosen]
        for name in chosen:
            values = sample.read(name)
            corrupted = np.roll(values, 1) if values.size > 1 else values + 1
            hosted.runner.assign({name: corrupted})
            wrong = hosted.start(batch)()
            hosted.runner.assign({name: values})
            if not any(relative_error(right[probe], wrong[probe]) > tolerance for probe in probes):
                unnoticed.append(name)
    _require(not unnoticed, f"no probe of {flavour.name} would notice a wrong {some(unnoticed)}. Add a probe there.")

"""Both sides were judged against the stored reference. Say whose fault a failure is."""

import ast
from collections.abc import Collection, Mapping

from porter.catalogue.entry import Baseline
from porter.declare.model import Model
from porter.formats import hashes, onnx_weights
from porter.frameworks.compose import compose
from porter.frameworks.onnx.flavour import exported
from porter.jobs.port.output import planned_tensors
from porter.jobs.port.source import Source
from porter.mapping.plan import Plan
from porter.support import hashing
from porter.zoo.result import Kind

_DIGITS = 16


def made(source: Source, plan: Plan, format_name: str) -> dict[str, str]:
    """Hashes of all that porter and the plugin contribute to a case. None depends on a framework."""
    read = {name: source.checkpoint.tensors[stored] for name, stored in source.stored.items()}
    flavour = plan.target.flavour
    beside = dict(flavour.folder(plan.target.settings)) if flavour.folder else {}
    saved = list(map(flavour.saved_as or str, plan.shapes()))
    target = exported(plan.target) if format_name == onnx_weights.FORMAT.name else plan.target
    digests = {
        "source": hashing.of_json([_how_it_runs(source.model), hashes.of_tensors(read)]),
        "tensors": hashes.of_tensors(planned_tensors(source, plan)),
        "target": hashing.of_json([_how_it_runs(target, "weights", format_name), beside, saved]),
    }
    return {part: digest[:_DIGITS] for part, digest in digests.items()}


def _how_it_runs(model: Model, weights: str = "", format_name: str = "") -> list[object]:
    taps = {probe: [tap.at, tap.output, tap.before, tap.chunk] for probe, tap in model.taps().items()}
    if header := model.flavour.gguf:
        return [header.of(model.settings), taps]
    return [_structure(ast.parse(compose(model, weights, format_name))), taps]


def _structure(node: object) -> object:
    """Code without its comments and layout. Unlike ast.dump, it is the same in every version of Python."""
    if isinstance(node, list):
        return list(map(_structure, node))
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _structure(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
    return [type(node).__name__, fields]


def changed_versions(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    return {name: (before[name], now[name]) for name in now if before.get(name, now[name]) != now[name]}


def of_source(now: Baseline, before: Baseline | None, libraries: Collection[str]) -> tuple[Kind, str]:
    if before is None:
        return "source-drift", "the source does not reproduce the reference"
    return _of_side("source", now.source == before.source, now, before, libraries)


def of_target(now: Baseline, before: Baseline | None, libraries: Collection[str]) -> tuple[Kind, str]:
    if before is None:
        return "port-broke", "the port differs from the reference, and has never passed"
    if now.tensors != before.tensors:
        return "port-broke", "porter writes other tensors than when the case last passed"
    return _of_side("target", now.target == before.target, now, before, libraries)


def _of_side(side: str, same: bool, now: Baseline, before: Baseline, libraries: Collection[str]) -> tuple[Kind, str]:
    drift: Kind = "source-drift" if side == "source" else "target-drift"
    if same:
        return drift, f"the {side} library computes something else from the same tensors and code"
    if changed_versions(before.versions, now.versions).keys() & libraries:
        return drift, f"the {side} library changed, but so did porter's code or settings for it; check both"
    return "port-broke", f"porter's code, settings or tensors for the {side} changed since the case last passed"

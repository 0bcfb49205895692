"""`porter.port`: plan, write, prove, and only then hand over."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.formats.checkpoint import Checkpoint
from porter.frameworks.compose import compose
from porter.mapping.exported import exported
from porter.mapping.plan import retarget
from porter.parity.report import Report
from porter.parity.tally import checked_tolerance
from porter.porting import diagnosis, finding, into, onnx_ports, stock
from porter.porting import output as outputs
from porter.porting import record as records
from porter.porting import source as sources
from porter.porting.batches import batches
from porter.porting.live import Live
from porter.porting.oracles import Oracle, recorded
from porter.porting.output import Output
from porter.porting.proof import Proof
from porter.porting.result import Port
from porter.porting.sides import Side, needs
from porter.porting.source import Source
from porter.support import hashing, progress, requirements
from porter.support.errors import PorterError
from porter.support.staging import Stage, staged

_WITHOUT_SOURCE = (
    "Or prove against activations recorded elsewhere (--reference R.npz), or skip the proof (--no-verify)."
)


@dataclass(frozen=True)
class Request:
    """Everything about a port but its source."""

    to: str | None = None
    out: files.PathLike | None = None
    reference: files.PathLike | None = None
    inputs: files.PathLike | None = None
    tolerance: float | None = None
    verify: bool = True
    dry_run: bool = False
    force: bool = False
    into: str | None = None
    opset: int | None = None
    #: Whether to measure what the stock class would make of the weights.
    try_stock: bool = True
    #: Whether the source's activations may come from the cache.
    cached: bool = True


def port(
    arch: str,
    source: files.PathLike | None = None,
    *,
    to: str | None = None,
    out: files.PathLike | None = None,
    from_: str | None = None,
    reference: files.PathLike | None = None,
    inputs: files.PathLike | None = None,
    options: Mapping[str, Any] | None = None,
    into: str | None = None,
    opset: int | None = None,
    tolerance: float | None = None,
    verify: bool = True,
    force: bool = False,
) -> Port:
    """Port a checkpoint and prove it. If the proof fails, `passed` is False and nothing is written."""
    request = Request(to, out, reference, inputs, tolerance, verify, force=force, into=into, opset=opset)
    return run(Registry(), arch, source, from_, options, request)


def run(
    registry: Registry,
    arch: str,
    path: files.PathLike | None,
    flavour: str | None,
    given: Mapping[str, Any] | None,
    request: Request,
) -> Port:
    architecture = registry.architecture(arch)
    _check(request)
    progress.say("Reading the source")
    source, options = finding.find(registry, architecture, path, flavour, given)
    return port_source(registry, source, request, trim=options.trim)


def _check(request: Request) -> None:
    checked_tolerance(request.tolerance)
    if request.reference and request.inputs:
        raise PorterError("a reference brings its own input. Give --reference or --input, not both.")
    if not request.verify and (request.reference or request.inputs):
        raise PorterError("--reference and --input are for the proof, which --no-verify skips. Leave one out.")


def port_source(registry: Registry, source: Source, request: Request, *, trim: bool = False) -> Port:
    output = outputs.choose(registry, source, request.to, request.out, own_class=bool(request.into))
    notes = [*source.notes, *_trim_notes(source, trim)]
    plan = source.plan(retarget(source.model, output.flavour, trim=trim))
    if request.opset is not None and (output.format != "onnx" or request.opset < 7):
        raise PorterError("--opset is for --to onnx, and takes 7 or more.")
    target = exported(plan.target) if output.format == "onnx" else plan.target
    # An exported graph has any patch built in.
    departures = stock.Stock() if output.format == "onnx" else stock.departures(target)
    result = Port(Report(assumptions=source.assumptions()), source, plan, target, departures, _into=request.into)
    if not request.dry_run:
        allowed, earlier = outputs.may_replace(output, source)
        spared = [*source.checkpoint.files, *(Path(one) for one in (request.reference, request.inputs) if one)]
        with staged(output.path, sources=spared, may_replace=(lambda _: True) if request.force else allowed) as stage:
            for path in [output.loader, output.record, *[output.path] * (output.format != "folder")]:
                stage.check(path.name)
            with ThreadPoolExecutor(1) as background:
                hashed = background.submit(lambda: source.sha256)
                _write_and_prove(registry, result, request, output, stage, trim)
                hashed.result()
            if result.passed is not False:
                _record(result, output, stage, request, trim)
                stage.commit([path for path in earlier if path.is_file() and allowed(path)])
                result.output, result.loader, result.record = output.path, output.loader, output.record
    result.report.notes[:0] = notes
    return result


def _trim_notes(source: Source, trim: bool) -> list[str]:
    rule = source.model.architecture.trim
    layers = source.model.layers()
    used = {size for layer in layers for shape in layer.tensors.values() for size in shape}
    if rule and any(name in used and source.model.settings[name] == rule.length for name in rule.dimensions):
        state = "It was dropped." if trim else f"It was kept; --option {rule.option}=drop removes it."
        return [f"{rule.length} {rule.dimensions[0]}: {rule.help}. {state}"]
    if rule and trim:
        raise PorterError(
            f"{rule.option}=drop is for {rule.length} {rule.dimensions[0]}, which {source.label} does not have."
        )
    return []


def _require_frameworks(source: Source, request: Request, output: Output, runs_target: bool) -> None:
    target = requirements.RUNNERS[output.flavour.runner] if request.into else needs(output.flavour)
    if output.format == "onnx":
        requirements.require(target | onnx_ports.NEEDS, "exporting to ONNX")
        target = requirements.RUNNERS["onnx"]
    if request.verify and not request.reference:
        requirements.require(needs(source.model.flavour) | target, "proving this port", _WITHOUT_SOURCE)
    elif request.verify:
        requirements.require(target, "proving this port", "Or skip the proof with --no-verify.")
    elif runs_target:
        requirements.require(target, f"writing {output.path.name}")


def _write_and_prove(
    registry: Registry, result: Port, request: Request, output: Output, stage: Stage, trim: bool
) -> None:
    source, plan = result._source, result._plan
    runs_target = request.verify or output.format in outputs.BY_LIBRARY or bool(request.into)
    _require_frameworks(source, request, output, runs_target)
    loader, code = (
        stage.folder / output.loader.name,
        into.code_for(request.into, stage.destination) if request.into else "",
    )
    loader.write_text(compose(result._target, output.path.name, output.format, code), encoding="utf-8")
    with ExitStack() as stack:
        oracle: Oracle | None = recorded(registry, request.reference, [source.model]) if request.reference else None
        given = batches(source.model, request.inputs)
        target = stack.enter_context(Side(result._target, loader)) if runs_target else None
        if request.verify and not oracle:
            oracle = Live(source, given, stack, cached=request.cached)
        progress.say(f"Writing {output.path}" + " while the frameworks start" * runs_target)
        if isinstance(oracle, Live):
            oracle.fill()
        tensors = outputs.planned_tensors(source, plan)
        if request.into and target:
            own = into.adopt(target, plan, request.into)
            tensors, result.adaptations = own.tensors(tensors), own.fit.adaptations
        checkpoint = Checkpoint(tensors, {"porter": sources.note_for(result._target, _still_assumed(source, request))})
        if output.format == "onnx":
            onnx_ports.export(plan.target, checkpoint, stage.folder / output.path.name, request.opset)
        else:
            outputs.write(registry, output, stage.folder, checkpoint, plan, target)
        if oracle and target:
            target.load()
            tolerance = checked_tolerance(request.tolerance, source.model.architecture.tolerance)
            _prove(Proof(oracle, target, tolerance, trim=trim), result, request)


def _prove(proof: Proof, result: Port, request: Request) -> None:
    if isinstance(proof.oracle, Live):
        proof.oracle.check_config()
    result.report = proof.run()
    result.report.assumptions = result._source.assumptions(network=not (request.reference and result.passed))
    if request.into:
        result._stock = stock.Stock()
        diagnosis.diagnose_own_class(proof, result.report, result._plan)
    elif result.passed and proof.target.model.flavour.runner != "onnx":
        result._stock = stock.measure(proof) if request.try_stock else result._stock
    else:
        diagnosis.diagnose(proof, result.report)


def _still_assumed(source: Source, request: Request) -> list[str]:
    """A port that is handed over has passed, so its reference has confirmed the network's traits."""
    return [name for name in source.assumed if not request.reference or name == "preprocess"]


def _record(result: Port, output: Output, stage: Stage, request: Request, trim: bool) -> None:
    source, target, summary = result._source, result._target, result.to_json()
    content = {
        "architecture": target.architecture.name,
        "source": {
            "name": Path(source.label).name,
            "sha256": source.sha256,
            "flavour": source.model.flavour.name,
            "settings": source.model.settings,
            "assumed": _still_assumed(source, request),
            "untrained": source.untrained,
        },
        "target": {
            "flavour": target.flavour.name,
            "format": output.format,
            "settings": target.settings,
            "trimmed": trim,
            "files": {name.as_posix(): hashing.of_file(stage.folder / name) for name in stage.files()},
        },
        "versions": requirements.versions(*needs(source.model.flavour), *needs(target.flavour)),
        "stock": summary["stock"],
        "parity": result.report.to_json(),
        "plan": summary["plan"],
    }
    records.write(stage.folder / output.record.name, content)

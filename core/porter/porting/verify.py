"""`porter.verify`: prove a checkpoint that is already ported, by porter or by hand."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.flavour import Flavour
from porter.declare.model import Model
from porter.mapping.recognise import Choices
from porter.mapping.sample import released_settings
from porter.parity.report import Report
from porter.parity.tally import checked_tolerance
from porter.porting import finding, onnx_ports
from porter.porting.batches import batches
from porter.porting.diagnosis import diagnose
from porter.porting.live import Live
from porter.porting.options import Options, parse
from porter.porting.oracles import Oracle, recorded
from porter.porting.proof import Proof
from porter.porting.sides import Side, needs
from porter.porting.source import Source, recognised
from porter.support import progress, requirements
from porter.support.errors import PorterError


def verify(
    arch: str,
    checkpoint: files.PathLike,
    *,
    against: files.PathLike | None = None,
    reference: files.PathLike | None = None,
    from_: str | None = None,
    to: str | None = None,
    inputs: files.PathLike | None = None,
    options: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> Report:
    """Run a checkpoint with the traits in its record, or else on the stock class, against its source."""
    return run(Registry(), arch, checkpoint, against, reference, from_, to, inputs, options, tolerance)


def run(
    registry: Registry,
    arch: str,
    path: files.PathLike,
    against: files.PathLike | None,
    reference: files.PathLike | None,
    from_: str | None,
    to: str | None,
    inputs: files.PathLike | None,
    given: Mapping[str, Any] | None,
    tolerance: float | None,
) -> Report:
    if bool(against) == bool(reference):
        raise PorterError("say what to verify against: either --against SOURCE or --reference R.npz.")
    if reference and inputs:
        raise PorterError("a reference brings its own input. Give --reference or --input, not both.")
    architecture = registry.architecture(arch)
    options, tolerance = parse(architecture, given), checked_tolerance(tolerance, architecture.tolerance)
    progress.say("Reading the checkpoints")
    # Options describe the source, as they do for a port. With no source, they describe the checkpoint.
    own = replace(options, trim=False) if reference else Options(Choices(leave=options.choices.leave))
    opened = {one: files.open_with(registry, one) for one in (path, against) if one}
    graphs, source = {one: found for one, found in opened.items() if found.format == "onnx"}, None
    if against and against not in graphs:
        source, options = finding.find(registry, architecture, against, from_, given)
    if path in graphs:
        ported = onnx_ports.as_source(architecture, graphs[path], str(path), source.model if source else None)
    else:
        ported = recognised(architecture, opened[path], str(path), to, own, stock=True)
    if against in graphs:
        source = onnx_ports.as_source(architecture, graphs[against], str(against), ported.model)
    required = needs(ported.model.flavour) | (needs(source.model.flavour) if source else {})
    requirements.require(
        required, "verifying this port", "Or verify against a recording, with --reference R.npz." * bool(source)
    )
    with ExitStack() as stack:
        oracle: Oracle
        if source:
            oracle = Live(source, batches(source.model, inputs), stack, cached=True)
        else:
            assert reference
            oracle = recorded(registry, reference, _possible_sources(ported, from_))
        target = stack.enter_context(Side(ported.model))
        progress.say("Starting the frameworks")
        target.fill(ported)
        if isinstance(oracle, Live):
            oracle.check_config()
        oracle.notes += target.check_config(ported)
        proof = Proof(oracle, target, tolerance, trim=options.trim or bool(ported.record and ported.record.trimmed))
        report = proof.run()
        diagnose(proof, report)
    report.assumptions = source.assumptions() if source else []
    report.notes[:0] = [
        _ran_as(ported),
        *[note for note in ported.notes if not note.startswith("Traits from") or "changed" in note],
    ]
    return report


def _ran_as(ported: Source) -> str:
    flavour = ported.model.flavour
    if flavour.runner == "onnx":
        return f"{ported.label} ran in onnxruntime, as it is."
    if ported.record:
        return f"{ported.label} ran as {flavour.name}, with the traits in its record, {ported.record.path.name}."
    changed = [name for name, value in flavour.traits.items() if ported.model.settings[name] != value]
    but = f", but for {' and '.join(changed)} as its config or --option states" if changed else ""
    return f"{ported.label} has no record, so it ran on the stock {flavour.name} class{but}."


def _possible_sources(ported: Source, from_: str | None) -> list[Model]:
    """The models that a reference for this checkpoint may have been recorded from, the likeliest first."""
    model = ported.model
    flavours = model.architecture.choose(from_) if from_ else list(model.architecture.flavours)
    origin = ported.record.document["source"] if ported.record else {}
    flavours.sort(key=lambda one: (one.name != origin.get("flavour"), one is not model.flavour))
    return [
        model if flavour is model.flavour and not origin else _as_source(model, flavour, origin)
        for flavour in flavours
        if flavour.offers(model.settings)
    ]


def _as_source(model: Model, flavour: Flavour, origin: Mapping[str, Any]) -> Model:
    local = origin["settings"] if origin.get("flavour") == flavour.name else released_settings(flavour)
    names = [trait.name for trait in model.architecture.traits if not trait.carried]
    return Model(model.architecture, flavour, {**model.settings, **{name: local[name] for name in names}})

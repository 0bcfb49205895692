"""`porter.verify`: prove a checkpoint that is already ported, by porter or by hand."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour, stock_traits
from porter.declare.inputs.images import in_words
from porter.declare.model import Model
from porter.formats import onnx_weights
from porter.formats.checkpoint import Checkpoint
from porter.frameworks.framework import framework_of, needs
from porter.jobs.port import explanation, hosting, lookup, onnx_ports, stock, stored_weights
from porter.jobs.port.live_source import Live
from porter.jobs.port.options import Options, parse
from porter.jobs.port.source import Source, recognised
from porter.mapping.recognise import Choices
from porter.mapping.sample import released_settings
from porter.proof import cases
from porter.proof.declared import DeclaredProof, FlavourOracle
from porter.proof.hosted import Hosted
from porter.support import progress, requirements
from porter.support.errors import PorterError
from porter.verdict.report import Cause, Report
from porter.verdict.tally import checked_tolerance


@dataclass(frozen=True)
class Question:
    arch: str
    checkpoint: files.PathLike
    against: files.PathLike | None
    reference: files.PathLike | None
    from_: str | None
    to: str | None
    inputs: files.PathLike | None
    options: Mapping[str, object] | None
    tolerance: float | None
    only_given_inputs: bool = False


@dataclass(frozen=True)
class _Opened:
    ported: Source
    source: Source | None
    trim: bool


def verify(
    arch: str,
    checkpoint: files.PathLike,
    *,
    against: files.PathLike | None = None,
    reference: files.PathLike | None = None,
    from_: str | None = None,
    to: str | None = None,
    inputs: files.PathLike | None = None,
    options: Mapping[str, object] | None = None,
    tolerance: float | None = None,
    only_given_inputs: bool = False,
) -> Report:
    """Run a checkpoint with the traits in its record, or else on the stock class, against its source."""
    question = Question(arch, checkpoint, against, reference, from_, to, inputs, options, tolerance, only_given_inputs)
    return run(Registry(), question)


def run(registry: Registry, question: Question) -> Report:
    if bool(question.against) == bool(question.reference):
        raise PorterError("say what to verify against: either --against SOURCE or --reference R.npz.")
    if question.reference and question.inputs:
        raise PorterError("a reference brings its own input. Give --reference or --input, not both.")
    architecture = registry.architecture(question.arch)
    tolerance = checked_tolerance(question.tolerance, architecture.tolerance)
    progress.say("Reading the checkpoints")
    opened = _open(registry, architecture, question)
    ported, source = opened.ported, opened.source
    if source:
        otherwise = "Or verify against a recording, with --reference R.npz."
        requirements.require(
            needs(ported.model.flavour) | needs(source.model.flavour), "verifying this port", otherwise
        )
    else:
        requirements.require(needs(ported.model.flavour), "verifying this port")
    with ExitStack() as stack:
        oracle: FlavourOracle
        if source:
            oracle = Live(source, cases.for_flavour(source.model, question.inputs), stack, cached=True)
        else:
            assert question.reference
            oracle = hosting.recorded(registry, question.reference, _possible_sources(ported, question.from_))
        target = stack.enter_context(Hosted(ported.model))
        progress.say("Starting the frameworks")
        hosting.fill(target, ported)
        if isinstance(oracle, Live):
            oracle.check_structure()
        oracle.notes += hosting.check_structure(target, ported, is_port=True).notes
        proof = DeclaredProof(oracle, target, tolerance, trim=opened.trim, only_given_inputs=question.only_given_inputs)
        if source and _state_other_preprocessing(source, ported):
            target.inputs_made_for = source.model
        report = proof.run()
        if not _blame_preprocessing(proof, report, ported.label):
            explanation.explain(proof, report)
    if source:
        stored_weights.audit(report, source, ported)
    report.assumptions = source.assumptions() if source else []
    report.notes[:0] = [_ran_as(ported), *ported.notes]
    return report


def _state_other_preprocessing(source: Source, ported: Source) -> bool:
    if "preprocess" in [*source.assumed, *ported.assumed] or framework_of(ported.model.flavour).is_file:
        return False
    theirs, ours = (side.model.settings["preprocess"] for side in (source, ported))
    return bool(theirs and ours and theirs != ours)


def _blame_preprocessing(proof: DeclaredProof, report: Report, label: str) -> bool:
    """If the two agree once they are fed alike."""
    target, source = proof.target, proof.target.inputs_made_for
    if source is None or not proof.tally.first_failure:
        return False
    target.inputs_made_for = None
    if not proof.trial().agrees:
        target.inputs_made_for = source
        return False
    theirs, ours = (in_words(model.settings["preprocess"]) for model in (source, target.model))
    message = f"{label} says to feed it {ours}, but the source {theirs}. Fed as the source is, it agrees."
    report.cause = Cause("input-convention", message)
    return True


def _open(registry: Registry, architecture: Architecture, question: Question) -> _Opened:
    """An ONNX file takes its size from the other side, so that one is recognised first."""
    label, against = str(question.checkpoint), question.against
    options = parse(architecture, question.options)
    # Options describe the source, as they do for a port. With no source, they describe the checkpoint.
    own_options = Options(Choices(leave=options.choices.leave)) if against else replace(options, trim=False)
    beside = lookup.companions(architecture)
    checkpoint = files.open_with(registry, question.checkpoint, beside)
    other = None if not against or lookup.is_entry(against) else files.open_with(registry, against, beside)
    source = None
    if against and not (other is not None and _is_graph(other)):
        source, options = lookup.find(registry, architecture, against, question.from_, question.options, other)
    if _is_graph(checkpoint):
        ported = onnx_ports.as_source(architecture, checkpoint, label, source.model if source else None)
    else:
        ported = recognised(architecture, checkpoint, label, question.to, own_options, stock=True)
    if other is not None and _is_graph(other):
        source = onnx_ports.as_source(architecture, other, str(against), ported.model)
    return _Opened(ported, source, options.trim or bool(ported.record and ported.record.trimmed))


def _is_graph(checkpoint: Checkpoint) -> bool:
    return checkpoint.format == onnx_weights.FORMAT.name


def _ran_as(ported: Source) -> str:
    flavour = ported.model.flavour
    if framework_of(flavour).is_file:
        return f"{ported.label} ran in onnxruntime, as it is."
    if flavour.configured and not stock.departures(ported.model).patches:
        return f"{ported.label} ran as {flavour.name}, with the traits that its config states."
    if ported.record:
        return f"{ported.label} ran as {flavour.name}, with the traits in its record, {ported.record.path.name}."
    settings = ported.model.settings
    changed = [name for name in flavour.traits if settings[name] != stock_traits(flavour, settings)[name]]
    but = f", but for {' and '.join(changed)} as its config or --option states" if changed else ""
    return f"{ported.label} has no record, so it ran on the stock {flavour.name} class{but}."


def _possible_sources(ported: Source, from_: str | None) -> list[Model]:
    """The models that a reference for this checkpoint may have been recorded from, the likeliest first."""
    model = ported.model
    flavours = model.architecture.choose(from_) if from_ else list(model.architecture.flavours)
    origin = ported.record.document["source"] if ported.record else {}
    flavours.sort(key=lambda flavour: (flavour.name != origin.get("flavour"), flavour is not model.flavour))
    return [
        model if flavour is model.flavour and not origin else _as_source(model, flavour, origin)
        for flavour in flavours
        if flavour.offers(model.settings)
    ]


def _as_source(model: Model, flavour: Flavour, origin: Mapping[str, Any]) -> Model:
    local = origin["settings"] if origin.get("flavour") == flavour.name else released_settings(flavour)
    names = [trait.name for trait in model.architecture.traits if not trait.carried]
    return Model(model.architecture, flavour, {**model.settings, **{name: local[name] for name in names}})

"""`porter.verify`: prove a checkpoint that is already ported, by porter or by hand."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.declare.inputs.images import in_words
from porter.declare.model import Model
from porter.formats import on_demand, onnx_weights
from porter.formats.checkpoint import Checkpoint
from porter.formats.onnx_graph import outline
from porter.frameworks.framework import needs
from porter.jobs.port import file_model, gguf_text, lookup, onnx_ports, recognition, route, stored_weights, trials
from porter.jobs.port.live_source import LiveSource
from porter.jobs.port.options import Options, parse
from porter.jobs.port.request import VerifyRequest
from porter.jobs.port.source import Source
from porter.mapping.recognise import Choices
from porter.mapping.sample import released_settings
from porter.proof import cases
from porter.proof.declared import DeclaredComparison, DeclaredProof, FlavourOracle, trial
from porter.proof.driver import prove
from porter.proof.hosted import Hosted
from porter.proof.hunt.budget import factor_for
from porter.running.exporting import EMBEDDING
from porter.support import progress, requirements
from porter.support.errors import PorterError
from porter.verdict.report import Cause, Report
from porter.verdict.standard import standard_for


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
    budget: float = 1,
) -> Report:
    """Prove a checkpoint against its source. It runs with the settings in its record, or else the default ones."""
    request = VerifyRequest(
        arch,
        checkpoint,
        against=against,
        reference=reference,
        from_=from_,
        to=to,
        inputs=inputs,
        options=options,
        tolerance=tolerance,
        budget=factor_for(budget, only_given_inputs=only_given_inputs),
    )
    return run(Registry(), request)


def run(registry: Registry, request: VerifyRequest) -> Report:
    if bool(request.against) == bool(request.reference):
        raise PorterError("say what to verify against: either --against SOURCE or --reference R.npz.")
    if request.reference and request.inputs:
        raise PorterError("a reference brings its own input. Give --reference or --input, not both.")
    if (ported_file := _if_gguf(registry, request)) is not None:
        from porter.jobs.port import gguf_verify

        return gguf_verify.report_for(registry, request, ported_file)
    if request.arch == route.AUTO:
        architecture = route.identified(registry, request.checkpoint)
    else:
        architecture = registry.architecture(request.arch)
    standard = standard_for(request.tolerance, architecture.tolerance)
    progress.say("Reading the checkpoints")
    opened = _open(registry, architecture, request)
    ported, source = opened.ported, opened.source
    if source:
        source.require_stated()
        otherwise = "Or verify against a recording, with --reference R.npz."
        requirements.require(
            needs(ported.model.flavour) | needs(source.model.flavour), "verifying this port", otherwise
        )
    else:
        requirements.require(needs(ported.model.flavour), "verifying this port")
    with ExitStack() as stack:
        oracle: FlavourOracle
        if source:
            batches = cases.restartable(source.model, ported.with_tokenizer(source.with_tokenizer(request.inputs)))
            oracle = live = LiveSource(source, batches, stack, cached=True)
        else:
            assert request.reference
            oracle = lookup.reference(registry, request.reference, _possible_sources(ported, request.from_))
        target = stack.enter_context(Hosted(ported.model))
        progress.say("Starting the frameworks")
        ported.fill(target)
        if source:
            live.get_ready()
        target_notes = file_model.check(target, ported, is_port=True).notes
        if source and _state_other_preprocessing(source, ported):
            target.inputs_made_for = source.model
        audit = stored_weights.of_checkpoint(source, ported, target, trim=opened.trim) if source else None
        comparison = DeclaredComparison(oracle, target, trim=opened.trim, audit=audit)
        with prove(comparison, standard, budget=request.budget) as proof:
            if source and source.checkpoint.stands_alone:
                gguf_text.check_folder(proof.tally, source, ported.checkpoint.path.parent)
            if source:
                onnx_ports.check_embedding(proof.tally, source, ported.checkpoint.path, request.tolerance)
            cause = _preprocessing_cause(proof, ported.label)
            report = proof.report().explained(cause) if cause else trials.explained_report(proof)
    notes = [ported.how_it_ran(), *ported.notes, *report.notes, *target_notes]
    return replace(report, assumptions=source.assumptions() if source else [], notes=notes)


def _if_gguf(registry: Registry, request: VerifyRequest) -> Checkpoint | None:
    if request.arch != route.AUTO:
        architecture = registry.architecture(request.arch)
        if not any(flavour.gguf for flavour in architecture.flavours) and Path(request.checkpoint).suffix != ".gguf":
            return None
    checkpoint = files.open_with(registry, request.checkpoint)
    return checkpoint if checkpoint.format == on_demand.GGUF.name else None


def _state_other_preprocessing(source: Source, ported: Source) -> bool:
    theirs, ours = source.stated_preprocessing(), ported.stated_preprocessing()
    return bool(theirs and ours and theirs != ours)


def _preprocessing_cause(proof: DeclaredProof, label: str) -> Cause | None:
    """Blame the preprocessing if the two models agree once they are fed alike."""
    target = proof.comparison.target
    source = target.inputs_made_for
    if source is None or not proof.tally.first_failure or proof.report().is_inconclusive:
        return None
    target.inputs_made_for = None
    if not trial(proof).agrees:
        target.inputs_made_for = source
        return None
    theirs, ours = (in_words(model.settings["preprocess"]) for model in (source, target.model))
    message = f"{label} says to feed it {ours}, but the source {theirs}. Fed as the source is, it agrees."
    return Cause("input-convention", message)


def _open(registry: Registry, architecture: Architecture, request: VerifyRequest) -> _Opened:
    """An ONNX file takes its size from the other side, so that one is recognised first."""
    label, against = str(request.checkpoint), request.against
    options = parse(architecture, request.options)
    # Options describe the source, as they do for a port. With no source, they describe the checkpoint.
    shared = Options(Choices(leave=options.choices.leave), weights_only=options.weights_only)
    own_options = shared if against else replace(options, trim=False)
    beside = lookup.companions(architecture)
    checkpoint = files.open_with(registry, request.checkpoint, beside)
    other = None if not against or lookup.is_entry(against) else files.open_with(registry, against, beside)
    source = None
    if against and not (other is not None and _is_graph(other)):
        source, options = lookup.find(
            registry,
            architecture,
            against,
            request.from_,
            request.options,
            other,
            for_graph=_gives_embedding(checkpoint),
        )
    if _is_graph(checkpoint):
        ported = onnx_ports.as_source(architecture, checkpoint, label, source.model if source else None)
    else:
        ported = recognition.recognised(architecture, checkpoint, label, request.to, own_options, stock=True)
    if other is not None and _is_graph(other):
        source = onnx_ports.as_source(architecture, other, str(against), ported.model)
    return _Opened(ported, source, options.trim or bool(ported.record and ported.record.trimmed))


def _is_graph(checkpoint: Checkpoint) -> bool:
    return checkpoint.format == onnx_weights.FORMAT.name


def _gives_embedding(checkpoint: Checkpoint) -> bool:
    return _is_graph(checkpoint) and any(output["name"] == EMBEDDING for output in outline(checkpoint.path)["outputs"])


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

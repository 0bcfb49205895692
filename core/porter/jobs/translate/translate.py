"""`porter.translate`: read, write, prove, and only then hand over."""

import keyword
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from porter.catalogue import files, models
from porter.catalogue.registry import Registry
from porter.declare.inputs import reading as input_files
from porter.declare.inputs import text
from porter.frameworks import gpus
from porter.frameworks.opening import NeedsLayers
from porter.jobs.delivery import Provenance, deliver_model
from porter.jobs.translate import endings, output, samples
from porter.jobs.translate.comparison import BothModels, prove_translation
from porter.jobs.translate.draft import Draft, Drafter
from porter.jobs.translate.identifiers import identifier
from porter.jobs.translate.output import Translation
from porter.jobs.translate.request import TranslateRequest, paths_among
from porter.jobs.translate.translators import Translators
from porter.mapping import names
from porter.network import finder
from porter.network.reading import Reading
from porter.network.steps import Network, Step
from porter.proof.hunt.budget import factor_for
from porter.running.calling import RunFailed
from porter.running.runner import Runner
from porter.support import modules, progress, reads
from porter.support.arrays import Array
from porter.support.errors import NeedsArguments, PorterError, WrongCommand, some
from porter.support.staging import Stage
from porter.verdict.report import Report
from porter.verdict.standard import standard_for


def _object_name(layer: str) -> str:
    """Keras calls an unnamed Lambda `lambda`."""
    word = identifier(layer, "layer")
    return f"my_{word}" if keyword.iskeyword(word) else word


def refusal_with_command(request: TranslateRequest, error: NeedsLayers) -> PorterError:
    if not error.names:
        return error
    words = ["porter", *request.command, request.label, "-o", str(request.out)]
    if request.opening.weights:
        words += ["--weights", str(request.opening.weights)]
    for name, value in request.layers.items():
        words += ["--layer", f"{name}={value}"] if isinstance(value, str) else []
    missing = []
    for name, original in error.names.items():
        missing += ["--layer", f"{name}=mine.py:{_object_name(original)}"]
    return NeedsArguments(f"{error}\nWith the original of each in mine.py", missing, words)


class _Refused(PorterError):
    """One reading of the model has steps that cannot be written."""


def refusal_of_steps(request: TranslateRequest, refused: Mapping[Step, str]) -> PorterError:
    groups: dict[str, list[str]] = {}
    for step, reason in refused.items():
        groups.setdefault(f"{step.kind.rpartition('.')[2]}: {reason}", []).append(step.name)
    lines = [f"  {what} (at {some(list(dict.fromkeys(where)), 3)})" for what, where in groups.items()]
    is_tensorflow = not any(step.kind.startswith(("onnx.", "tflite.")) for step in refused)
    cut = (
        "Cut a graph before or after them with --start and --end" if is_tensorflow else "Export the model without them"
    )
    advice = f"{cut}, or register translators with porter_layers."
    return _Refused("\n".join([f"cannot translate {request.label}:", *lines, advice]))


def translate(
    source: object,
    out: files.PathLike,
    *,
    weights: files.PathLike | None = None,
    start: Sequence[str] | None = None,
    end: Sequence[str] | None = None,
    layers: Mapping[str, object] | None = None,
    keep_layout: bool = False,
    logits: bool = False,
    inputs: object = None,
    reference: files.PathLike | None = None,
    tolerance: float | None = None,
    verify: bool = True,
    force: bool = False,
    only_given_inputs: bool = False,
    budget: float = 1,
) -> Translation:
    """Write a Keras, TensorFlow, TensorFlow Lite or ONNX model as a PyTorch class, and prove it.

    `source` is a Keras model, `MODULE:FACTORY`, or the path or `hf://` name of a saved model. `layers` gives the
    original of each Lambda or custom layer. With `logits`, a last softmax is left out. If the proof
    fails, `passed` is False and nothing is written.
    """
    request = TranslateRequest(
        source,
        Path(out),
        models.opening(start, end, weights),
        layers or {},
        keep_layout=keep_layout,
        logits=logits,
        inputs=inputs,
        reference=reference,
        tolerance=tolerance,
        verify=verify,
        force=force,
        budget=factor_for(budget, only_given_inputs=only_given_inputs),
    )
    return run(Registry(), request)


@reads.command()
def run(registry: Registry, request: TranslateRequest) -> Translation:
    request.check()
    files_out = output.TranslationOutput(registry, request)
    models.protect(request.source, *(given for given in request.layers.values() if isinstance(given, str)))
    will_read = [*input_files.files_of(request.inputs, request.reference), *paths_among(request.opening.weights)]

    def write_and_prove(stage: Stage) -> tuple[Translation, Provenance]:
        job = _TranslateJob(registry, request, files_out, stage)
        with gpus.full_precision():
            return job.best(), Provenance(libraries=[*job.libraries, "torch"])

    return deliver_model(files_out, write_and_prove, will_read=will_read, force=request.force)


def _opened(registry: Registry, request: TranslateRequest) -> object:
    layers = {
        name: modules.object_from(given) if isinstance(given, str) else given for name, given in request.layers.items()
    }
    model = models.named(request.source) if isinstance(request.source, str) else request.source
    if layers and not paths_among(model):
        raise PorterError("--layer is for a saved model. One that is built in code has its own layers. Leave it out.")
    try:
        (model,) = models.opened(registry, [model], replace(request.opening, layers=layers))
    except NeedsLayers as error:
        raise refusal_with_command(request, error) from None
    return model


def _watch_branches(model: Any, draft: Draft) -> set[str]:
    """Give the paths of the torch model's branches. Each is taken out of the set when it runs."""
    untaken = {path for path, member in draft.root.walk() if member.is_branch}
    for path in untaken:
        model.get_submodule(path).register_forward_pre_hook(lambda *_, path=path: untaken.discard(path))
    return untaken


class _TranslateJob:
    def __init__(
        self, registry: Registry, request: TranslateRequest, files_out: output.TranslationOutput, stage: Stage
    ) -> None:
        self._registry, self._request, self._output, self._stage = registry, request, files_out, stage
        self._standard = standard_for(request.tolerance)
        self._reference = None
        if request.reference:
            self._reference = dict(files.open_with(registry, request.reference))
        progress.say("Opening the model")
        self._model = _opened(registry, request)
        self._framework = registry.framework_for(self._model, "source")
        self._translators = Translators(registry)
        if lines := text.file_of(models.with_tokenizers(request.inputs, request.source)):
            self._request = replace(request, inputs=samples.of_text(lines, self._framework.runner(self._model)))

    @property
    def libraries(self) -> list[str]:
        return [*self._framework.requires, *self._framework.may_use]

    def best(self) -> Translation:
        """A model may be read in several ways. A plainer one is tried if the most readable one fails."""
        failed: Translation | None = None
        refusal: PorterError | None = None
        for reading in self._readings():
            progress.say("Writing the code")
            try:
                result = self._attempt(reading)
            except (RunFailed, _Refused) as error:
                refusal = refusal or error
                continue
            if result.passed is not False or result.report.is_inconclusive:
                return result
            failed = result if failed is None else failed
        if failed is None:
            raise refusal or WrongCommand(
                f"{self._request.label} is no Keras, TensorFlow, TensorFlow Lite or ONNX model."
            )
        return failed

    def _readings(self) -> Iterator[Reading]:
        for reading in self._framework.readings(self._model, self._translators.needs(self._example())):
            network = reading.network
            if reading.frees_batch and not self._request.verify:
                continue
            if any(step.unreadable for step in network.every_step()):
                if not reading.frees_batch:
                    yield reading
                continue
            written: list[list[object]] = []
            for formulas in finder.Formulas:
                found = finder.with_layers(network, formulas)
                if (kinds := [step.kind for step in found.every_step()]) not in written:
                    written.append([*kinds])
                    if rewritten := self._rewritten(found, is_fallback=len(written) > 1):
                        yield replace(reading, network=rewritten)

    def _rewritten(self, network: Network, *, is_fallback: bool) -> Network | None:
        """A plainer reading may have lost the layers that the rewrite looks for. The earlier verdict then stands."""
        try:
            return self._request.rewrite(network) if self._request.rewrite else network
        except PorterError:
            if is_fallback:
                return None
            raise

    def _example(self) -> Mapping[str, Array] | Sequence[Array] | None:
        if self._request.inputs is not None:
            return samples.example(self._request.inputs)
        return samples.example(self._reference) if self._reference else None

    def _attempt(self, reading: Reading) -> Translation:
        request, network = self._request, reading.network
        if unreadable := {step: step.unreadable for step in network.every_step() if step.unreadable}:
            raise refusal_of_steps(request, unreadable)
        network.name = network.name or request.out.stem
        last = endings.of(network)
        left_out = last if request.logits else {}
        keep_layout = request.keep_layout or reading.keeps_layout
        drafter = Drafter(endings.without(network, left_out), self._translators.find, keep_layout)
        draft = drafter.draft()
        if draft.attempt.refused:
            raise refusal_of_steps(request, draft.attempt.refused)
        class_name = self._output.write(self._stage, draft, reading.vocabularies)
        report = self._proof(reading, drafter, draft, left_out) if request.verify else Report()
        if report.passed is not False:
            report.notes.extend(endings.notes(last, reading.output_names, are_left_out=request.logits))
        if report.passed is not False and reading.vocabularies:
            cut_off, path = some(list(reading.vocabularies), 3), self._output.vocabulary
            report.notes.append(f"The class takes what {cut_off} made of the strings. {path} has the vocabulary.")
        inputs, outputs = draft.signature()
        result = Translation(
            replace(report, assumptions=[*reading.assumptions, *dict.fromkeys(draft.attempt.assumptions)]),
            _source=self._request.label,
            _framework=self._framework.name,
            _class_name=class_name,
            _inputs=inputs,
            _outputs=outputs,
            _arguments=list(draft.arguments),
            _steps=list(output.plan(draft)),
        )
        for what, layers in {**reading.left_behind, **draft.attempt.left_behind}.items():
            where = some(names.brief(list(dict.fromkeys(layers))), 4)
            result.adaptations.append(f"{what} ({where})" if where else what)
        return result

    def _proof(self, reading: Reading, drafter: Drafter, draft: Draft, left_out: Mapping[int, Step]) -> Report:
        progress.say("Loading the translation")
        model = modules.execute(self._stage.folder / self._output.loader.name).load()
        if left_out:
            endings.put_back(model, left_out, draft.outputs)
        target, oracle = self._registry.runner_for(model), self._model if reading.oracle is None else reading.oracle
        source = oracle if isinstance(oracle, Runner) else self._registry.runner_for(oracle)
        untaken = _watch_branches(model, draft)
        with source.in_inference():
            models = BothModels(source, target, reading, drafter, draft)
            report = prove_translation(models, self._request, self._standard, self._reference)
        asleep = [f"no input took the branch {path}, so it is not proven" for path in sorted(untaken)]
        return replace(report, asleep=[*report.asleep, *asleep]) if report.passed else report

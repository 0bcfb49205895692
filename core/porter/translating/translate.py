"""`porter.translate`: read, write, prove, and only then hand over."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from porter.catalogue import files, models
from porter.catalogue import record as records
from porter.catalogue.registry import Registry
from porter.declare.inputs.reading import require_path
from porter.declare.network import Needs, Reading
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.frameworks.compose import loader_name
from porter.frameworks.framework import Opening
from porter.frameworks.opening import NeedsLayers
from porter.mapping import names, plan
from porter.parity.report import INCONCLUSIVE, Report
from porter.parity.tally import checked_tolerance
from porter.parity.traced import Terms
from porter.running.runner import RunFailed
from porter.support import hashing, modules, progress, requirements
from porter.support.arrays import Array
from porter.support.errors import PorterError, some
from porter.support.staging import Stage, staged
from porter.translating import samples
from porter.translating.drafting import Draft, Drafter
from porter.translating.proving import Prover, Reference
from porter.translating.result import Translation
from porter.translating.spelling import identifier
from porter.translating.translators import Translators

_ENDINGS = (".pt", ".pth")


@dataclass(frozen=True)
class Request:
    out: Path
    opening: Opening = field(default_factory=Opening)
    #: By name, the user's own function or class, or MODULE:OBJECT.
    layers: Mapping[str, object] = field(default_factory=dict)
    keep_layout: bool = False
    inputs: object = None
    reference: files.PathLike | None = None
    tolerance: float | None = None
    verify: bool = True
    force: bool = False
    only_given_inputs: bool = False


def translate(
    source: object,
    out: files.PathLike,
    *,
    weights: files.PathLike | None = None,
    start: Sequence[str] | None = None,
    end: Sequence[str] | None = None,
    layers: Mapping[str, object] | None = None,
    keep_layout: bool = False,
    inputs: object = None,
    reference: files.PathLike | None = None,
    tolerance: float | None = None,
    verify: bool = True,
    force: bool = False,
    only_given_inputs: bool = False,
) -> Translation:
    """Write a Keras model or a TensorFlow graph as a PyTorch class, and prove it.

    `source` is a Keras model, `MODULE:FACTORY`, or the path or `hf://` name of a saved model. `layers` gives the
    original of each Lambda or custom layer. If the proof fails, `passed` is False and nothing is written.
    """
    opening = models.opening(start, end, weights)
    request = Request(
        Path(out), opening, layers or {}, keep_layout, inputs, reference, tolerance, verify, force, only_given_inputs
    )
    return run(Registry(), source, request)


def run(registry: Registry, source: object, request: Request) -> Translation:
    out = request.out.expanduser()
    if out.suffix not in _ENDINGS:
        raise PorterError(f"cannot write {out}. End its name in {' or '.join(_ENDINGS)}.")
    if not request.verify and (request.reference or request.tolerance is not None):
        raise PorterError("--no-verify skips the proof, so --reference and --tolerance would do nothing. Choose one.")
    if isinstance(request.inputs, str | os.PathLike):
        require_path(Path(request.inputs).expanduser())
    if request.verify:
        requirements.require({"torch": "torch"}, "proving a translation", "Or skip the proof with --no-verify.")
    job = _Job(registry, source, replace(request, out=out))
    with staged(out, sources=job.read_files, may_replace=job.may_replace) as stage:
        for path in job.paths:
            stage.check(path.name)
        return job.run(stage)


class _Job:
    def __init__(self, registry: Registry, source: object, request: Request) -> None:
        self._registry, self._source, self._request = registry, source, request
        self._terms = Terms(checked_tolerance(request.tolerance), only_given_inputs=request.only_given_inputs)
        self._reference = None
        if request.reference:
            self._reference = Reference(Path(request.reference), dict(files.open_with(registry, request.reference)))
        self._label = os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__
        out = request.out
        self.paths = out, out.with_name(loader_name(out)), out.with_name(out.name + records.SUFFIX)
        given = (source, request.opening.weights, request.inputs, request.reference)
        self.read_files = [Path(path).expanduser() for path in given if isinstance(path, str | os.PathLike)]

    def may_replace(self, path: Path) -> bool:
        """An earlier translation of the same name, unless it was edited since."""
        if self._request.force:
            return True
        try:
            earlier = records.read(self.paths[2])
        except PorterError:
            return False
        return earlier.source_hash == self._source_hash() != "" and earlier.vouches_for(path)

    def _source_hash(self) -> str:
        """Empty for a model that is not one file, or one folder of them."""
        given = (self._source, self._request.opening.weights)
        paths = [Path(path).expanduser() for path in given if isinstance(path, str | os.PathLike)]
        found = [file for path in paths for file in ([path] if path.is_file() else sorted(path.glob("variables/*")))]
        return hashing.of_json([hashing.of_file(file) for file in found]) if found else ""

    def run(self, stage: Stage) -> Translation:
        progress.say("Opening the model")
        model = self._opened()
        framework, translators = self._registry.framework_for(model, "source"), Translators(self._registry)
        needs = Needs(translators.kinds, lambda step: translators.find(step) is not None, self._example())
        result: Translation | None = None
        refusal: PorterError | None = None
        # A model may be read in several ways. A plainer one is tried if the most readable one fails.
        for reading in framework.readings(model, needs):
            progress.say("Writing the code")
            reading.network.name = reading.network.name or self._request.out.stem
            drafter = Drafter(reading.network, translators.find, self._request.keep_layout)
            draft = drafter.draft()
            if draft.attempt.refused:
                refusal = refusal or self._refusal(draft)
                continue
            attempt = self._written(stage, reading, draft, framework.name)
            if self._request.verify:
                try:
                    attempt.report = self._proof(stage, model, reading, drafter, draft)
                except RunFailed as error:
                    refusal = refusal or error
                    continue
            attempt.report.assumptions = list(reading.assumptions)
            if attempt.passed is not False:
                return self._commit(stage, attempt)
            result = result or attempt
            if attempt.cause and attempt.cause.kind == INCONCLUSIVE:
                break
        if result is None:
            raise refusal or PorterError(
                f"{self._label} is not a Keras model or a TensorFlow graph. Name one of those."
            )
        return result

    def _example(self) -> Mapping[str, Array] | Sequence[Array] | None:
        if self._request.inputs is not None:
            return samples.example(self._request.inputs)
        return samples.example(self._reference.arrays) if self._reference else None

    def _opened(self) -> object:
        request, source = self._request, self._source
        layers = {
            name: modules.object_from(given) if isinstance(given, str) else given
            for name, given in request.layers.items()
        }
        model = models.named(source) if isinstance(source, str) else source
        if layers and not isinstance(model, str | os.PathLike):
            raise PorterError(
                "--layer is for a saved model. One that is built in code has its own layers. Leave it out."
            )
        try:
            (model,) = models.opened(self._registry, [model], replace(request.opening, layers=layers))
        except NeedsLayers as error:
            raise PorterError(f"{error}{self._command(error.names)}") from None
        if isinstance(model, Path):
            raise PorterError(
                f"{self._label} is an ONNX file. Name the Keras or TensorFlow model that it was made from."
            )
        return model

    def _command(self, missing: Sequence[str]) -> str:
        if not missing:
            return ""
        request = self._request
        words = ["porter", "translate", self._label, "-o", str(request.out)]
        words += ["--weights", str(request.opening.weights)] if request.opening.weights else []
        given = {name: value for name, value in request.layers.items() if isinstance(value, str)}
        for name, value in (given | {name: f"mine.py:{identifier(name, 'layer')}" for name in missing}).items():
            words += ["--layer", f"{name}={value}"]
        return f"\nPut the original of each in mine.py, and run:\n  {shlex.join(words)}"

    def _refusal(self, draft: Draft) -> PorterError:
        groups: dict[str, list[str]] = {}
        for step, reason in draft.attempt.refused.items():
            groups.setdefault(f"{step.kind.removeprefix('tf.')}: {reason}", []).append(step.name)
        lines = [f"  {what} (at {some(list(dict.fromkeys(where)), 3)})" for what, where in groups.items()]
        return PorterError(
            f"cannot translate {self._label}:\n" + "\n".join(lines) + "\n"
            "Cut a graph before or after them with --start and --end, or register translators with porter_layers."
        )

    def _written(self, stage: Stage, reading: Reading, draft: Draft, framework: str) -> Translation:
        out, loader, _ = self.paths
        text, class_name = draft.text(out.name)
        (stage.folder / loader.name).write_text(text, encoding="utf-8")
        (stage.folder / out.name).unlink(missing_ok=True)
        checkpoint = Checkpoint({name: Tensor.of(values) for name, values in draft.tensors().items()})
        files.write(files.format_for(self._registry, out), checkpoint, stage.folder / out.name)
        result = Translation(
            Report(), self._label, framework, class_name, *draft.signature(), list(draft.arguments), list(_plan(draft))
        )
        for what, layers in {**reading.left_behind, **draft.attempt.left_behind}.items():
            where = some(names.brief(list(dict.fromkeys(layers))), 4)
            result.adaptations.append(f"{what} ({where})" if where else what)
        return result

    def _proof(self, stage: Stage, model: object, reading: Reading, drafter: Drafter, draft: Draft) -> Report:
        progress.say("Loading the translation")
        target = self._registry.runner_for(modules.execute(stage.folder / self.paths[1].name).load())
        source = self._registry.runner_for(model)
        with source.in_inference():
            return Prover(source, target, reading, drafter, draft, self._terms).prove(
                self._request.inputs, self._reference
            )

    def _commit(self, stage: Stage, result: Translation) -> Translation:
        summary = result.to_json()
        written = {path.name: hashing.of_file(stage.folder / path.name) for path in self.paths[:2]}
        content = {
            "architecture": summary["architecture"],
            "source": {
                "name": Path(self._label).name,
                "sha256": self._source_hash(),
                "flavour": summary["from"],
                "settings": {},
                "assumed": [],
                "untrained": False,
            },
            "target": {
                "flavour": summary["to"],
                "format": files.format_for(self._registry, self.paths[0]).name,
                "settings": summary["settings"],
                "trimmed": False,
                "files": written,
            },
            "versions": requirements.versions("tensorflow", "keras", "tf_keras", "torch"),
            "stock": summary["stock"],
            "adaptations": result.adaptations,
            "parity": result.report.to_json(),
            "plan": summary["plan"],
        }
        records.write(stage.folder / self.paths[2].name, content)
        stage.commit()
        result.output, result.loader, result.record = self.paths
        return result


def _plan(draft: Draft) -> Iterator[plan.Step]:
    for name, member, path in draft.root.tensors():
        if member.sources and path not in member.fixed and path != "num_batches_tracked":
            yield plan.Step("map", ", ".join(member.sources), name, "")
        else:
            yield plan.Step("fill", None, name, "a constant")

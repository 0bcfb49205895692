"""Write a planned port to a stage, prove what lies there, and move it into place."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from porter.catalogue import files
from porter.catalogue import record as records
from porter.catalogue.registry import Registry
from porter.formats import sink
from porter.formats.checkpoint import Checkpoint
from porter.frameworks.compose import FOLDER, compose
from porter.frameworks.framework import framework_of, needs
from porter.frameworks.onnx.flavour import export_needs
from porter.jobs.port import assumed_traits, folders, hosting, onnx_ports, stock, streaming
from porter.jobs.port import output as outputs
from porter.jobs.port import own_class as into
from porter.jobs.port.live_source import Live
from porter.jobs.port.output import PortOutput
from porter.jobs.port.request import PortRequest
from porter.jobs.port.result import Port
from porter.jobs.port.source import note_for
from porter.proof import cases
from porter.proof.declared import DeclaredProof, FlavourOracle
from porter.proof.hosted import Hosted
from porter.support import hashing, progress, requirements
from porter.support.staging import Stage, staged
from porter.verdict.tally import checked_tolerance

_WITHOUT_SOURCE = (
    "Or prove against activations recorded elsewhere (--reference R.npz), or skip the proof (--no-verify)."
)


class Delivery:
    """It fills in the result that it is given."""

    def __init__(self, registry: Registry, request: PortRequest, output: PortOutput, result: Port, trim: bool) -> None:
        self._registry = registry
        self._request = request
        self._output = output
        self._result = result
        self._trim = trim
        self._source = result._source
        self._plan = result._plan
        self._target = result._target
        self._confirmed: set[str] = set()
        #: Along which the written tensors are split over ranks.
        self._axes: Mapping[str, int] = {}
        self._digests: dict[Path, str] = {}
        self._runs_target = request.verify or output.is_saved_by_library or bool(request.into)

    def run(self) -> None:
        request, output, result = self._request, self._output, self._result
        is_ours, earlier_files = outputs.may_replace(output, self._source)
        spared = [*self._source.checkpoint.files, *(Path(path) for path in (request.reference, request.inputs) if path)]
        with staged(output.path, sources=spared, may_replace=lambda path: request.force or is_ours(path)) as stage:
            stage.check(output.loader.name)
            stage.check(output.record.name)
            if output.format != FOLDER:
                stage.check(output.path.name)
            self._require_frameworks()
            with ThreadPoolExecutor(1) as background:
                hashed = background.submit(lambda: self._source.sha256)
                with sink.hashing_into(self._digests):
                    self._write_and_prove(stage)
                hashed.result()
                if result.passed is False:
                    return
                # The record hashes the files while they go to the disk.
                flushed = background.submit(stage.flush)
                record = self._record(stage)
                flushed.result()
            records.write(stage.folder / output.record.name, record)
            obsolete = [path for path in earlier_files if path.is_file() and is_ours(path)]
            if output.format == FOLDER:
                obsolete += files.earlier_shards(output.path / output.flavour.saved_in)
            stage.commit(dict.fromkeys(obsolete))
            result.output, result.loader, result.record = output.path, output.loader, output.record

    def _require_frameworks(self) -> None:
        request, flavour = self._request, self._target.flavour
        if self._output.is_export:
            requirements.require(export_needs(self._output.flavour), "exporting to ONNX")
        target = dict(framework_of(flavour).requires) if request.into else needs(flavour)
        if request.verify and not request.reference:
            requirements.require(needs(self._source.model.flavour) | target, "proving this port", _WITHOUT_SOURCE)
        elif request.verify:
            requirements.require(target, "proving this port", "Or skip the proof with --no-verify.")
        elif self._runs_target:
            requirements.require(target, f"writing {self._output.path.name}")

    def _write_and_prove(self, stage: Stage) -> None:
        request, output, source = self._request, self._output, self._source
        loader = stage.folder / output.loader.name
        own_code = into.code_for(request.into, stage.destination) if request.into else ""
        loader.write_text(compose(self._target, output.path.name, output.format, own_code), encoding="utf-8")
        if not self._runs_target:
            progress.say(f"Writing {output.path}")
            self._write(stage, None)
            return
        with ExitStack() as stack:
            # Bad inputs are refused before any framework starts.
            reference = (
                hosting.recorded(self._registry, request.reference, [source.model]) if request.reference else None
            )
            batches = cases.for_flavour(source.model, request.inputs)
            target = stack.enter_context(Hosted(self._target, loader, own_class=bool(request.into)))
            live = Live(source, batches, stack, cached=request.cached) if request.verify and not reference else None
            progress.say(f"Writing {output.path} while the frameworks start")
            if live:
                live.fill()
            self._write(stage, target)
            if oracle := live or reference:
                self._load(stage, target)
                proof = self._proof(oracle, target)
                if live and live.is_starting and not target.is_streamed:
                    first_batches = stack.enter_context(proof.running_ahead())
                    if target.by_plugin and request.try_stock:
                        stock.foresee(proof, first_batches)
                if live:
                    live.check_structure()
                self._prove(proof)

    def _write(self, stage: Stage, target: Hosted | None) -> None:
        request, output = self._request, self._output
        tensors = outputs.planned_tensors(self._source, self._plan)
        if request.into and target:
            own_class = into.adopt(target, self._plan, request.into)
            tensors = own_class.tensors(tensors)
            self._result.adaptations = own_class.fit.adaptations
        note = note_for(self._target, self._still_assumed())
        checkpoint, path = Checkpoint(tensors, {"porter": note}), stage.folder / output.path.name
        if output.is_export:
            onnx_ports.export(self._plan.target, checkpoint, path, request.opset)
        elif output.is_saved_by_library and target:
            hosting.build_from_checkpoint(target, checkpoint)
            target.runner.save(path, note)
        elif output.format == FOLDER:
            self._axes = folders.write(self._registry, path, checkpoint, self._plan.target)
            folders.carry(self._source, output.flavour, path)
        else:
            files.write(self._registry.formats[output.format], checkpoint, path)

    def _load(self, stage: Stage, target: Hosted) -> None:
        output, in_folder = self._output, self._output.format == FOLDER
        path = stage.folder / output.path.name
        weights = path / output.flavour.saved_in if in_folder else path
        form = files.format_for(self._registry, weights).name if in_folder else output.format
        if target.by_plugin and streaming.is_wanted(self._target, form):
            stored = streaming.of_port(self._target, weights, in_folder=in_folder, axes=self._axes)
            target.stream(stored, path if in_folder else None)
        else:
            target.load()

    def _proof(self, oracle: FlavourOracle, target: Hosted) -> DeclaredProof:
        request = self._request
        tolerance = checked_tolerance(request.tolerance, self._target.architecture.tolerance)
        return DeclaredProof(oracle, target, tolerance, trim=self._trim, only_given_inputs=request.only_given_inputs)

    def _prove(self, proof: DeclaredProof) -> None:
        request, result, target = self._request, self._result, proof.target
        result.report = proof.run()
        if target.is_streamed:
            result.report.notes.append(streaming.NOTE)
        if request.reference and result.passed and target.by_plugin:
            self._confirmed = assumed_traits.confirmed(proof, self._source.assumed)
        result.report.assumptions = self._source.assumptions(self._confirmed)
        if request.into:
            result._stock = stock.Stock()
        if not result.passed:
            from porter.jobs.port import explanation

            explanation.explain(proof, result.report, self._plan if request.into else None)
        elif target.by_plugin and request.try_stock:
            result._stock = stock.measure(proof)

    def _still_assumed(self) -> list[str]:
        return [name for name in self._source.assumed if name not in self._confirmed]

    def _digest(self, path: Path) -> str:
        return self._digests.get(path) or hashing.of_file(path)

    def _record(self, stage: Stage) -> dict[str, object]:
        source, target, summary = self._source, self._target, self._result.to_json()
        return {
            "architecture": target.architecture.name,
            "source": {
                "name": Path(source.label).name,
                "sha256": source.sha256,
                "flavour": source.model.flavour.name,
                "settings": source.model.settings,
                "assumed": self._still_assumed(),
                "untrained": source.untrained,
            },
            "target": {
                "flavour": target.flavour.name,
                "format": self._output.format,
                "settings": target.settings,
                "trimmed": self._trim,
                "files": {name.as_posix(): self._digest(stage.folder / name) for name in stage.files()},
            },
            "versions": requirements.versions(*needs(source.model.flavour), *needs(target.flavour)),
            "stock": summary["stock"],
            "parity": self._result.report.to_json(),
            "plan": summary["plan"],
        }

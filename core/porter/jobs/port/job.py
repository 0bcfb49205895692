"""Port a recognised source with its plugin: plan the port, write it, prove it, and only then hand it over."""

import math
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from porter.catalogue.registry import Registry
from porter.declare.inputs import reading
from porter.declare.model import Model
from porter.formats.checkpoint import Checkpoint
from porter.frameworks.compose import compose
from porter.frameworks.framework import framework_of, needs
from porter.jobs.delivery import Outcome, Provenance, deliver_model
from porter.jobs.port import output as outputs
from porter.jobs.port import stock
from porter.jobs.port.output import PortOutput
from porter.jobs.port.request import PortRequest
from porter.jobs.port.source import Source, note_for
from porter.mapping.plan import Plan, retarget
from porter.support import code_files, progress, reads, requirements
from porter.support.errors import PorterError
from porter.support.staging import Stage
from porter.verdict.report import Report
from porter.verdict.standard import standard_for

if TYPE_CHECKING:
    from porter.proof.declared import FlavourOracle
    from porter.proof.hosted import Hosted

_WITHOUT_SOURCE = (
    "Or prove against activations recorded elsewhere (--reference R.npz), or skip the proof (--no-verify)."
)


@dataclass(repr=False)
class Port(Outcome):
    """What `porter.port` did."""

    _source: Source = field(repr=False)
    _plan: Plan = field(repr=False)
    _output: PortOutput = field(repr=False)
    #: The model that the output holds. It is the plan's target, unless that was exported.
    _target: Model = field(repr=False)
    _stock: stock.Stock = field(repr=False)
    _into: str | None = field(default=None, repr=False)

    @property
    def needs_patch(self) -> bool | None:
        return self._stock.needs_patch

    def to_json(self) -> dict[str, Any]:
        source, target = self._plan.source, self._target
        return {
            "architecture": source.architecture.name,
            "source": self._source.label,
            "untrained": self._source.untrained,
            "from": source.flavour.name,
            "to": target.flavour.name,
            "settings": target.settings,
            "stock": asdict(self._stock),
            **super().to_json(),
            "plan": [vars(step) for step in self._plan.steps],
        }


@reads.command()
def port_source(registry: Registry, source: Source, request: PortRequest, *, trim: bool = False) -> Port:
    if not request.reference:
        source.require_stated()
    output = outputs.choose(registry, source, request)
    notes = [*source.notes, *_trim_notes(source, trim), *output.left_behind()]
    plan = source.plan(retarget(source.model, output.flavour, trim=trim))
    target = output.prepare(plan)
    result = Port(
        Report(assumptions=source.assumptions()),
        _source=source,
        _plan=plan,
        _output=output,
        _target=target,
        _stock=output.departures(plan.target),
        _into=request.into,
    )
    if not request.dry_run:
        if request.into:
            code_files.protect(request.into)
        will_read = [*source.checkpoint.files, *reading.files_of(request.reference, request.inputs)]
        deliver_model(output, _PortJob(registry, request, result, trim).run, will_read=will_read, force=request.force)
    result.report.notes[:0] = notes
    return result


def _trim_notes(source: Source, trim: bool) -> list[str]:
    rule = source.model.architecture.trim
    if rule is None:
        return []
    used = {size for layer in source.model.layers() for shape in layer.tensors.values() for size in shape}
    amount = f"{rule.length} {rule.dimensions[0]}"
    if any(name in used and source.model.settings[name] == rule.length for name in rule.dimensions):
        state = "It was dropped." if trim else f"It was kept; --option {rule.option}=drop removes it."
        return [f"{amount}: {rule.help}. {state}"]
    if trim:
        raise PorterError(f"{rule.option}=drop is for {amount}, which {source.label} does not have.")
    return []


class _PortJob:
    """Writes and proves one port on a stage, and fills in its result. What a proof needs is imported only for one."""

    def __init__(self, registry: Registry, request: PortRequest, result: Port, trim: bool) -> None:
        self._registry = registry
        self._request = request
        self._result = result
        self._trim = trim
        self._source, self._output, self._target = result._source, result._output, result._target
        #: The source's settings that nothing has stated or confirmed so far.
        self._assumed = list(self._source.assumed)
        #: For the user's own class, its name for each of the plan's tensors.
        self._own_names: dict[str, str] | None = None

    def run(self, stage: Stage) -> tuple[Port, Provenance]:
        request, output = self._request, self._output
        runs_target = request.verify or output.is_written_by_model or bool(request.into)
        self._require_frameworks(runs_target)
        if self._target.flavour.gguf:
            self._write_for_llama_cpp(stage)
        else:
            self._write_with_loader(stage, runs_target)
        libraries = [*needs(self._source.model.flavour), *needs(self._target.flavour)]
        return self._result, Provenance(libraries, self._source.model.settings, self._assumed, trimmed=self._trim)

    def _write_for_llama_cpp(self, stage: Stage) -> None:
        from porter.jobs.port import gguf_output

        request, result, path = self._request, self._result, self._output.path
        if request.verify:
            from porter.frameworks.llama_cpp import copies

            # In float32, and at most once more as it is.
            copies.require_room(6 * sum(map(math.prod, result._plan.shapes().values())), self._source.label)
        progress.say(f"Writing {path}")
        self._write(stage, None)
        if not request.verify:
            result.report.notes.extend(
                f"It will answer wrongly: {how}." for how in gguf_output.departures(self._target)
            )
            return
        from porter.jobs.port import gguf_proof

        asked = gguf_proof.GgufRequest(
            path=stage.folder / path.name,
            label=str(path),
            standard=standard_for(request.tolerance, self._target.architecture.tolerance),
            budget=request.budget,
            inputs=request.inputs,
            reference=request.reference,
        )
        report = gguf_proof.report_for(self._registry, self._source, asked)
        result.report = replace(report, assumptions=result.report.assumptions)

    def _write_with_loader(self, stage: Stage, runs_target: bool) -> None:
        request, output = self._request, self._output
        own_code = ""
        if request.into:
            from porter.jobs.port import own_class

            own_code = own_class.code_for(request.into, stage.destination)
        loader = stage.folder / output.loader.name
        loader.write_text(compose(self._target, output.path.name, output.format, own_code), encoding="utf-8")
        if runs_target:
            self._write_beside_workers(stage, loader)
        else:
            progress.say(f"Writing {output.path}")
            self._write(stage, None)

    def _require_frameworks(self, runs_target: bool) -> None:
        request, flavour = self._request, self._target.flavour
        self._output.require_writer()
        target = dict(framework_of(flavour).requires) if request.into else needs(flavour)
        if request.verify and not request.reference:
            requirements.require(needs(self._source.model.flavour) | target, "proving this port", _WITHOUT_SOURCE)
        elif request.verify:
            requirements.require(target, "proving this port", "Or skip the proof with --no-verify.")
        elif runs_target:
            requirements.require(target, f"writing {self._output.path.name}")

    def _write_beside_workers(self, stage: Stage, loader: Path) -> None:
        """Start the frameworks, write the port while they start, and prove it if the user wants that."""
        from porter.jobs.port import lookup
        from porter.jobs.port.live_source import LiveSource
        from porter.proof import cases
        from porter.proof.hosted import Hosted

        request, source = self._request, self._source
        with ExitStack() as stack:
            # Bad inputs are refused before any framework starts.
            oracle: FlavourOracle | None = None
            if request.reference:
                oracle = lookup.reference(self._registry, request.reference, [source.model])
            batches = cases.restartable(source.model, source.with_tokenizer(request.inputs))
            target = stack.enter_context(Hosted(self._target, loader, own_class=bool(request.into)))
            progress.say(f"Writing {self._output.path} while the frameworks start")
            if request.verify and oracle is None:
                oracle = LiveSource(source, batches, stack, cached=request.cached)
                oracle.start_building()
            self._write(stage, target)
            if oracle:
                self._output.load(target, stage.folder)
                self._prove(oracle, target, stage)

    def _write(self, stage: Stage, target: "Hosted | None") -> None:
        request, plan = self._request, self._result._plan
        tensors = outputs.planned_tensors(self._source, plan)
        if request.into and target:
            from porter.jobs.port import own_class

            adopted = own_class.adopt(target, plan, request.into)
            tensors = adopted.tensors(tensors)
            self._own_names = {planned: own for own, planned in adopted.fit.origins.items()}
            self._result.adaptations = adopted.fit.adaptations
        checkpoint = Checkpoint(tensors, {"porter": note_for(self._target, self._assumed)})
        self._output.write(checkpoint, plan.target, stage.folder / self._output.path.name, target)

    def _prove(self, oracle: "FlavourOracle", target: "Hosted", stage: Stage) -> None:
        from porter.jobs.port import gguf_text, onnx_ports, stored_weights, streaming, trials
        from porter.proof.declared import DeclaredComparison
        from porter.proof.driver import prove

        request, result = self._request, self._result
        tries_stock = bool(target.author) and request.try_stock
        comparison = DeclaredComparison(
            oracle,
            target,
            trim=self._trim,
            audit=stored_weights.of_loaded_model(result._plan, target, self._own_names),
            foreseen=trials.stock_settings(target.model) if tries_stock else None,
        )
        standard = standard_for(request.tolerance, self._target.architecture.tolerance)
        if request.into:
            result._stock = stock.Stock()
        with prove(comparison, standard, budget=request.budget) as proof:
            if self._source.checkpoint.stands_alone:
                gguf_text.check_folder(proof.tally, self._source, stage.folder / self._output.path.name)
            onnx_ports.check_embedding(
                proof.tally, self._source, stage.folder / self._output.path.name, request.tolerance
            )
            report = trials.explained_report(proof, result._plan if request.into else None)
            confirmed: set[str] = set()
            if report.passed and request.reference and target.author:
                confirmed = trials.confirmed_traits(proof, self._source.assumed)
            if report.passed and tries_stock:
                result._stock = trials.try_stock_class(proof)
        if target.is_streamed:
            report.notes.append(streaming.NOTE)
        self._assumed = [name for name in self._assumed if name not in confirmed]
        result.report = replace(report, assumptions=self._source.assumptions(confirmed))

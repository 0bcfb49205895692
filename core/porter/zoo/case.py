"""Check one entry against one target. This runs in a process of its own."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from porter.catalogue import weights
from porter.catalogue.entry import Entry
from porter.catalogue.registry import Registry
from porter.frameworks.framework import needs
from porter.frameworks.onnx import Onnx
from porter.frameworks.onnx import flavour as onnx_flavour
from porter.jobs.port import lookup, output, zoo_source
from porter.jobs.port.job import port_source
from porter.jobs.port.request import PortRequest
from porter.jobs.port.source import Source
from porter.mapping.plan import retarget
from porter.proof.declared import DeclaredComparison
from porter.proof.driver import prove
from porter.proof.hosted import Hosted
from porter.support import requirements
from porter.support.errors import ModelFailed, PluginError, PorterError, WeightsChanged
from porter.verdict.report import Report
from porter.verdict.standard import standard_for
from porter.zoo import blame
from porter.zoo.result import Job, Result


@dataclass(frozen=True)
class _Libraries:
    source: dict[str, str]
    target: dict[str, str]


class Checker:
    def prepare(self, job: Job) -> dict[str, str]:
        """Load the plugins, and give the versions now, so that a case that never ends still has them."""
        self._registry = Registry(list(map(Path, job.plugin_files)))
        self._libraries = _libraries(self._registry, job)
        self._versions = requirements.versions(*self._libraries.source, *self._libraries.target)
        return self._versions

    def check(self, job: Job, folder: Path) -> Result:
        result = Result(job.entry.name, job.target, "passed", versions=self._versions)
        try:
            _check(self._registry, self._libraries, job, folder, result)
        except WeightsChanged as error:
            if job.entry.kind == "sample":
                reason = "the plugin makes another sample from this seed: its key map or its sampler changed"
                return replace(result, status="failed", kind="port-broke", message=reason)
            return replace(result, status="failed", kind="weights-changed", message=str(error))
        except PorterError as error:
            if isinstance(error, ModelFailed | PluginError) and _only_porter_changed(result, job):
                reason = f"porter's code changed since the case last passed, and {error}"
                return replace(result, status="failed", kind="port-broke", message=reason)
            return replace(result, status="error", kind="could-not-run", message=str(error))
        return result


def _only_porter_changed(result: Result, job: Job) -> bool:
    if not job.baseline or not result.made:
        return False
    upgraded = blame.changed_versions(job.baseline.versions, result.versions).keys() - {"zoo-porter"}
    return not upgraded and result.made != job.baseline.model_dump(exclude={"versions"})


def _unpacked(job: Job, folder: Path) -> Entry:
    for name, content in job.weights.items():
        (folder / "weights" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "weights" / name).write_bytes(content)
    source = str(folder / "weights" / job.weights_name) if job.weights else job.entry.fields.source
    return job.entry.changed(source=source)


def _absent(modules: dict[str, str]) -> str:
    return " and ".join(name for name in modules if not requirements.is_installed(name))


def _libraries(registry: Registry, job: Job) -> _Libraries:
    architecture, flavour = registry.architecture(job.entry.fields.architecture), job.entry.fields.flavour
    if onnx_flavour.is_asked_for(job.target):
        target = onnx_flavour.export_needs(onnx_flavour.origin(architecture)) | dict(Onnx.requires)
    else:
        target = needs(architecture.choose(job.target)[0])
    return _Libraries(needs(architecture.choose(flavour)[0]) if flavour else {}, target)


def _check(registry: Registry, libraries: _Libraries, job: Job, folder: Path, result: Result) -> None:
    entry = _unpacked(job, folder)
    if absent := _absent(libraries.target | ({"huggingface_hub": "hub"} if entry.kind == "hub" else {})):
        result.status, result.message = "skipped", f"needs {absent}, which is not installed"
        return
    checkpoint, trim = weights.checked(registry, entry), zoo_source.options_of(registry, entry).trim
    try:
        source = zoo_source.of_checkpoint(registry, entry, checkpoint)
        out = output.choose(registry, source, PortRequest(to=job.target))
        result.made = blame.made(source, source.plan(retarget(source.model, out.flavour, trim=trim)), out.format)
    except PorterError as error:
        if not job.baseline:
            raise
        result.status, result.kind, result.message = "failed", "port-broke", f"the same weights no longer map: {error}"
        return
    libraries = replace(libraries, source=needs(source.model.flavour))
    result.versions |= requirements.versions(*libraries.source)
    reference = folder / f"{entry.name}.npz"
    reference.write_bytes(job.reference)
    (folder / "port").mkdir()
    request = PortRequest(to=job.target, out=folder / "port" / out.path.name, reference=reference, try_stock=False)
    with ThreadPoolExecutor(1) as background:
        running = None if _absent(libraries.source) else background.submit(_run_source, registry, source, reference)
        ported = port_source(registry, source, request, trim=trim).report
        _judge(result, job, libraries, running.result() if running else None, ported)
    if result.status == "failed" and not _is_of(registry, reference, source):
        result.kind = "weights-changed"
        result.message = f"the reference was recorded from other weights. Run: porter zoo update {entry.name}"


def _is_of(registry: Registry, reference: Path, source: Source) -> bool:
    """A plain reference may well come from the same weights in another container."""
    provenance = lookup.reference(registry, reference, [source.model]).provenance
    return "cases" not in provenance or provenance["source_sha256"] == source.sha256


def _run_source(registry: Registry, source: Source, reference: Path) -> Report:
    with Hosted(source.model) as hosted:
        oracle = lookup.reference(registry, reference, [source.model])
        source.fill(hosted)
        with prove(DeclaredComparison(oracle, hosted), standard_for(source.model.architecture.tolerance)) as proof:
            return proof.report()


def _worst_error(report: Report | None) -> float | None:
    return report.worst.error if report is not None and report.worst else None


def _judge(result: Result, job: Job, libraries: _Libraries, source: Report | None, target: Report) -> None:
    result.tolerance = target.tolerance
    result.source_error, result.target_error = _worst_error(source), _worst_error(target)
    if source is not None and not source.passed:
        failed, (kind, reason) = source, blame.of_source(result.baseline(), job.baseline, libraries.source)
        also = " The port still agrees with the reference." if target.passed else " The port differs from it too."
    elif not target.passed:
        failed, (kind, reason) = target, blame.of_target(result.baseline(), job.baseline, libraries.target)
        also = "" if source is None else " The source still agrees with the reference."
    else:
        if source is None:
            result.message = f"the source was not run, since it needs {_absent(libraries.source)}"
        return
    detail = f" {failed.cause.message.rstrip('.')}." if failed.cause else ""
    result.status, result.kind, result.first_divergence = "failed", kind, failed.first_divergence
    result.message = f"{reason}:{detail}{also}"

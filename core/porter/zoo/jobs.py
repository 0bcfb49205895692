"""Turn entries into the jobs of a run."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from porter.catalogue import record as records
from porter.catalogue import weights
from porter.catalogue.entry import Entry
from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture, counterparts
from porter.frameworks.onnx import flavour as onnx_flavour
from porter.jobs.port import zoo_source
from porter.support.errors import PorterError
from porter.zoo.result import Job

#: Larger local weights are not sent to a cluster, whose workers must then find them at the same path.
MAX_SENT = 1 << 30
_CONFIGS = ("config.json", "preprocessor_config.json", "checkpoint")


@dataclass(frozen=True)
class Limits:
    timeout: float = 900
    memory: int | None = None


def targets_of(registry: Registry, entry: Entry) -> list[str]:
    if targets := stated_targets(registry, entry):
        return targets
    model = zoo_source.open_entry(registry, entry).model
    return [counterparts(model.architecture, model.flavour)[0].name]


def stated_targets(registry: Registry, entry: Entry) -> list[str]:
    """List the entry's targets, or none if only its weights can tell. Also check the fields that refer to a plugin."""
    architecture = zoo_source.architecture_of(registry, entry)
    zoo_source.options_of(registry, entry)
    flavour = zoo_source.flavour_of(registry, entry)
    if entry.fields.targets is None:
        return [counterparts(architecture, flavour)[0].name] if flavour else []
    try:
        named = [_target_name(architecture, target) for target in entry.fields.targets]
    except PorterError as error:
        raise entry.mistake("targets", error) from None
    return list(dict.fromkeys(named))


def _target_name(architecture: Architecture, typed: str) -> str:
    return onnx_flavour.NAME if onnx_flavour.is_asked_for(typed) else architecture.choose(typed)[0].name


def job_for(registry: Registry, entry: Entry, target: str, limits: Limits) -> Job:
    try:
        reference = entry.reference_file().read_bytes()
    except OSError as error:
        raise entry.mistake("reference.file", f"cannot read it: {error.strerror}.") from None
    plugins = tuple(path.absolute().as_posix() for path in registry.files)
    baseline = entry.fields.baselines.get(target)
    return Job(
        replace(entry, path=entry.path.absolute()),
        target,
        reference,
        baseline,
        plugin_files=plugins,
        timeout=limits.timeout,
        memory=limits.memory,
    )


def with_weights(registry: Registry, job: Job) -> Job:
    """Attach local weights to the job, for a worker that shares no disk with this machine."""
    if job.entry.kind != "path":
        return job
    try:
        checkpoint = weights.unchecked(registry, job.entry)
        record = records.beside(checkpoint)
        beside = [checkpoint.path.with_name(name) for name in _CONFIGS] + ([record.path] if record else [])
        present = [path for path in (checkpoint.path, *checkpoint.files, *beside) if path.is_file()]
        paths = [Path(os.path.abspath(path)) for path in present]  # noqa: PTH100 - links must stay
        if sum(path.stat().st_size for path in set(paths)) > MAX_SENT:
            return job
        root = os.path.commonpath([path.parent for path in paths])
        sent = {path.relative_to(root).as_posix(): path.read_bytes() for path in dict.fromkeys(paths)}
    except (PorterError, OSError):
        return job  # the worker may have them, and says so if it does not
    return replace(job, weights=sent, weights_name=next(iter(sent)))

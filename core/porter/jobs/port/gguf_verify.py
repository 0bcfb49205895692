"""`porter verify` for a GGUF file. The source decides the architecture, since the file may be wrong in any way."""

from dataclasses import replace

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.configs.transformers_config import TransformersConfig
from porter.formats import gguf_files
from porter.formats.checkpoint import Checkpoint
from porter.frameworks.framework import needs
from porter.frameworks.llama_cpp import LlamaCpp
from porter.jobs.port import lookup, route
from porter.jobs.port.request import VerifyRequest
from porter.jobs.port.source import Source
from porter.support import progress, requirements
from porter.support.errors import NeedsArguments, PorterError, typed
from porter.verdict.report import Report
from porter.verdict.standard import standard_for


def report_for(registry: Registry, request: VerifyRequest, ported: Checkpoint) -> Report:
    label = str(request.checkpoint)
    if not request.against:
        raise PorterError(
            f"a GGUF file is verified against its source, whose weights and tokenizer it must have: "
            f"{typed('verify', request.arch, label, '--against', 'SOURCE')}"
        )
    requirements.require(LlamaCpp.requires, f"verifying {label}")
    from porter.frameworks.llama_cpp import copies
    from porter.jobs.port import gguf_proof, gguf_without_plugin

    progress.say("Reading the checkpoints")
    file = gguf_files.contents(ported.path)
    copies.require_room(copies.room_for(file), label)
    asked = gguf_proof.GgufRequest(
        path=ported.path,
        label=label,
        standard=standard_for(request.tolerance),
        budget=request.budget,
        inputs=request.inputs,
    )
    opened = None
    if not lookup.is_entry(request.against):
        opened = files.open_with(registry, request.against, list(TransformersConfig.TEXT_FILES))
    try:
        source = _source(registry, request, opened, file.architecture)
        gguf_proof.plan_for(source, file)
    except PorterError as error:
        is_for_user = isinstance(error, NeedsArguments) or set(request.options or ()) - {"leave"}
        if opened is None or is_for_user or (request.arch != route.AUTO and not isinstance(error, _NoKeyMap)):
            raise
        leave = str((request.options or {}).get("leave", "")).split(",")
        return gguf_without_plugin.report_for(registry, opened, str(request.against), str(error), leave, asked)
    source.require_stated()
    requirements.require(needs(source.model.flavour), f"verifying {label}")
    report = gguf_proof.report_for(registry, source, asked)
    return replace(report, assumptions=source.assumptions())


class _NoKeyMap(PorterError):
    """The source's plugin has no flavour for llama.cpp's architecture in the file."""


def _source(registry: Registry, request: VerifyRequest, opened: Checkpoint | None, in_file: str) -> Source:
    is_auto = request.arch == route.AUTO
    architecture = route.identified(registry, request.against) if is_auto else registry.architecture(request.arch)
    if not any(flavour.gguf and flavour.gguf.architecture == in_file for flavour in architecture.flavours):
        raise _NoKeyMap(f"the {architecture.name} plugin has no key map for llama.cpp's {in_file}.")
    return lookup.find(registry, architecture, request.against, request.from_, request.options, opened)[0]

"""`porter.port`: find the architecture if need be, and the way to port the file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from porter.catalogue import files, identifying
from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.formats.checkpoint import Checkpoint
from porter.frameworks.keras import ends
from porter.jobs.port import lookup
from porter.jobs.port.job import Port, port_source
from porter.jobs.port.request import PortRequest
from porter.jobs.port.source import NotWhole, OtherNetwork
from porter.mapping import names
from porter.mapping.listing import listing_of
from porter.mapping.recognise import Found
from porter.proof.hunt.budget import factor_for
from porter.support import progress, reads
from porter.support.errors import PorterError, WrongCommand, some, typed


def no_match(registry: Registry, checkpoint: Checkpoint, label: str) -> PorterError:
    checkpoint = checkpoint.dequantized()
    every = identifying.likenesses(registry, checkpoint, thorough=True)
    lines = [f"{label} matches no installed architecture"]
    if nearest := max(every, key=_share, default=None):
        lines += _why_not(nearest, checkpoint)
    else:
        lines.append("  nearest  none: it shares no tensor's name with any")
    path = Path(label) if Path(label).exists() else checkpoint.path
    if any(framework.family and framework.holds_model(path) for framework in registry.frameworks.values()):
        lines.append(f"Write it as a PyTorch class with: {typed('translate', label, '-o', 'model.pt')}")
        return PorterError("\n".join(lines))
    lines.append("Without a plugin, `porter translate` takes a saved model, and `porter match` two models in code.")
    return WrongCommand("\n".join(lines))


def _share(likeness: identifying.Likeness) -> float:
    """A tensor of the right name counts half if its shape is wrong."""
    found = likeness.found
    return (len(found.names) - len(found.misshapen) / 2) / (len(found.names) + len(found.missing))


def _why_not(likeness: identifying.Likeness, checkpoint: Checkpoint) -> list[str]:
    found, shapes = likeness.found, listing_of(checkpoint)[0].shapes
    fitting, total = len(found.names) - len(found.misshapen), len(found.names) + len(found.missing)
    lines = [f"  nearest  {found.model}: {fitting} of its {total} tensors fit"]
    if likeness.lookalike:
        lines.append(f"  but      it is {likeness.lookalike}")
    if found.missing:
        lines.append(f"  missing  {some(names.brief(found.missing), 3)}")
    if wrong := [f"{name} is {shapes[name]}, not {shape}" for name, shape in found.misshapen.items() if name in shapes]:
        lines.append(f"  shape    {some(wrong, 2)}")
    return lines


if TYPE_CHECKING:
    from porter.jobs.port.fine_tuned import FineTuned

AUTO = "auto"


def port(
    arch: str,
    source: files.PathLike | None = None,
    *,
    to: str | None = None,
    out: files.PathLike | None = None,
    from_: str | None = None,
    reference: files.PathLike | None = None,
    inputs: files.PathLike | None = None,
    options: Mapping[str, object] | None = None,
    into: str | None = None,
    opset: int | None = None,
    dtype: str | None = None,
    tolerance: float | None = None,
    verify: bool = True,
    force: bool = False,
    only_given_inputs: bool = False,
    budget: float = 1,
    layers: Mapping[str, object] | None = None,
) -> "Port | FineTuned":
    """Port a checkpoint and prove it. If the proof fails, `passed` is False and nothing is written.

    `arch` may be "auto". `layers` gives the originals of a fine-tuned Keras model's Lambdas and custom layers.
    """
    request = PortRequest(
        to=to,
        out=out,
        reference=reference,
        inputs=inputs,
        tolerance=tolerance,
        verify=verify,
        force=force,
        into=into,
        opset=opset,
        dtype=dtype,
        budget=factor_for(budget, only_given_inputs=only_given_inputs),
        layers=layers or {},
    )
    return run(Registry(), arch, source, from_, options, request)


@reads.command()
def run(
    registry: Registry,
    arch: str,
    path: files.PathLike | None,
    flavour: str | None,
    given: Mapping[str, object] | None,
    request: PortRequest,
) -> "Port | FineTuned":
    is_auto = arch == AUTO
    architecture = None if is_auto else registry.architecture(arch)
    request.check()
    progress.say("Reading the source")
    if architecture is None:
        architecture = identified(registry, path)
    checkpoint = None
    if path is not None and not lookup.is_entry(path):
        checkpoint = files.open_with(registry, path, lookup.companions(architecture))
    backbone = _backbone_flavour(architecture, checkpoint, given, request) if checkpoint is not None else None

    def around_its_backbone() -> "Port | FineTuned":
        from porter.jobs.port import fine_tuned

        assert backbone and checkpoint is not None and path is not None
        return fine_tuned.port(registry, architecture, backbone, checkpoint, os.fspath(path), given, request)

    if (
        backbone
        and checkpoint is not None
        and (request.layers or _has_layers_outside_backbone(architecture, checkpoint, is_auto))
    ):
        return around_its_backbone()
    if request.layers:
        raise PorterError("--layer is for a whole Keras model that is ported to timm or torchvision. Leave it out.")
    try:
        source, options = lookup.find(
            registry, architecture, path, flavour, given, checkpoint, for_graph=request.is_for_onnx
        )
    except PorterError as error:
        held = identifying.likeliest(registry, checkpoint) if checkpoint is not None else []
        if held and architecture.name not in held:
            raise PorterError(f"{error}\nIt has the layers of {held[0]}: {typed('port', held[0], path)}") from None
        raise
    try:
        return port_source(registry, source, request, trim=options.trim)
    except NotWhole:
        if not backbone:
            raise
        return around_its_backbone()
    except OtherNetwork as difference:
        if not is_auto:
            raise
        if backbone and (result := around_its_backbone()).passed:
            return result
        raise PorterError(
            f"{difference}\nOr translate it: {typed('translate', source.label, '-o', 'model.pt')}"
        ) from None


def identified(registry: Registry, path: files.PathLike | None) -> Architecture:
    if path is None:
        raise PorterError(
            "`port auto` finds the architecture of a file. Name one, or an architecture from `porter list`."
        )
    if lookup.is_entry(path):
        from porter.catalogue import zoos

        return registry.architecture(zoos.find(registry, os.fspath(path)).fields.architecture)
    checkpoint = files.open_with(registry, path)
    held = identifying.likeliest(registry, checkpoint)
    if len(held) > 1:
        raise PorterError(f"{path} fits {' and '.join(held)} alike. Name one: {typed('port', held[0], path)}")
    if not held:
        raise no_match(registry, checkpoint, os.fspath(path))
    return registry.architecture(held[0])


def _backbone_flavour(
    architecture: Architecture, checkpoint: Checkpoint, given: Mapping[str, object] | None, request: PortRequest
) -> Flavour | None:
    """The flavour whose class would be the backbone, if the user wants all of a whole Keras model."""
    chose_a_part = {"leave", "prefix", "ema", "weights_only"} & set(given or ())
    if not identifying.whole_model(checkpoint) or chose_a_part or request.into or request.dry_run:
        return None
    if request.out and Path(request.out).suffix not in (".pt", ".pth") and not Path(request.out).is_dir():
        return None
    try:
        flavours = architecture.choose(request.to)[:1] if request.to else architecture.flavours
    except PorterError:
        return None
    return next((flavour for flavour in flavours if flavour.feature_map), None)


def _has_layers_outside_backbone(architecture: Architecture, checkpoint: Checkpoint, is_auto: bool) -> bool:
    """For a named architecture, steps without weights count only once a run of the file's model has shown them."""
    held = [
        likeness.found for likeness in identifying.of_architecture(architecture, checkpoint) if likeness.found.has_body
    ]
    if not held:
        return False
    best = held[0]
    if not best.complete or (best.unused and not best.intruders):
        return True
    return is_auto and not best.unused and _has_steps_after_backbone(best, checkpoint)


def _has_steps_after_backbone(found: Found, checkpoint: Checkpoint) -> bool:
    model = found.model
    pools_as_told = any(trait.name == "pooling" for trait in model.architecture.traits)
    return ends.has_other_steps(
        checkpoint.config or {}, has_top=bool(model.settings.get("top")), may_pool_otherwise=pools_as_told
    )

"""Port a Keras model's known backbone into the library's class, translate the rest, and prove the whole."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from porter.catalogue import identifying
from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.declare.model import Model
from porter.formats.checkpoint import Checkpoint
from porter.frameworks.framework import needs
from porter.jobs.port import stock
from porter.jobs.port.backbone import Graft, NotAlone
from porter.jobs.port.options import parse
from porter.jobs.port.request import PortRequest
from porter.jobs.translate import translate as translating
from porter.jobs.translate.output import Translation
from porter.jobs.translate.request import TranslateRequest
from porter.support import requirements
from porter.support.errors import PorterError, typed


@dataclass(repr=False)
class FineTuned(Translation):
    """What `porter.port` did with a model that has more than a plugin's network."""

    _target: Model = field(kw_only=True, repr=False)

    @property
    def needs_patch(self) -> bool | None:
        return stock.departures(self._target).needs_patch

    def to_json(self) -> dict[str, Any]:
        target, whole = self._target, super().to_json()
        settings = {**target.settings, **whole["settings"], "class": self._class_name}
        return whole | {"architecture": target.architecture.name, "to": target.flavour.name, "settings": settings}


def port(
    registry: Registry,
    architecture: Architecture,
    flavour: Flavour,
    checkpoint: Checkpoint,
    label: str,
    given: Mapping[str, object] | None,
    request: PortRequest,
) -> FineTuned:
    if request.verify:
        requirements.require(needs(flavour), "proving this port", "Or skip the proof with --no-verify.")
    graft = Graft(architecture, flavour, label, checkpoint, parse(architecture, given))
    out = Path(request.out or "").expanduser()
    translation = TranslateRequest(
        label if Path(label).exists() else os.fspath(identifying.whole_model(checkpoint) or checkpoint.path),
        out / f"{architecture.name}.pt" if out.is_dir() else out,
        layers=request.layers,
        inputs=request.inputs,
        reference=request.reference,
        tolerance=request.tolerance,
        verify=request.verify,
        force=request.force,
        budget=request.budget,
        rewrite=graft,
        command=("port", architecture.name, "--to", flavour.name),
    )
    try:
        with request.in_this_process():
            result = translating.run(registry, translation)
    except NotAlone as reason:
        raise PorterError(
            f"{label} has the layers of {architecture.name}, but {reason}, so {flavour.name}'s class cannot stand in.\n"
            f"Translate all of it: {typed('translate', label, '-o', 'model.pt')}"
        ) from None
    assert graft.target
    if result.passed is False:
        result.report.notes.append(
            f"If its backbone was changed, translate all of it: {typed('translate', label, '-o', 'model.pt')}"
        )
    return FineTuned(**vars(result), _target=graft.target)

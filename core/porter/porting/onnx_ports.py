"""ONNX as the target of a port, and as either side of a verification."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.declare.inputs import pixels as images
from porter.declare.model import Model
from porter.formats.checkpoint import Checkpoint
from porter.formats.onnx_graph import outline
from porter.mapping import inputs
from porter.mapping.exported import exported, uncalled_parts
from porter.mapping.sample import sample_model
from porter.porting import record as records
from porter.porting.batches import of_case
from porter.porting.sides import Side
from porter.porting.source import Source
from porter.support import progress
from porter.support.errors import PorterError

DEFAULT_OPSET = 18
NEEDS = {"onnxscript": "onnx"}


def origin(architecture: Architecture) -> Flavour:
    """The default torch flavour, without the parts that its inference skips."""
    flavour = architecture.choose("torch")[0]
    return replace(flavour, lacks=(*flavour.lacks, *uncalled_parts(sample_model(architecture, flavour))))


def export(model: Model, checkpoint: Checkpoint, path: Path, opset: int | None) -> None:
    """Traced at a batch size, and if possible an image size, that no proof uses."""
    case = model.architecture.cases[0]
    if size := case.size_for(model.settings):
        examples = [
            inputs.from_images(model, images.synthetic(one, count=3)) for one in ((size[0] + 8, size[1] + 14), size)
        ]
    else:
        values = of_case(model, case).values
        examples = [np.concatenate([values, values[:1]])]
    with Side(model) as side:
        for name, tensor in checkpoint.tensors.items():
            side.worker.tell("put", name, tensor.read().astype(np.float32))
        side.worker.tell("build")
        progress.say("Exporting to ONNX")
        fed, taps = [inputs.to_fed(model, one) for one in examples], list(side.taps.values())
        side.ask("export", fed, taps, path.absolute(), opset or DEFAULT_OPSET, checkpoint.metadata["porter"])


def as_source(architecture: Architecture, checkpoint: Checkpoint, label: str, like: Model | None) -> Source:
    """An ONNX file to be run as it is. Without porter's note in it, it is taken for the model `like`."""
    shape = (outline(checkpoint.path)["inputs"] or [{"shape": []}])[0]["shape"]
    channels_last = len(shape) == 4 and shape[3] == 3 != shape[1]
    from_torch = "porter" in checkpoint.metadata or not channels_last
    flavour = origin(architecture) if from_torch else architecture.choose("tf")[0]
    settings = {**(like or sample_model(architecture, flavour)).settings, **dict.fromkeys(flavour.lacks, False)}
    settings |= {trait.name: flavour.traits[trait.name] for trait in architecture.traits if not trait.carried}
    try:
        note = json.loads(checkpoint.metadata.get("porter", "{}"))
        settings |= note["settings"] if note.get("architecture") == architecture.name else {}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise PorterError(f"the settings stored in {label} are not valid. Export it again.") from None
    return Source(
        label,
        checkpoint,
        exported(Model(architecture, flavour, settings), input_last=channels_last and from_torch),
        {},
        record=records.beside(checkpoint),
    )

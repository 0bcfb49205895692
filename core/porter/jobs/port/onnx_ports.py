"""ONNX as the target of a port, and as either side of a verification."""

import json
from dataclasses import replace
from pathlib import Path

from porter.catalogue import record as records
from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour, conventions_of
from porter.declare.model import Model
from porter.formats.checkpoint import Checkpoint
from porter.formats.onnx_graph import outline
from porter.frameworks.onnx.flavour import exported, origin
from porter.jobs.port.source import Source
from porter.mapping.sample import sample_model
from porter.proof.hosted import Hosted
from porter.support import progress
from porter.support.errors import PorterError

DEFAULT_OPSET = 18


class OnnxSource(Source):
    """An ONNX file, which holds its own graph and so needs none of the plugin's model code."""

    # onnxruntime starts as fast as the cache is read.
    is_cacheable = False

    def plan_if_possible(self, flavour: Flavour, *, trim: bool) -> None:
        return None

    def fill(self, hosted: Hosted) -> None:
        hosted.open(self.checkpoint.path)

    def own_model(self) -> None:
        return None

    def description(self) -> str:
        return "the ONNX file itself, in onnxruntime"

    def stated_preprocessing(self) -> None:
        return None

    def how_it_ran(self) -> str:
        return f"{self.label} ran in onnxruntime, as it is."


def export(model: Model, checkpoint: Checkpoint, path: Path, opset: int | None) -> None:
    kind = model.input_kind
    examples = [replace(example, inputs=kind.to_fed(model, example.inputs)) for example in kind.export_examples(model)]
    with Hosted(model) as hosted:
        hosted.build_in_float32(checkpoint.items())
        progress.say("Exporting to ONNX")
        taps = list(hosted.taps.values())
        hosted.runner.export(examples, taps, path, opset or DEFAULT_OPSET, checkpoint.metadata["porter"])


def as_source(architecture: Architecture, checkpoint: Checkpoint, label: str, like: Model | None) -> Source:
    """Open an ONNX file to run it as it is. Without porter's note in it, it is taken to be the model `like`."""
    declared = outline(checkpoint.path)["inputs"]
    shape = declared[0]["shape"] if declared else []
    input_last = len(shape) == 4 and shape[3] == 3 != shape[1]
    channels_last = [flavour for flavour in architecture.flavours if conventions_of(flavour).channels_last]
    if input_last and channels_last and "porter" not in checkpoint.metadata:
        flavour, input_last = channels_last[0], False
    else:
        flavour = origin(architecture)
    settings = {**(like or sample_model(architecture, flavour)).settings, **dict.fromkeys(flavour.lacks, False)}
    settings |= {trait.name: flavour.traits[trait.name] for trait in architecture.traits if not trait.carried}
    try:
        note = json.loads(checkpoint.metadata.get("porter", "{}"))
        if note.get("architecture") == architecture.name:
            settings |= note["settings"]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise PorterError(f"the settings stored in {label} are not valid. Export it again.") from None
    model = exported(Model(architecture, flavour, settings), input_last=input_last)
    return OnnxSource(label, checkpoint, model, {}, record=records.beside(checkpoint))

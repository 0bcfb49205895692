"""ONNX as the target of a port, and as either side of a verification."""

import json
from pathlib import Path

from porter.catalogue import record as records
from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour, conventions_of
from porter.declare.inputs.batch import Batch
from porter.declare.model import Model
from porter.declare.probes import Tap
from porter.formats.checkpoint import Checkpoint
from porter.formats.onnx_graph import outline
from porter.frameworks.onnx.flavour import exported, origin
from porter.jobs.onnx.export.axes import Resizer, free_axes
from porter.jobs.port.source import Source
from porter.mapping.sample import sample_model
from porter.proof import cases
from porter.proof.hosted import Hosted
from porter.running.exporting import DEFAULT_OPSET, EMBEDDING, Blueprint
from porter.support import progress
from porter.support.errors import PorterError
from porter.verdict.tally import Tally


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


def export(model: Model, source: Source, checkpoint: Checkpoint, path: Path, opset: int | None) -> None:
    """Export as `porter onnx export` does. The port's own proof then judges the file against the source."""
    with Hosted(model) as hosted:
        hosted.build_in_float32(checkpoint.items())
        runner, taps = hosted.runner, list(hosted.taps.values())
        if source.sentence_folder:
            runner.embed_sentences(source.sentence_folder)
            taps.append(Tap(EMBEDDING, EMBEDDING, output=EMBEDDING))
        inputs, *others = map(hosted.fed, cases.for_flavour(model, None))
        given = Batch("", runner.completed_inputs(inputs))
        progress.say("Exporting to ONNX")
        axes = free_axes(runner, given)
        # The port's proof tries other sizes on the axes that the plugin's cases vary.
        varied = {axis.name for axis in axes for other in others if axis.size_in(other) != axis.size_in(inputs)}
        name, note = model.input_kind.only_name(), checkpoint.metadata["porter"]
        while True:
            example = Resizer(given, axes).with_sizes({}).inputs
            graph = runner.export(Blueprint(example, axes, opset or DEFAULT_OPSET, taps, name, note), path)
            fixed = {*graph.constant_axes, *(set(graph.doubtful_axes) - varied)}
            if not fixed:
                return
            axes = [axis for axis in axes if axis.name not in fixed]


def check_embedding(tally: Tally, source: Source, path: Path, tolerance: float | None) -> None:
    """Tell the tally if the file's embedding is not the sentence encoder's. No plugin has a probe for it."""
    if source.sentence_folder is None or tally.is_refuted:
        return
    from porter.jobs.compare.compare import compare  # it loads the diagnosis, which a passing proof does not need

    inputs = source.model.input_kind.to_fed(source.model, next(cases.for_flavour(source.model, None)).inputs)
    report = compare(source.sentence_folder, path, inputs, tolerance=tolerance, outputs=[EMBEDDING])
    if report.passed:
        tally.notes.append(f"{EMBEDDING} is pooled as modules.json says, and agrees too.")
    elif report.cause and report.is_inconclusive:
        tally.doubt(report.cause.message)
    elif report.cause:
        tally.refute(report.cause, report.first_divergence)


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

"""`porter.onnx.edit`: apply, check, prove, and only then hand over."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from porter.catalogue import files, models
from porter.declare.inputs import reading, text
from porter.formats import onnx_weights
from porter.frameworks.onnx import Onnx
from porter.jobs.delivery import JobResult, Output, delivery, hand_over
from porter.jobs.onnx import edits as kinds
from porter.jobs.onnx import operators, preprocessing, rewiring, samples, storage
from porter.jobs.onnx.batch import resize
from porter.jobs.onnx.edited_graph import EditedGraph
from porter.jobs.onnx.edits import Edit
from porter.proof.hunt.budget import factor_for
from porter.support import progress, reads, requirements
from porter.support.arrays import Array
from porter.support.errors import PorterError, WrongCommand, typed
from porter.verdict.report import Report

_APPLY: dict[type, Callable[[EditedGraph, Any], None]] = {
    kinds.Rename: rewiring.rename,
    kinds.Remove: rewiring.remove,
    kinds.Cut: rewiring.cut,
    kinds.Batch: resize.batch,
    kinds.Insert: operators.insert,
    kinds.SetAttribute: operators.set_attribute,
    kinds.Preprocess: preprocessing.preprocess,
    kinds.PreprocessByFlags: preprocessing.preprocess,
}


@dataclass(repr=False)
class Edited(JobResult):
    """What `porter.onnx.edit` did. `output` is None if the proof failed."""

    #: For each output that the edits changed on purpose, its relative change. None if its shape changed.
    moved: dict[str, float | None] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"output": self.output and str(self.output), "moved": self.moved, **self.report.to_json()}


@reads.command()
def edit(
    model: files.PathLike,
    edits: Sequence[Edit],
    out: files.PathLike,
    *,
    inputs: files.PathLike | None = None,
    verify: bool = True,
    force: bool = False,
    only_given_inputs: bool = False,
    budget: float = 1,
) -> Edited:
    """Apply the edits in order. `inputs` is an .npy, .npz or .txt for the edited model; else they are made up."""
    if not edits:
        raise PorterError("there is no edit to make. Give one, such as --rename OLD=NEW, or a --recipe.")
    if verify:
        requirements.require(Onnx.requires, "proving the edit", "Or skip the proof with --no-verify.")
    source, destination = files.open(model), Path(out).expanduser()
    if source.format != onnx_weights.FORMAT.name:
        raise WrongCommand(f"{model} is {source.format}, not ONNX. Export it first.")
    draft = EditedGraph(storage.load(source.path))
    for number, change in enumerate(edits, 1):
        try:
            _APPLY[type(change)](draft, change)
        except PorterError as error:
            raise PorterError(
                f"{model}, edit {number} ({change.kind}): {error}\nSee the names with: {typed('inspect', model)}"
            ) from None
    draft.prune()
    inputs = _as_one_batch(inputs, model, draft)
    proto = storage.with_fresh_shapes(draft.model, draft.moving(), rebatched=draft.rebatched)

    progress.say(f"Writing {destination}")
    output = Output(destination)
    with delivery(output, will_read=reading.files_of(inputs), force=force) as stage:
        path, result = stage.folder / destination.name, Edited(Report())
        storage.write(proto, source.path, path, lambda name: _measured(draft, edits, inputs, path, name))
        if verify:
            from porter.jobs.onnx.comparison import prove_edit

            progress.say("Running both models")
            feeds = _feeds(draft, edits, inputs, only_given=only_given_inputs)
            report, moved = prove_edit(
                draft, source.path, path, feeds, budget=factor_for(budget, only_given_inputs=only_given_inputs)
            )
            result = Edited(report, moved=moved)
        if result.passed is not False:
            hand_over(output, stage)
            result.output = destination
    return result


def _as_one_batch(inputs: files.PathLike | None, model: files.PathLike, draft: EditedGraph) -> files.PathLike | None:
    """Fit a text file to the edited model. Any other inputs stay as they are."""
    lines = text.file_of(models.with_tokenizers(inputs, model))
    if lines is None:
        return inputs
    lengths = [value.shape[1] for value in draft.inputs() if value.shape and len(value.shape) == 2]
    return replace(lines, lines_in_batch=None, length=next((size for size in lengths if isinstance(size, int)), None))


def _feeds(
    draft: EditedGraph, edits: Sequence[Edit], inputs: files.PathLike | None, *, only_given: bool = False
) -> Iterable[list[dict[str, Array]]]:
    # A new batch is tried at a size that the original does not have.
    count = 2 if not draft.rebatched else 5 if draft.old_batch == 3 else 3
    if inputs is not None:
        given = next(reading.read(inputs, [value.name or "" for value in draft.inputs()]))
        if given.are_images or given.from_folder:
            kind = "a folder" if given.from_folder else "an image"
            raise PorterError(f"{inputs} is {kind}. Give the edited model's own input, as an .npy or .npz file.")
        feeds = samples.given(draft.inputs(), given.inputs, str(inputs))
        return [feeds + _at_a_new_size(draft, feeds[0], count, inputs, only_given)]
    in_pixels = any(
        isinstance(edit, kinds.Preprocess) and max([*(edit.mean or [0]), *(edit.std or [0])]) > 2 for edit in edits
    )
    pixels = {value for value in draft.inputs() if in_pixels and value in draft.stand_ins}
    places = {value: draft.batch_places.get(draft.origin(value)) for value in draft.inputs()}
    return samples.guesses(draft.inputs(), count, pixels, {value: at.axis for value, at in places.items() if at})


def _at_a_new_size(
    draft: EditedGraph, feed: dict[str, Array], count: int, path: files.PathLike, only_given: bool
) -> list[dict[str, Array]]:
    """One sample, or as many as the original takes, cannot show that the batch was freed. Gives more if so."""
    places = {value.name or "": draft.batch_places.get(draft.origin(value)) for value in draft.inputs()}
    axes = {name: place.axis for name, place in places.items() if place and place.axis < feed[name].ndim}
    sizes = {feed[name].shape[axis] for name, axis in axes.items()}
    if not draft.old_batch or not sizes or not sizes <= {1, draft.old_batch}:
        return []
    larger = samples.grown(feed, axes, count)
    if not samples.fit(draft.inputs(), larger):
        return []
    if only_given:
        raise PorterError(
            f"{path} has a batch of {max(sizes)}, which cannot prove a new batch size. "
            f"Give {count} different samples, or leave out --only-given-inputs."
        )
    return [larger]


def _measured(draft: EditedGraph, edits: Sequence[Edit], inputs: files.PathLike | None, path: Path, name: str) -> Any:
    requirements.require(Onnx.requires, f"finding the rank of {name}")
    from porter.frameworks.onnx.session import RuntimeFailed, Session

    for feeds in _feeds(draft, edits, inputs):
        try:
            return Session(path, lean=True).run(feeds[0], [name])[name]
        except RuntimeFailed:
            continue
    raise PorterError(f"neither shape inference nor a run tells the rank of {name}. Give inputs with --input.")

"""Check the plugin's model of a source against the model that the file itself holds.

A proof compares the plugin's model with the port, so whatever the plugin did not read from the file is wrong on both
sides, where that proof cannot see it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.declare.model import Model
from porter.frameworks.framework import Sketch, Structure
from porter.frameworks.opening import Misfit
from porter.jobs.port import file_outputs, streaming
from porter.jobs.port.file_outputs import Agreement, FileOutputs, PluginModel
from porter.jobs.port.source import NotWhole, OtherNetwork, Source
from porter.proof.hosted import Hosted, Values
from porter.support.arrays import Array, Inputs, each, rows, sample_count
from porter.support.errors import ModelFailed, PorterError, WorkerError, some

#: Enough to reach back through a head of the user's own.
_LAST_STEPS = 24
_END_OF_SENTENCE = re.compile(r"\n|(?<=\.) (?=[A-Z])(?![^(]*\))")


@dataclass(frozen=True)
class ModelCheck:
    #: What the source is in the proof, for the verdict.
    description: str
    notes: Sequence[str] = ()


class _Unchecked(PorterError):
    """The file's own model says nothing about the plugin's, for this reason."""


class _Excused(_Unchecked):
    """The reason lies in the user's options, or will fail the proof itself, or the files hold no model after all."""


def check(hosted: Hosted, source: Source, *, is_port: bool = False) -> ModelCheck:
    """Refuse a file whose own config or model is another network than the flavour's."""
    if hosted.is_streamed and streaming.own_folder(source):
        return ModelCheck(f"the {source.model.flavour.name} class, built from the source's own config")
    # Its library would load an adapter's base model from wherever the adapter's config says.
    if hosted.is_streamed or source.adapter:
        return ModelCheck(source.description())
    checkpoint = source.checkpoint
    real_names = {name: checkpoint.real_names.get(stored, stored) for name, stored in source.stored.items()}
    if source.model.flavour.varies:
        structure = hosted.framework.weighted_structure(checkpoint.config or {}, hosted.runner, real_names)
    else:
        structure = hosted.framework.structure(checkpoint.config or {}, hosted.runner, real_names, source.label)
    if structure.difference:
        raise other_network(source, structure.difference)
    return _FileCheck(hosted, source, structure, is_port=is_port).run()


def stamps(source: Source) -> list[object]:
    """The size and time of the files that may hold a graph, which neither the tensors nor a config account for."""
    try:
        found = None if source.checkpoint.config else source.own_model()
    except PorterError:
        return []  # the check itself says what is wrong with the file
    if found is None:
        return []
    path = found[1].absolute()
    files = path.iterdir() if path.is_dir() else [path, *path.parent.glob("*.meta")]
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files) if file.is_file()]


def other_network(source: Source, difference: str, advice: str = "") -> PorterError:
    return OtherNetwork(
        f"{source.label} is not the network of {source.model}: {difference}.\n"
        f"{advice}For a network of your own, use `porter match` or `porter compare`."
    )


class _FileCheck:
    def __init__(self, hosted: Hosted, source: Source, structure: Structure, *, is_port: bool) -> None:
        self._hosted = hosted
        self._source = source
        self._label = source.label
        self._structure = structure
        self._is_port = is_port

    def run(self) -> ModelCheck:
        """Raise an error if the two models compute different things."""
        structure = self._structure
        if structure.identical:
            description = "the file's own model, built again layer for layer"
            return ModelCheck(description, self._view_notes([structure.view]))
        try:
            opened = self._open()
            result = self._compare(*opened) if opened else ModelCheck(self._source.description(), structure.notes)
        except _Unchecked as reason:
            if structure.other_end and not self._source.is_part:
                raise other_network(self._source, structure.other_end) from None
            if not isinstance(reason, _Excused):
                self._require_weights_only(f"its own model could not be checked, and may compute more: {reason}")
            note = f"The plugin's code was not checked against the model in {self._label}: {reason}"
            result = ModelCheck(self._source.code(), [note, *structure.notes, *self._view_notes([structure.view])])
        self._hosted.close_own()
        return result

    def _require_weights_only(self, difference: str) -> None:
        """Stop, unless the user has asked for only a part of the file."""
        if self._source.is_part:
            return
        whole = "porter compare" if self._is_port else "porter translate"
        raise NotWhole(
            f"{self._label} has the weights of {self._source.model}, but {difference}\n"
            f"`{whole}` takes a whole model. To take its weights as those of the plain network",
            ["--option", "weights_only=true"],
        )

    def _open(self) -> tuple[Sketch, Sketch] | None:
        with _as_a_reason():
            found = self._source.own_model()
        if found is None:
            return None
        self._hosted.runner.places()  # so that a failure of the plugin's model is not taken for the file's
        with _as_a_reason():
            return self._hosted.open_own(*found)

    def _compare(self, own: Sketch, rebuilt: Sketch) -> ModelCheck:
        plugin = self._plugin_model(_first_case(self._source.model, own))
        outputs = [name for name in _output_probes(self._hosted) if name in plugin.values]
        answers: list[FileOutputs] = []
        for answer in self._answers(plugin.batch):
            answers.append(answer)
            if agreement := file_outputs.at_every_output(answer, plugin, outputs):
                return self._confirmed(agreement, own)
        if agreement := file_outputs.at_deepest_probe(answers, plugin):
            return self._confirmed_in_part(agreement, outputs, own)
        gap = None if self._source.is_part else file_outputs.least_gap(answers, plugin, outputs)
        if gap is not None:
            raise self._disagreement(answers[0], gap, _layers_apart(own, rebuilt))
        if agreement := file_outputs.at_deepest_probe(self._answers(plugin.batch, _LAST_STEPS), plugin):
            return self._confirmed_in_part(agreement, outputs, own, is_inner=True)
        raise _Unchecked("none of its outputs could be paired with one of the plugin's.")

    def _plugin_model(self, batch: Batch) -> PluginModel:
        try:
            plugin = PluginModel(self._hosted, batch)
        except ModelFailed as error:
            # Unless that is due to the input's size, the proof will meet it again.
            raise _Unchecked(str(error).splitlines()[0]) from None
        if not all(np.isfinite(values).all() for values in plugin.values.values()):
            raise _Excused("the plugin's model gives NaN or infinity.")
        return plugin

    def _answers(self, batch: Batch, steps: int = 0) -> Iterable[FileOutputs]:
        """Run the file's model on each form of the input that it accepts."""
        failures = []
        feeds = [self._hosted.fed(batch), *_pixels(self._source.model, batch)]
        raw = range(1, len(feeds))
        if self._source.model.flavour.inside:  # the file may have been saved without it
            feeds.append(each(self._source.model.in_own_layout, batch.inputs))
        for position, fed in enumerate(feeds):
            try:
                yield FileOutputs(self._own(fed, steps), fed, is_raw=position in raw)
            except _Unchecked as failure:
                failures.append(failure)
        if len(failures) == len(feeds):
            raise failures[0]

    def _own(self, fed: Inputs, steps: int = 0) -> Values:
        with _as_a_reason():
            values = self._hosted.run_own(fed, steps)
        return {name: self._source.model.in_canonical_layout(array) for name, array in values.items()}

    def _disagreement(self, answer: FileOutputs, gap: float, layers: str) -> PorterError:
        source = self._source
        # A config cannot say all that a class can be made to do. A list of layers or a graph can.
        if source.overruled and source.checkpoint.config and not self._structure.layerwise:
            return _Excused(f"its library loads it without the {some(source.overruled)} that it was run with here.")
        if (sample_count(answer.fed) or 0) > 1 and file_outputs.depends_on_batch(
            answer.values, self._own(rows(answer.fed, 0, 1))
        ):
            return _Unchecked("its answer for a sample changes from run to run or with the batch, as in training.")
        difference = f"{layers or 'its own model computes something else'}, and the outputs differ by {gap:.1e}"
        advice = ""
        traits = [trait.name for trait in source.model.architecture.traits if trait.name in source.assumed]
        if traits and not layers and not self._is_port:
            advice += f"porter assumed its {some(traits)}; give other values with --option.\n"
        if source.model.settings.get("preprocess") and not self._is_port:
            advice += "If it preprocesses its own input, say how with --option channels=, mean=, std=\n"
        return other_network(source, difference, advice)

    def _confirmed(self, agreement: Agreement, own: Sketch) -> ModelCheck:
        notes = self._view_notes(pair.last_step for pair in agreement.correspondences) + self._input_notes(
            agreement, own
        )
        if agreement.unpaired:
            notes.append(f"{self._label} also returns {some(agreement.unpaired)}, which is no output of the proof.")
        return ModelCheck(f"{self._source.code()}, which agrees with the file's own model", notes)

    def _confirmed_in_part(
        self, agreement: Agreement, outputs: Sequence[str], own: Sketch, is_inner: bool = False
    ) -> ModelCheck:
        probe = agreement.correspondences[0].probe
        notes = self._input_notes(agreement, own)
        model, ends = f"The model in {self._label}", some(list(outputs))
        if is_inner and probe in outputs:
            self._require_weights_only(f"its own model goes on after {probe}, where that network ends.")
            notes.append(f"{model} goes on after {probe}, where the proof ends.")
        elif is_inner:
            how = f": {self._structure.other_end}" if self._structure.other_end else ""
            self._require_weights_only(f"its own model goes on otherwise after {probe}{how}.")
            notes.append(f"{model} goes on otherwise after {probe}, and does not give the proof's {ends}{how}.")
        else:
            notes.append(f"{model} gives {probe}, and the proof goes on to {ends}.")
        return ModelCheck(f"{self._source.code()}, which agrees with the file's own model as far as {probe}", notes)

    def _input_notes(self, agreement: Agreement, own: Sketch) -> list[str]:
        notes = []
        if agreement.is_raw and self._is_port:
            notes.append(f"{self._label} preprocesses its own input, and the proof starts after that.")
        elif agreement.is_raw:
            notes.append(f"{self._label} preprocesses its own input, and preprocess() does the same.")
        if own.resizes:
            size = "×".join(map(str, own.input_shape[1:3]))
            self._require_weights_only(f"its own model first resizes its input to {size}.")
            notes.append(f"{self._label} resizes its input, and preprocess() does not: give images of {size}.")
        return notes

    def _view_notes(self, views: Iterable[str]) -> list[str]:
        views = [view for view in dict.fromkeys(views) if view]
        if self._is_port:
            return [f"{self._label} ends in a {view}, and the proof is of the logits before it." for view in views]
        return [
            f"{self._label} ends in a {view}, but the port gives logits: apply the {view} to them." for view in views
        ]


@contextmanager
def _as_a_reason() -> Iterator[None]:
    try:
        yield
    except PorterError as error:
        if isinstance(error, WorkerError) and not isinstance(error, ModelFailed):
            raise  # the worker is gone
        kind = _Excused if isinstance(error, Misfit) else _Unchecked
        # Without its advice, which is for the commands that take a model.
        raise kind(_END_OF_SENTENCE.split(str(error))[0]) from None


def _first_case(model: Model, own: Sketch) -> Batch:
    """The plugin's first case, at the size of the file's model if that takes only one."""
    case, shape = model.architecture.cases[0], own.input_shape
    if case.size is not None and len(shape) == 4:
        height, width = shape[1:3] if model.conventions.channels_last else shape[2:]
        if height and width:
            case = replace(case, size=(height, width))
    batch = model.input_kind.case(model, case)
    count = shape[0] if shape else None
    if not count:
        return batch
    order = np.arange(count) % (sample_count(batch.inputs) or 1)
    return replace(batch.changed(lambda values: values[order]), raw=None if batch.raw is None else batch.raw[order])


def _pixels(model: Model, batch: Batch) -> list[Inputs]:
    """The forms of input that a model may take if it has its preprocessing inside."""
    if batch.raw is None:
        return []
    pixels = np.moveaxis(batch.raw, -1, 1).astype(np.float32)
    ways: list[Array] = [pixels, pixels / 255]
    if model.settings["preprocess"]["channels"] == "bgr":
        ways.append(pixels[:, ::-1])
    return [np.ascontiguousarray(model.in_own_layout(values)) for values in ways]


def _output_probes(hosted: Hosted) -> list[str]:
    """The output probes that the model returns, leaving out a head that only training uses."""
    outputs = [probe.name for probe in hosted.model.probes() if probe.output and probe.name in hosted.taps]
    return [name for name in outputs if hosted.taps[name].output is not None] or outputs


def _layers_apart(own: Sketch, rebuilt: Sketch) -> str:
    if not own.layers or not rebuilt.layers:
        return ""
    theirs, ours = _surplus(own, rebuilt), _surplus(rebuilt, own)
    if theirs and ours:
        return f"it has {some(theirs, 2)} where the flavour has {some(ours, 2)}"
    if theirs:
        return f"it also has {some(theirs, 3)}"
    return f"it lacks {some(ours, 3)}" if ours else ""


def _surplus(first: Sketch, other: Sketch) -> list[str]:
    """Name one layer of each kind that the first model has more of."""
    more = Counter(first.layers.values()) - Counter(other.layers.values())
    names = {kind: name for name, kind in first.layers.items() if kind in more and other.layers.get(name) != kind}
    return [f"{name} ({kind})" for kind, name in names.items()]

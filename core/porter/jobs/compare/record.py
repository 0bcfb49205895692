"""`porter record MODEL`: a model's inputs and every layer's values, for the author of another runtime."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from porter.catalogue import files, models
from porter.catalogue.registry import Registry
from porter.declare.inputs import reading
from porter.formats import dumps
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.unique import UniqueNames
from porter.frameworks import gpus
from porter.frameworks.framework import Opening
from porter.jobs.delivery import Output, delivery, hand_over
from porter.proof import cases
from porter.proof.comparison import Look
from porter.proof.pairing import fingerprint
from porter.proof.traced import TracedSource
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, listed
from porter.support.errors import PorterError

_ENDINGS = (".npz", ".safetensors")
# Most file systems take names of 255 bytes.
_LONGEST_NAME = 60


class _RecordingOutput(Output):
    def check_surroundings(self) -> None:
        if self.path.suffix.lower() in _ENDINGS:
            return
        if self.path.suffix and not self.path.is_dir():
            raise PorterError(
                f"cannot tell which format to write {self.path} in. End it in .npz or .safetensors, or name a folder."
            )
        # An array of an earlier recording would be taken for one of this one.
        if self.path.is_file() or (self.path.is_dir() and any(self.path.iterdir())):
            raise PorterError(f"{self.path} already exists, and is no empty folder. Choose another name, or remove it.")

    def files(self) -> list[Path]:
        return [self.path] if self.path.suffix.lower() in _ENDINGS else []


def _only_moves(call: Call) -> bool:
    before, after = call.inputs[0], call.outputs[0]
    return before.size == after.size and (not after.size or fingerprint(before.real) == fingerprint(after.real))


def _named_values(inputs: Inputs, trace: Trace) -> Iterator[tuple[str, Array]]:
    """An operation between layers has the name of its module, its own, and a count."""
    yield from ((dumps.input_name(position), values) for position, values in enumerate(listed(inputs)))
    counts = collections.Counter[str]()
    for call in trace.calls:
        if call.is_layer:
            yield call.name, call.outputs[0]
        elif call.kind == "op" and call.outputs[0].dtype.kind == "f" and not _only_moves(call):
            name = call.label if call.name == call.label else f"{call.name}.{call.label}"
            counts[name] += 1
            yield f"{name}_{counts[name]}", call.outputs[0]
    if trace.dump:
        yield from ((name, trace.dump[name]) for name in trace.dump.places)


def _arrays(inputs: Inputs, trace: Trace) -> dict[str, Array]:
    names, outputs = UniqueNames(), trace.outputs
    is_only_one = len(outputs) == 1 and not trace.named
    results = {
        names.claim(dumps.RESULT if is_only_one else name.replace(" ", "")): call.outputs[0]
        for name, call in outputs.items()
    }
    return {names.claim(name): values for name, values in _named_values(inputs, trace)} | results


def _write_folder(arrays: dict[str, Array], kept: set[str], folder: Path) -> list[str]:
    """The inner values are numbered, since a folder keeps no order. The names that porter looks for are `kept`."""
    folder.mkdir(exist_ok=True)
    stems = []
    for number, (name, values) in enumerate(arrays.items()):
        safe = re.sub(r"[^\w.#-]+", "_", name).strip("._")[-_LONGEST_NAME:]
        stems.append(safe if name in kept else f"{number:04}_{safe}")
        np.save(folder / f"{stems[-1]}.npy", np.asarray(values, order="C"))
    return stems


def record(name: str, inputs: Path, out: Path, opening: Opening, *, force: bool) -> dict[str, Any]:
    registry, output = Registry(), _RecordingOutput(out)
    models.protect(name)
    with delivery(output, will_read=reading.files_of(inputs), force=force) as stage:
        given = models.in_other_runtime(registry, models.named(name), None)
        runner = registry.runner_for(models.opened(registry, [given], opening)[0])
        if not runner.is_live:
            raise PorterError(f"{name} holds arrays, and no model to run. Name a saved model, or MODULE:FACTORY.")
        batch, *others = cases.for_runners(runner, runner, models.with_tokenizers(inputs, name), may_split=False)
        if others:
            raise PorterError(f"a recording comes from one run, but {inputs} is a folder. Give one file.")
        model = TracedSource(runner, lambda: iter([batch]))
        with gpus.full_precision(), model.widened(32):
            trace = model.run(batch, Look.INSIDE)
        arrays, count = _arrays(batch.inputs, trace), len(listed(batch.inputs))
        keys, ends = list(arrays), len(arrays) - len(trace.outputs)
        if output.files():
            checkpoint = Checkpoint({key: Tensor.of(values) for key, values in arrays.items()})
            files.write(files.format_for(registry, out), checkpoint, stage.folder / out.name)
        else:
            kept = {*keys[:count], *keys[ends:], dumps.RESULT}
            keys = _write_folder(arrays, kept, stage.folder / out.name)
        hand_over(output, stage)
    return {"output": str(out), "keys": keys, "inputs": keys[:count], "outputs": keys[ends:]}

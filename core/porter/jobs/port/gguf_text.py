"""The part of a GGUF file's proof that concerns text: the inputs, the tokenizers and the chat templates."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from porter.catalogue.files import PathLike
from porter.declare.inputs.batch import Batch
from porter.declare.inputs.text import file_of
from porter.formats import gguf_files, tokenizer_files
from porter.formats.checkpoint import Checkpoint
from porter.formats.gguf_files import Gguf
from porter.frameworks.llama_cpp import programs
from porter.frameworks.llama_cpp.vocabulary import PREFIX
from porter.jobs.port import tokenizers
from porter.jobs.port.gguf_verdict import Findings
from porter.jobs.port.source import Source
from porter.proof.comparison import Batches
from porter.proof.gguf.text import FolderReader, ServedReader, TextCheck, TextReader
from porter.running.calling import RunFailed
from porter.support import progress
from porter.support.arrays import only
from porter.support.errors import PorterError
from porter.verdict.report import Cause
from porter.verdict.tally import Tally

KIND = "tokenizer"
#: A quantized model loses more on random ids than on anything that it will really be given.
_PASSAGE = """\
The ferry leaves the island at seven in the morning, when the tide is high enough for it to clear the sandbank. Most \
of the passengers are children on their way to school, and they know the crossing so well that they no longer look \
out of the windows. In winter the trip takes about forty minutes. If the wind comes from the north, the captain \
takes the longer route behind the old lighthouse, and everyone arrives late.

Last year the council asked whether a bridge would be cheaper than a new boat. The engineers measured the channel, \
which is 1,850 metres wide, and drilled into the rock on both sides. Their report says that a bridge could be built \
in three years, but that it would have to close whenever the wind is strong. People on the island are divided. "A \
bridge would bring a doctor in ten minutes," one of them said. "It would also bring a thousand cars every Sunday."

To work out the cost of a single crossing, a student wrote a short program:

def cost_per_trip(total, trips):
    if trips == 0:
        raise ValueError("there were no trips")
    return total / trips

The answer surprised her, because the fuel turned out to matter much less than the repairs. She sent the figures to \
the council, and they have promised to read them before the next meeting.
"""
#: The loss is measured on all the logits of a batch, in float64.
_MOST_LOGITS = 1 << 24


def has_tokenizer(file: Gguf) -> bool:
    return f"{PREFIX}tokens" in file.keys


def reader_of(checkpoint: Checkpoint, label: str, rows: int, stack: ExitStack) -> TextReader | None:
    """A checkpoint's own tokenizer, if it has one."""
    if not checkpoint.stands_alone:
        files = tokenizer_files.read(checkpoint.path.parent) if checkpoint.files else None
        return FolderReader(files, rows) if files else None
    file = gguf_files.contents(checkpoint.path)
    if not has_tokenizer(file):
        return None
    try:
        return ServedReader(file, stack.enter_context(programs.serving(checkpoint.files[0])), Path(label).name)
    except RunFailed as error:
        raise PorterError(f"llama.cpp cannot load {label}: {error}. Convert it again.") from None


class SourceText:
    """The source's tokenizer, if it has one and the user has not left it out."""

    def __init__(self, checkpoint: Checkpoint, label: str, leave: Sequence[str], rows: int, stack: ExitStack) -> None:
        self._is_left = tokenizers.NAME in leave
        self._label = label
        self._rows = rows
        self._reader = None if self._is_left else reader_of(checkpoint, label, rows, stack)

    @property
    def size(self) -> int | None:
        return max(self._reader.tokens) + 1 if self._reader else None

    @cached_property
    def _passage(self) -> list[int]:
        return (
            [number for number in next(self._reader.readings(_PASSAGE)) if number < self._rows] if self._reader else []
        )

    def with_tokenizer(self, inputs: PathLike | None) -> PathLike | None:
        """Give a text file this tokenizer. Each line runs alone, since padding would add to the loss."""
        lines, reader = file_of(inputs), self._reader
        if lines is None or reader is None:
            return inputs
        return replace(lines, encode=lambda line: next(reader.readings(line)), lines_in_batch=1)

    def batches(self, usual: Batches, context: float) -> Batches:
        """Batches of the `usual` shapes that fit the context, and that hold a text where there is a tokenizer."""

        def batches() -> Iterator[Batch]:
            for batch in usual():
                ids = only(batch.inputs)[:, : int(min(context, max(_MOST_LOGITS // self._rows, 16)))]
                if len(set(self._passage)) > 1:
                    # Each sample begins as the passage does, which may be with a token that the model needs there.
                    first, *rest = self._passage
                    text = np.resize(rest, (len(ids), ids.shape[1] - 1))
                    ids = np.insert(text, 0, first, axis=1).astype(np.int64)
                yield Batch(batch.case, ids)

        return batches

    def compare(self, file: Gguf, path: Path, label: str, findings: Findings) -> None:
        if self._reader is None:
            if self._is_left:
                findings.notes.append("The tokenizer was not compared, as --option leave asks.")
            elif has_tokenizer(file):
                findings.doubts.append(
                    f"{self._label} has no tokenizer.json or tokenizer.model, so the tokenizer in {label} could not be "
                    f"checked. Put one beside its weights, or add --option leave={tokenizers.NAME}"
                )
            return
        progress.say("Comparing the tokenizers")
        if not has_tokenizer(file):
            findings.objections.append((Cause(KIND, f"{label} has no tokenizer, and the source has one."), KIND))
            return
        try:
            with programs.serving(gguf_files.read(path).files[0]) as server:
                check = TextCheck(self._reader, ServedReader(file, server, Path(label).name))
                difference = check.difference()
                findings.notes += check.notes
        except RunFailed as error:
            difference = f"llama.cpp does not load the tokenizer or the chat template in {label}: {error}."
        if difference:
            findings.objections.append((Cause(KIND, difference), KIND))


def check_folder(tally: Tally, source: Source, folder: Path) -> None:
    """Tell the tally if the tokenizer in a folder reads text otherwise than that of a GGUF source."""
    files = tokenizer_files.read(folder) if folder.is_dir() and not tokenizers.is_left(source) else None
    if files is None or tally.is_refuted:
        return
    progress.say("Comparing the tokenizers")
    with ExitStack() as stack:
        rows = source.model.settings["vocabulary"]
        if reader := reader_of(source.checkpoint, source.label, rows, stack):
            check = TextCheck(reader, FolderReader(files, rows))
            if difference := check.difference():
                advice = f"To leave the tokenizer out, add --option leave={tokenizers.NAME}"
                tally.refute(Cause(KIND, f"{difference}\n{advice}"), KIND)
            tally.notes += check.notes

"""Text as input: one sample on each line, through the tokenizer that lies with the model."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from porter.formats import tokenizer_files
from porter.formats.tokenizer_files import LineEncoder
from porter.support import text as text_files
from porter.support.arrays import Array, Inputs
from porter.support.errors import PorterError, some

_MOST_BYTES = 16 << 20
_MASK, _SEGMENTS, _POSITIONS, _IDS = map(re.compile, ("mask", "type|segment", "position", "ids|tokens"))


@dataclass(frozen=True)
class TextFile(os.PathLike[str]):
    """A file of samples, and what is known about the model that they are for."""

    path: Path
    #: Where to look for the tokenizer, in this order. The file's own folder comes last.
    folders: Sequence[Path] = ()
    #: For a model whose tokenizer is not in a folder.
    encode: Callable[[str], list[int]] | None = None
    #: The model's names for its inputs. Empty for a model that takes the ids alone.
    names: Sequence[str] = ()
    #: The only length that the model takes, if it takes only one.
    length: int | None = None
    #: None puts all the lines into one batch.
    lines_in_batch: int | None = 8

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def _encoder(self) -> LineEncoder:
        if self.encode:
            return LineEncoder(self.encode)
        folders = list(dict.fromkeys([*self.folders, self.path.parent]))
        for folder in folders:
            if encoder := tokenizer_files.line_encoder(folder):
                return encoder
        raise PorterError(
            f"{self.path} is text, but there is no tokenizer in {some([str(folder) for folder in folders])}. "
            "Put the model's tokenizer.json there, or give the model's own input as an .npy or .npz file."
        )

    def batches(self) -> Iterator[tuple[Inputs, list[str]]]:
        """Give the inputs of each batch, padded on the right, and the names of its samples."""
        content = text_files.read(self.path, _MOST_BYTES)
        numbered = [(number, line.strip()) for number, line in enumerate(content.split("\n"), 1) if line.strip()]
        if not numbered:
            raise PorterError(f"{self.path} holds no text. Write one sample on each line.")
        encoded = ((number, self._encoder.cut(line, self.length)) for number, line in numbered)
        # A line of invisible characters has no tokens.
        lines = ((number, ids) for number, ids in encoded if ids)
        while batch := dict(itertools.islice(lines, self.lines_in_batch)):
            yield self._padded(list(batch.values())), [f"{self.path.name}:{number}" for number in batch]

    def _padded(self, lines: Sequence[list[int]]) -> Inputs:
        lengths = np.array([len(ids) for ids in lines])
        mask = np.arange(self.length or lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self._encoder.padding_id, np.int64)
        ids[mask] = np.concatenate(lines)
        if len(self.names) < 2:
            return ids
        return {name: self._array_for(name, ids, mask) for name in self.names}

    def _array_for(self, name: str, ids: Array, mask: Array) -> Array:
        if _MASK.search(name):
            return mask.astype(np.int64)
        if _SEGMENTS.search(name):
            return np.zeros_like(ids)
        if _POSITIONS.search(name):
            return np.tile(np.arange(ids.shape[1]), (len(ids), 1))
        if _IDS.search(name) or name == self.names[0]:
            return ids
        raise PorterError(
            f"porter cannot make the input {name} from the text in {self.path}. Give an .npz file with every input."
        )

    def for_models(self, source: Mapping[str, bool], target: Mapping[str, bool]) -> "TextFile":
        """Choose among the source's inputs. Each model gives its names, each with whether it may be left out."""
        target_takes_mask = not target or any(map(_MASK.search, target))
        wanted = {"decoder_input_ids", *list(source)[:1], *(["attention_mask"] if target_takes_mask else [])}
        return replace(self, names=[name for name, optional in source.items() if not optional or name in wanted])


def file_of(given: object, *folders: Path) -> TextFile | None:
    """The text file that an argument names, or None. Its tokenizer may also lie in these folders."""
    if isinstance(given, TextFile):
        return replace(given, folders=[*given.folders, *folders])
    if isinstance(given, str | os.PathLike) and Path(given).suffix.lower() == ".txt":
        return TextFile(Path(given).expanduser(), folders)
    return None

"""A text model's tokenizer: the files that go along, those that cannot, and the ids of its special tokens."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.formats import wire
from porter.formats.detect import LFS_POINTER, head_of
from porter.formats.faults import reading
from porter.support import reads
from porter.support.errors import PorterError, some

if TYPE_CHECKING:
    from porter.jobs.port.source import Source

#: Each of these sets of files is enough to load a tokenizer.
_WHOLE = (
    ("tokenizer.json",), ("vocab.txt",), ("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe"),
    ("tokenizer.model",),
)  # fmt: skip
#: The files of tokenizers and of text generation, whichever library wrote them.
FILES = re.compile(
    r"tokenizer(_config)?\.json|tokenizer\.model.*|spiece\.model|vocab\.(txt|json|bpe)|encoder\.json|merges\.txt"
    r"|(special_tokens_map|added_tokens|generation_config)\.json|chat_template\.\w+|additional_chat_templates"
)
_NOT_DOWNLOADED = re.compile(rb"\Z|" + LFS_POINTER)
#: A tiktoken file has a line of base64 and a rank for each token.
_TIKTOKEN = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")


#: `--option leave` takes this for the tokenizer.
NAME = "tokenizer"


def is_left(source: "Source") -> bool:
    return NAME in source.leaves


def converted(source: "Source", flavour: Flavour) -> dict[str, str]:
    """The text of the files that the flavour's folder gets for a tokenizer that lies inside the source's file."""
    if not source.checkpoint.stands_alone or "tokenizer.json" not in flavour.carries or is_left(source):
        return {}
    from porter.formats import gguf_files
    from porter.frameworks.llama_cpp import tokenizer_writer

    return tokenizer_writer.files_for(gguf_files.contents(source.checkpoint.path))


def carried(source: "Source", flavour: Flavour) -> dict[str, Path]:
    """The source's files that go into the flavour's folder, by the name that each has there."""
    if not source.checkpoint.files or source.checkpoint.stands_alone:
        return {}
    found = {}
    for name, spellings in flavour.carries.items():
        beside = (source.checkpoint.path.with_name(spelling) for spelling in spellings)
        if path := next((path for path in beside if path.is_file()), None):
            _require_downloaded(path)
            found[name] = path
    reads.add(*found.values())
    return found


def _require_downloaded(path: Path) -> None:
    with reading(path):
        if _NOT_DOWNLOADED.match(head_of(path)):
            raise PorterError(f"{path} is empty or a git-LFS pointer. Download it again, or move it away.")


def left_behind(source: "Source", flavour: Flavour, taken: Mapping[str, Path]) -> list[str]:
    """Say if the port has no tokenizer that loads, and name the source's files that it has no place for."""
    if not source.checkpoint.files or not any(other.carries for other in source.model.architecture.flavours):
        return []
    if source.checkpoint.stands_alone:
        return ["The port has no tokenizer. Use the one that the model was trained with."]
    present = sorted(file for file in source.checkpoint.path.parent.iterdir() if FILES.fullmatch(file.name))
    notes = []
    if not _is_whole(taken, flavour):
        why = "the target cannot load the source's" if present else "the source has none beside its weights"
        notes.append(f"The port has no tokenizer, since {why}. Use the one that the model was trained with.")
    if left := [file.name for file in present if file not in taken.values()]:
        notes.append(f"Not copied, as the target has no place for them: {some(left, 8)}.")
    return notes


def _is_whole(taken: Mapping[str, Path], flavour: Flavour) -> bool:
    names, is_for_transformers = set(taken), "tokenizer.json" in flavour.carries
    if "tokenizer.model" in taken and is_for_transformers and _TIKTOKEN.match(head_of(taken["tokenizer.model"])):
        names.remove("tokenizer.model")  # its special tokens and its pattern are in the original code alone
    return any(names.issuperset(needed) for needed in _WHOLE)


def special_ids(architecture: Architecture, folder: Path | None) -> dict[str, int | None]:
    """Look up the architecture's special tokens in the vocabulary that lies in the folder, if one does."""
    wanted = architecture.special_tokens
    if not wanted or folder is None:
        return {}
    ids = _ids(folder, {token for spellings in wanted.values() for token in spellings})
    if ids is None:
        return {}
    return {field: next((ids[token] for token in tokens if token in ids), None) for field, tokens in wanted.items()}


def _ids(folder: Path, tokens: Collection[str]) -> dict[str, int] | None:
    path = next((folder / names[0] for names in _WHOLE if (folder / names[0]).is_file()), None)
    if path is None:
        return None
    _require_downloaded(path)
    reads.add(path)
    if path.suffix == ".model":
        return _in_sentencepiece(path, tokens)
    try:
        if path.suffix == ".txt":
            lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
            vocabulary = {line.strip(): number for number, line in enumerate(lines)}
        else:
            vocabulary = _in_json(json.loads(path.read_bytes()), path.name)
        return {token: int(vocabulary[token]) for token in tokens if token in vocabulary}
    except (OSError, ValueError, TypeError, LookupError) as error:
        raise PorterError(f"{path} is not a whole vocabulary ({error}). Download it again, or move it away.") from None


def _in_json(document: Any, name: str) -> dict[str, Any]:
    if name != "tokenizer.json":
        return dict(document)
    vocabulary = document["model"]["vocab"]
    if isinstance(vocabulary, list):  # a unigram model lists its pieces with their scores
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    return {**vocabulary, **{token["content"]: token["id"] for token in document.get("added_tokens", [])}}


def _in_sentencepiece(path: Path, tokens: Collection[str]) -> dict[str, int] | None:
    """None for a tiktoken file of the same name, which holds no special tokens."""
    content = path.read_bytes()
    if not content.startswith(b"\n"):
        return None
    with reading(path):
        pieces = [piece.text(1) for piece in wire.Message(content).children(1)]
    return {piece: number for number, piece in enumerate(pieces) if piece in tokens}

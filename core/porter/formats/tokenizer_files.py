"""The tokenizer in a model's folder: its vocabulary, its special tokens and its chat templates."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from porter.formats import wire
from porter.formats.faults import reading
from porter.formats.hub_configs import read_json
from porter.support import reads, requirements
from porter.support.errors import PorterError

REQUIRES = {"tokenizers": "text"}
#: What SentencePiece writes for a space.
SPACE = "▁"
DEFAULT_TEMPLATE = "default"
_JSON, _MODEL = "tokenizer.json", "tokenizer.model"
#: The vocabularies that older models have in place of those.
_WORDS, _MERGES = "vocab.txt", {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}
#: Every file that a tokenizer is read from.
NAMES = (_JSON, _MODEL, _WORDS, *_MERGES, *_MERGES.values(), "tokenizer_config.json", "special_tokens_map.json")
_PLAIN = "The boats return, and he writes 12 names."
_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")
#: SentencePiece's codes for the kinds of piece, which GGUF shares, and for its own BPE.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_BPE = 2


class Piece(NamedTuple):
    text: str
    kind: int
    score: float = 0.0


@dataclass(frozen=True)
class TokenizerFiles:
    """`tokenizer.json` decides where there is one, as it does in transformers."""

    path: Path
    document: dict[str, Any] | None
    sentencepiece: bytes | None
    config: dict[str, Any]
    templates: dict[str, str]
    #: The special ids that config.json and generation_config.json state, by their fields.
    stated_ids: dict[str, list[int]]

    @cached_property
    def _library(self) -> Any:
        return self.loaded(self.document or {})

    def loaded(self, document: Mapping[str, Any]) -> Any:
        requirements.require(REQUIRES, f"reading {self.path}")
        import tokenizers

        try:
            return tokenizers.Tokenizer.from_str(json.dumps({**document, "truncation": None, "padding": None}))
        except Exception as error:  # the library raises nothing narrower
            raise PorterError(f"{self.path} is no valid tokenizer ({error}). Download it again.") from None

    @cached_property
    def _processor(self) -> Any:
        requirements.require({"sentencepiece": "text"}, f"reading {self.path.with_name(_MODEL)}")
        import sentencepiece

        with reading(self.path.with_name(_MODEL)):
            return sentencepiece.SentencePieceProcessor(model_proto=self.sentencepiece)

    @cached_property
    def original_pieces(self) -> list[Piece]:
        """Those of `tokenizer.model`."""
        with reading(self.path.with_name(_MODEL)):
            return [
                Piece(piece.text(1), piece.number(3, NORMAL), float(piece.floats(2, np.float32).sum()))
                for piece in wire.Message(self.sentencepiece or b"").children(1)
            ]

    @cached_property
    def pieces(self) -> dict[int, Piece]:
        """Every token by its id."""
        with reading(self.path):
            if self.document is None:
                found = dict(enumerate(self.original_pieces))
                added = [{**token, "id": int(number)} for number, token in self.config["added_tokens_decoder"].items()]
            else:
                vocabulary = self.document["model"]["vocab"]
                if isinstance(vocabulary, list):  # a unigram model lists its pieces with their scores
                    vocabulary = {text: number for number, (text, _) in enumerate(vocabulary)}
                found = {int(number): Piece(text, NORMAL) for text, number in vocabulary.items()}
                added = self.document.get("added_tokens", [])
            for token in added:
                found[token["id"]] = Piece(token["content"], CONTROL if token.get("special") else USER_DEFINED)
        return dict(sorted(found.items()))

    @cached_property
    def added(self) -> dict[str, int]:
        """The tokens that are cut out of a text before the rest is split."""
        kinds = (UNKNOWN, CONTROL, USER_DEFINED)
        return {piece.text: number for number, piece in self.pieces.items() if piece.kind in kinds}

    def steps(self, stage: str) -> list[dict[str, Any]]:
        """The steps of a stage of `tokenizer.json`, such as its normalizer."""
        found, pending = [], [(self.document or {}).get(stage)]
        for step in pending:
            if isinstance(step, dict):
                found.append(step)
                pending += [inner for value in step.values() if isinstance(value, list) for inner in value]
        return found

    def has_step(self, stage: str, kind: str) -> bool:
        return any(step.get("type") == kind for step in self.steps(stage))

    @property
    def is_bpe(self) -> bool:
        if self.document is None:
            return wire.Message(self.sentencepiece).child(2).number(3, 1) == _BPE
        return "merges" in self.document["model"]

    @cached_property
    def merges(self) -> list[list[str]]:
        listed = (self.document or {}).get("model", {}).get("merges", [])
        return [merge.split(" ", 1) if isinstance(merge, str) else merge for merge in listed]

    def special_tokens(self) -> dict[str, str]:
        """The texts of `bos_token` and its like, as a chat template gets them."""
        stated = {name: value for name, value in self.config.items() if name.endswith("_token")}
        texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in stated.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    def ids_of(self, role: str) -> list[int]:
        """Every id that the files give for a role such as `eos`, the tokenizer's own first."""
        text = self.special_tokens().get(f"{role}_token")
        own = [number for number, piece in self.pieces.items() if piece.text == text][-1:]
        if self.document is None and not own and role in ("bos", "eos", "unk"):
            own = [getattr(self._processor, f"{role}_id")()]
        every = dict.fromkeys([*own, *self.stated_ids.get(f"{role}_token_id", [])])
        return [number for number in every if number in self.pieces]

    @cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The ids that it puts before and after every text."""
        if self.document is None:
            adds_bos, adds_eos = self.config.get("add_bos_token", True), self.config.get("add_eos_token", False)
            return self.ids_of("bos")[: bool(adds_bos)], self.ids_of("eos")[: bool(adds_eos)]
        encoding = self._library.encode(_PLAIN)
        own = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None] or [0]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    @cached_property
    def adds_space(self) -> bool:
        """Whether it puts SentencePiece's space before a text."""
        if self.document is None:
            return bool(wire.Message(self.sentencepiece).child(3).number(3, 1))
        return "".join(self._library.encode(_PLAIN, add_special_tokens=False).tokens).startswith(SPACE)

    def encode(self, text: str) -> list[int]:
        """Without the `wrapping`."""
        if self.document is None:
            return self._by_sentencepiece(text)
        return list(self._library.encode(text, add_special_tokens=False).ids)

    def decode(self, number: int) -> str:
        piece = self.pieces[number]
        if piece.kind == NORMAL and self.has_step("pre_tokenizer", "ByteLevel"):
            return str(self._byte_decoder.decode([piece.text]))
        return piece.text.replace(SPACE, " ")

    @cached_property
    def _byte_decoder(self) -> Any:
        import tokenizers

        return tokenizers.decoders.ByteLevel()

    def _by_sentencepiece(self, text: str) -> list[int]:
        kinds = {piece.text for piece in self.original_pieces if piece.kind == USER_DEFINED}
        apart = sorted((token for token in self.added if token not in kinds and token in text), key=len, reverse=True)
        stretches = re.split(f"({'|'.join(map(re.escape, apart))})", text) if apart else [text]
        ids: list[int] = []
        for stretch in stretches:
            ids += [self.added[stretch]] if stretch in apart else self._processor.encode(stretch)
        return ids

    @cached_property
    def _with_every_space(self) -> Any:
        """The same tokenizer, but with a space before every stretch of text, even one that has its own."""
        normalizers = [
            {"type": "Prepend", "prepend": SPACE},
            {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
        ]
        changes = {"normalizer": {"type": "Sequence", "normalizers": normalizers}, "pre_tokenizer": None}
        return self.loaded({**(self.document or {}), **changes})

    def encode_as_sentencepiece(self, text: str) -> list[list[int]]:
        """What SentencePiece itself makes of a text, for a `tokenizer.json` that stands for one of its models."""
        found = []
        if self.has_step("pre_tokenizer", "Metaspace") and self.adds_space and not self.steps("normalizer"):
            found.append(list(self._with_every_space.encode(text, add_special_tokens=False).ids))
        if self.document and self.sentencepiece and self._by_sentencepiece(_PLAIN) == self.encode(_PLAIN):
            found.append(self._by_sentencepiece(text))
        return found


def read(folder: Path) -> TokenizerFiles | None:
    """None if the folder has neither `tokenizer.json` nor a model of SentencePiece."""

    def if_there(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).is_file() else {}

    document, model = if_there(_JSON) or None, _bytes_of(folder / _MODEL)
    # A tiktoken file has the same name, and is text.
    sentencepiece = model if model.startswith(b"\n") else None
    if document is None and sentencepiece is None:
        return None
    path = folder / (_JSON if document else _MODEL)
    with reading(path):
        added = {str(number): {"content": text} for text, number in if_there("added_tokens.json").items()}
        config = {key: value for name in _CONFIGS for key, value in if_there(name).items() if value is not None}
        config["added_tokens_decoder"] = added | config.get("added_tokens_decoder", {})
        if document and not isinstance(document.get("model"), dict):
            raise PorterError(f"{path} has no `model`, so it is no tokenizer. Download it again.")
        stated = _stated_ids([if_there("generation_config.json"), if_there("config.json")])
        templates = _templates(
            folder, config.get("chat_template") or if_there("chat_template.json").get("chat_template")
        )
    return TokenizerFiles(path, document, sentencepiece, config, templates, stated)


class LineEncoder(NamedTuple):
    """Turns a line of text into a model's ids."""

    #: It adds the special tokens too.
    encode: Callable[[str], list[int]]
    padding_id: int = 0
    #: The most ids that the model is made for, if its files say so.
    longest: int | None = None

    def cut(self, line: str, length: int | None) -> list[int]:
        """The ids of the line, shortened to the length that the model takes. The last may be special, and stays."""
        ids, longest = self.encode(line), length or self.longest
        return [*ids[: longest - 1], ids[-1]] if longest and len(ids) > longest else ids


def line_encoder(folder: Path) -> LineEncoder | None:
    """None if the folder has no tokenizer."""
    if not any((folder / name).is_file() for name in NAMES):
        return None
    configs = [
        read_json(path) for name in ("tokenizer_config.json", "config.json") if (path := folder / name).is_file()
    ]
    config = {key: value for fields in configs for key, value in fields.items()}
    limits = (config.get(key) for key in ("model_max_length", "max_position_embeddings", "n_positions"))
    longest = min((limit for limit in limits if type(limit) is int and limit > 1), default=None)
    if files := read(folder):
        before, after = files.wrapping
        padding = [*files.ids_of("pad"), *files.ids_of("eos"), 0][0]
        return LineEncoder(lambda line: [*before, *files.encode(line), *after], padding, longest)
    if (library := _from_vocabulary(folder, config)) is None:
        return None
    padding = library.token_to_id("[PAD]") or library.token_to_id("<pad>") or 0
    return LineEncoder(lambda line: list(library.encode(line).ids), padding, longest)


def _from_vocabulary(folder: Path, config: Mapping[str, Any]) -> Any:
    """BERT's or GPT-2's tokenizer, for a folder that has only its vocabulary."""
    choices = [[folder / _WORDS], *([folder / name for name in pair] for pair in _MERGES.items())]
    paths = next((paths for paths in choices if all(path.is_file() for path in paths)), None)
    if paths is None:
        return None
    reads.add(*paths)
    requirements.require(REQUIRES, f"reading {paths[0]}")
    import tokenizers

    try:
        if len(paths) == 1:
            is_uncased = config.get("do_lower_case", b"\nThe\n" not in paths[0].read_bytes())
            return tokenizers.BertWordPieceTokenizer(str(paths[0]), lowercase=bool(is_uncased))
        return tokenizers.ByteLevelBPETokenizer(*map(str, paths))
    except Exception as error:  # the library raises nothing narrower
        raise PorterError(f"{paths[0]} is no valid vocabulary ({error}). Download it again.") from None


def _bytes_of(path: Path) -> bytes:
    reads.add(path)
    with reading(path):
        return path.read_bytes() if path.is_file() else b""


def _stated_ids(configs: list[dict[str, Any]]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for config in configs:
        for field, value in config.items():
            if field.endswith("_token_id"):
                numbers = value if isinstance(value, list) else [value]
                found.setdefault(field, []).extend(number for number in numbers if type(number) is int)
    return found


def _templates(folder: Path, in_config: Any) -> dict[str, str]:
    """Files of their own take the place of all those in the config."""
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").is_file():
        files[DEFAULT_TEMPLATE] = default
    reads.add(*files.values())
    if files:
        return {name: file.read_text(encoding="utf-8") for name, file in files.items()}
    if isinstance(in_config, list):
        return {str(entry["name"]): str(entry["template"]) for entry in in_config}
    return {DEFAULT_TEMPLATE: str(in_config)} if in_config else {}

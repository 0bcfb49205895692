"""A folder's tokenizer as the keys of a GGUF file."""

import re
from typing import Any

from porter.formats import tokenizer_files as kinds
from porter.formats.tokenizer_files import DEFAULT_TEMPLATE, SPACE, Piece, TokenizerFiles
from porter.frameworks.llama_cpp.splitting import AWKWARD_TEXTS, SPLITTERS
from porter.support.errors import PorterError

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
BYTE_LEVEL, SENTENCEPIECE = "gpt2", "llama"
#: The keys of a file that takes only ids.
NO_TOKENIZER = {f"{PREFIX}model": "none"}
_WITHOUT = "To write the model without a tokenizer, add --option leave=tokenizer"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
#: In a model of this name, llama.cpp drops the spaces after special tokens, and needs these.
_STRIPPING_NAME, _NEEDED_FOR_STRIPPING = re.compile(r"(?i)(phi)-?(3)"), {"</s>", "<unk>", "<s>", "<|endoftext|>"}


def keys_for(files: TokenizerFiles, rows: int, name: str) -> dict[str, Any]:
    """`rows` is the size of the model's embedding, and `name` what to call the model."""
    pieces = [files.pieces.get(number, Piece(f"[PAD{number}]", kinds.UNUSED)) for number in range(rows)]
    if lost := [number for number, piece in files.pieces.items() if number >= rows and piece.kind == kinds.NORMAL]:
        raise PorterError(
            f"{files.path} has the id {lost[-1]}, but the model has {rows} tokens. Use its own tokenizer."
        )
    is_byte_level = files.has_step("pre_tokenizer", "ByteLevel")
    if not files.is_bpe or not (is_byte_level or any(_BYTE.fullmatch(piece.text) for piece in pieces)):
        raise PorterError(
            f"{files.path} is neither byte-level BPE nor SentencePiece's BPE with a token for each byte, which are the "
            f"tokenizers that porter writes. {_WITHOUT}"
        )
    own = _of_byte_level(files, pieces) if is_byte_level else _of_sentencepiece(files, pieces)
    keys = {PREFIX + key: value for key, value in (own | _special_ids(files, rows)).items()}
    return {"general.name": _model_name(files, name), **keys, **_templates(files)}


def _of_byte_level(files: TokenizerFiles, pieces: list[Piece]) -> dict[str, Any]:
    return {
        "model": BYTE_LEVEL,
        "pre": _splitter_for(files),
        "tokens": [piece.text for piece in pieces],
        "token_type": [piece.kind for piece in pieces],
        "merges": [" ".join(pair) for pair in files.merges],
    }


def _splitter_for(files: TokenizerFiles) -> str:
    """Try each of llama.cpp's pre-tokenizers against the tokenizer's own, and take one that splits as that does."""
    assert files.document
    document, empty = files.document, {"type": "BPE", "vocab": {}, "merges": []}

    def words(step: object) -> list[object]:
        splitter = files.loaded({"model": empty, "pre_tokenizer": step}).pre_tokenizer
        return [[word for word, _ in splitter.pre_tokenize_str(text)] for text in AWKWARD_TEXTS]

    def distance(name: str) -> tuple[int, bool]:
        differing = sum(ours != theirs for ours, theirs in zip(words(SPLITTERS[name].as_step()), own, strict=True))
        return differing, SPLITTERS[name].ignores_merges != bool(document["model"].get("ignore_merges"))

    own = words(document["pre_tokenizer"])
    best = min(SPLITTERS, key=distance)
    if distance(best)[0]:
        # Other splits do no harm if no merge crosses them.
        nearest = files.loaded({**document, "pre_tokenizer": SPLITTERS[best].as_step()})
        for text in AWKWARD_TEXTS:
            if nearest.encode(text, add_special_tokens=False).ids != files.encode(text):
                raise PorterError(
                    f"llama.cpp has no pre-tokenizer that splits text as {files.path} does. The nearest is {best}, "
                    f"which gives other tokens for {text!r}. {_WITHOUT}"
                )
    return best


def _of_sentencepiece(files: TokenizerFiles, pieces: list[Piece]) -> dict[str, Any]:
    """llama.cpp joins the two neighbours whose result has the highest score, so an early merge gets a high one."""
    scores: dict[str, float] = {}
    for rank, pair in enumerate(files.merges):
        scores.setdefault("".join(pair), -float(rank))
    lowest = -float(len(files.merges))
    original = files.original_pieces if files.sentencepiece else []
    if original and all(
        piece.text == own.text for piece, own in zip(original, pieces, strict=False) if own.kind == kinds.NORMAL
    ):
        scores, lowest = {piece.text: piece.score for piece in original}, -1000.0
    unknown = files.ids_of("unk")[:1]
    found: dict[str, Any] = {"model": SENTENCEPIECE, "tokens": [], "token_type": [], "scores": []}
    for number, (text, kind, _) in enumerate(pieces):
        # llama.cpp looks for these in the text as it was typed.
        found["tokens"].append(text.replace(SPACE, " ") if kind == kinds.USER_DEFINED else text)
        found["token_type"].append(
            kinds.BYTE if _BYTE.fullmatch(text) else kinds.UNKNOWN if number in unknown else kind
        )
        found["scores"].append(scores.get(text, lowest))
    return found | {"add_space_prefix": files.adds_space}


def _special_ids(files: TokenizerFiles, rows: int) -> dict[str, Any]:
    before, after = files.wrapping
    if len(before) > 1 or len(after) > 1:
        raise PorterError(
            f"{files.path} puts several tokens around every text, and llama.cpp at most one on each side. {_WITHOUT}"
        )
    ends = list(dict.fromkeys([*after, *files.ids_of("eos")]))
    roles = {"bos": before or files.ids_of("bos"), "unknown": files.ids_of("unk"), "padding": files.ids_of("pad")}
    # llama.cpp also stops at the end of a turn and of a message.
    roles |= {"eos": ends, "eot": ends[1:], "eom": ends[2:]}
    ids = {f"{role}_token_id": numbers[0] for role, numbers in roles.items() if numbers and numbers[0] < rows}
    return ids | {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _model_name(files: TokenizerFiles, name: str) -> str:
    strips = any(token.get("rstrip") for token in (files.document or {}).get("added_tokens", []))
    if strips and files.added.keys() >= _NEEDED_FOR_STRIPPING:
        return name if _STRIPPING_NAME.search(name) else f"{name} (phi3)"
    return _STRIPPING_NAME.sub(r"\1 \2", name)


def template_key(name: str) -> str:
    return TEMPLATE if name == DEFAULT_TEMPLATE else f"{TEMPLATE}.{re.sub('[^A-Za-z0-9]', '_', name)}"


def _templates(files: TokenizerFiles) -> dict[str, Any]:
    keys: dict[str, Any] = {template_key(name): text for name, text in files.templates.items()}
    others = [key.removeprefix(f"{TEMPLATE}.") for key in keys if key != TEMPLATE]
    return keys | ({f"{TEMPLATE}s": others} if others else {})

"""A GGUF file's tokenizer as the files that transformers loads."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from porter.formats import tokenizer_files as kinds
from porter.formats.gguf_files import Gguf
from porter.formats.tokenizer_files import DEFAULT_TEMPLATE, SPACE
from porter.frameworks.llama_cpp.splitting import SPLITTERS, SYNONYMS, Splitter
from porter.frameworks.llama_cpp.vocabulary import BYTE_LEVEL, PREFIX, SENTENCEPIECE, TEMPLATE

#: The ids that llama.cpp takes where a file states none.
_USUAL_IDS = {BYTE_LEVEL: {"bos": 11, "eos": 11}, SENTENCEPIECE: {"unknown": 0, "bos": 1, "eos": 2}}
_CONFIG_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


def special_id(file: Gguf, role: str) -> int | None:
    number = file.get(f"{PREFIX}{role}_token_id", _USUAL_IDS.get(file.get(f"{PREFIX}model"), {}).get(role))
    return number if number in range(len(file.get(f"{PREFIX}tokens", ()))) else None


def templates_of(file: Gguf) -> dict[str, str]:
    found = {
        key.removeprefix(TEMPLATE): entry.value
        for key, entry in file.keys.items()
        if f"{key}.".startswith(f"{TEMPLATE}.")
    }
    return {name.removeprefix(".") or DEFAULT_TEMPLATE: str(text) for name, text in found.items()}


def _splitter(file: Gguf) -> Splitter | None:
    name = str(file.get(f"{PREFIX}pre", "default"))
    return SPLITTERS.get(SYNONYMS.get(name, name))


def files_for(file: Gguf) -> dict[str, str]:
    """The text of each file by its name. Empty if the tokenizer is of a kind that porter does not write."""
    kind, splitter = file.get(f"{PREFIX}model"), _splitter(file)
    tokens = list(file.get(f"{PREFIX}tokens", ()))
    types = list(file.get(f"{PREFIX}token_type", ())) or [kinds.NORMAL] * len(tokens)
    if not tokens or len(types) != len(tokens) or not (kind == SENTENCEPIECE or (kind == BYTE_LEVEL and splitter)):
        return {}
    special = {
        name: tokens[number] for role, name in _CONFIG_NAMES.items() if (number := special_id(file, role)) is not None
    }
    while types[-1] == kinds.UNUSED and tokens[-1] not in special.values():
        del tokens[-1], types[-1]
    vocabulary = {text: number for number, text in enumerate(tokens)}
    if kind == SENTENCEPIECE:
        document, adds_bos = _of_sentencepiece(file, vocabulary, types, special.get("unk_token")), True
    else:
        assert splitter
        document, adds_bos = _of_byte_level(file, vocabulary, splitter), splitter.ignores_merges
    around = {
        "bos_token": file.get(f"{PREFIX}add_bos_token", adds_bos),
        "eos_token": file.get(f"{PREFIX}add_eos_token"),
    }
    before, after = ([special[name]] if is_added and name in special else [] for name, is_added in around.items())
    document |= {"added_tokens": _added(tokens, types), "post_processor": _wrapper(before, after, vocabulary)}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **special, "clean_up_tokenization_spaces": False}
    templates = templates_of(file)
    if len(templates) > 1:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    elif DEFAULT_TEMPLATE in templates:
        config["chat_template"] = templates[DEFAULT_TEMPLATE]
    files = {"tokenizer.json": {"version": "1.0", **document}, "tokenizer_config.json": config}
    return {name: json.dumps(content, ensure_ascii=False, indent=1) + "\n" for name, content in files.items()}


def _of_byte_level(file: Gguf, vocabulary: Mapping[str, int], splitter: Splitter) -> dict[str, Any]:
    merges = [merge.split(" ", 1) for merge in file.get(f"{PREFIX}merges", ())]
    return {
        "pre_tokenizer": splitter.as_step(),
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
        "model": {"type": "BPE", "ignore_merges": splitter.ignores_merges, "vocab": vocabulary, "merges": merges},
    }


def _of_sentencepiece(
    file: Gguf, vocabulary: Mapping[str, int], types: Sequence[int], unknown: str | None
) -> dict[str, Any]:
    """Every way to join two tokens to a third is a merge, and a higher score comes first."""
    scores = list(file.get(f"{PREFIX}scores", ())) or [0.0] * len(types)
    ranked = [
        (-scores[number], number, [text[:cut], text[cut:]])
        for text, number in vocabulary.items()
        if types[number] == kinds.NORMAL
        for cut in range(1, len(text))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    normalizers: list[dict[str, Any]] = [_SPACES]
    decoders = [{**_SPACES, "pattern": {"String": SPACE}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]
    if file.get(f"{PREFIX}add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model = {"type": "BPE", "unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model | {"vocab": vocabulary, "merges": [pair for _, _, pair in sorted(ranked)]},
    }


def _added(tokens: Sequence[str], types: Sequence[int]) -> list[dict[str, Any]]:
    as_typed = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": number, "content": text, **as_typed, "special": kind != kinds.USER_DEFINED}
        for number, (text, kind) in enumerate(zip(tokens, types, strict=True))
        if kind in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
    ]


def _wrapper(before: list[str], after: list[str], vocabulary: Mapping[str, int]) -> dict[str, Any]:
    def wrapped(sequence: str) -> list[dict[str, Any]]:
        start, end = ([{"SpecialToken": {"id": text, "type_id": 0}} for text in side] for side in (before, after))
        return [*start, {"Sequence": {"id": sequence, "type_id": 0}}, *end]

    return {
        "type": "TemplateProcessing",
        "single": wrapped("A"),
        "pair": wrapped("A") + wrapped("B"),
        "special_tokens": {text: {"id": text, "ids": [vocabulary[text]], "tokens": [text]} for text in before + after},
    }

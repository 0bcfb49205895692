"""Check that two tokenizers make the same ids of a text, stop at the same token, and write the same chats."""

import itertools
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np

from porter.formats import tokenizer_files as kinds
from porter.formats.gguf_files import Gguf
from porter.formats.tokenizer_files import DEFAULT_TEMPLATE, SPACE, TokenizerFiles
from porter.frameworks.llama_cpp import tokenizer_writer, vocabulary
from porter.frameworks.llama_cpp.programs import Server
from porter.frameworks.llama_cpp.splitting import AWKWARD_TEXTS
from porter.frameworks.llama_cpp.vocabulary import PREFIX
from porter.running.calling import RunFailed
from porter.support import requirements
from porter.support.errors import PorterError, some

Chat = Sequence[Mapping[str, Any]]
_SYSTEM = {"role": "system", "content": "Answer in one line."}
_QUESTION = {"role": "user", "content": "How many steps has the tower?"}
_ANSWER = {"role": "assistant", "content": "It has 142."}
_AWKWARD = {"role": "user", "content": '  And the "café"?\n\n<b>Tell</b> me {{ all }}. '}
_CHATS = ([_QUESTION], [_SYSTEM, _QUESTION], [_QUESTION, _ANSWER, _AWKWARD], [_SYSTEM, _AWKWARD, _ANSWER, _QUESTION])
_ARGUMENTS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": ["city"],
}
_TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Gives the tide.", "parameters": _ARGUMENTS}}
]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"city": "Brest"}}}
_WITH_A_CALL: Chat = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "call00001", "name": "tide", "content": "high"},
]
_REASONED = {"role": "assistant", "content": "<think>\nCount them.\n</think>\n\nIt has 142."}
#: What only a program that calls a template can ask of it: the chat, and the template's other variables.
_FURTHER_USES: Sequence[tuple[Chat, Mapping[str, Any]]] = (
    ([_QUESTION, _ANSWER], {"add_generation_prompt": False}),
    ([_QUESTION], {"tools": _TOOLS}),
    ([_SYSTEM, *_WITH_A_CALL], {"tools": _TOOLS}),
    (_WITH_A_CALL, {"tools": _TOOLS}),
    ([_QUESTION], {"enable_thinking": False}),
    ([_QUESTION, _REASONED, _AWKWARD], {}),
)
_WORDS_AT_ONCE = 2048
_SHOWN_IDS, _SHOWN_LETTERS = 6, 40


class TextReader:
    """A tokenizer, with its chat templates."""

    #: What the verdict calls it.
    label: str
    #: The text of each token by its id, leaving out mere padding.
    tokens: Mapping[int, str]
    templates: Mapping[str, str]
    #: The ids at which generation stops, the main one first.
    stops: Sequence[int]

    def readings(self, text: str) -> Iterator[list[int]]:
        """Its ids for a text. Any that follow the first are SentencePiece's, which it stands for."""
        raise NotImplementedError

    def prompts(self, chat: Chat) -> Iterator[str]:
        """The text for a chat, in each form that counts as right. Raises RunFailed if its template refuses."""
        raise NotImplementedError

    def special_tokens(self) -> Mapping[str, str]:
        raise NotImplementedError

    def words(self) -> tuple[list[str], list[str]]:
        """The texts of the tokens that were added to its vocabulary, and of the others, if it can tell them."""
        raise NotImplementedError

    def plain(self, text: str) -> str:
        """The text after a Unicode normalisation that it has, and llama.cpp has not."""
        return text


class FolderReader(TextReader):
    def __init__(self, files: TokenizerFiles, rows: int) -> None:
        """Tokens past the model's `rows` can never be fed to it."""
        self.files = files
        self.label = files.path.name
        self._pieces = {number: piece for number, piece in files.pieces.items() if number < rows}
        self.tokens = {number: piece.text for number, piece in self._pieces.items() if piece.kind != kinds.UNUSED}
        self.templates = files.templates
        self.stops = files.ids_of("eos")

    def readings(self, text: str) -> Iterator[list[int]]:
        before, after = self.files.wrapping
        yield [*before, *self.files.encode(text), *after]
        yield from ([*before, *ids, *after] for ids in self.files.encode_as_sentencepiece(text))

    def prompts(self, chat: Chat) -> Iterator[str]:
        # llama.cpp sets these itself, and leaves out a first token that its tokenizer adds anyway.
        as_in_llama_cpp = {"enable_thinking": True, "date_string": f"{datetime.now():%d %b %Y}"}
        added = "".join(self.files.pieces[number].text for number in self.files.wrapping[0])
        for variables in ({}, as_in_llama_cpp):
            yield rendered(self.templates[DEFAULT_TEMPLATE], chat, {**self.special_tokens(), **variables}).removeprefix(
                added
            )

    def special_tokens(self) -> Mapping[str, str]:
        return self.files.special_tokens()

    def words(self) -> tuple[list[str], list[str]]:
        added = [text for text, number in self.files.added.items() if number in self._pieces and SPACE not in text]
        return added, [
            self.files.decode(number) for number, piece in self._pieces.items() if piece.kind == kinds.NORMAL
        ]

    def plain(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self.files.has_step("normalizer", "NFC") else text


class ServedReader(TextReader):
    def __init__(self, file: Gguf, server: Server, label: str) -> None:
        self.file = file
        self._server = server
        self.label = label
        tokens = file.get(f"{PREFIX}tokens", ())
        self._kinds = dict(enumerate(file.get(f"{PREFIX}token_type", ())))
        self.tokens = dict(enumerate(tokens))
        self.templates = tokenizer_writer.templates_of(file)
        stops = (tokenizer_writer.special_id(file, role) for role in ("eos", "eot", "eom"))
        self.stops = [number for number in stops if number is not None]

    def readings(self, text: str) -> Iterator[list[int]]:
        yield self._server.ask("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]

    def prompts(self, chat: Chat) -> Iterator[str]:
        yield self._server.ask("/apply-template", messages=chat)["prompt"]

    def special_tokens(self) -> Mapping[str, str]:
        ids = {role: tokenizer_writer.special_id(self.file, role) for role in ("bos", "eos")}
        return {f"{role}_token": self.tokens[number] for role, number in ids.items() if number is not None}

    def words(self) -> tuple[list[str], list[str]]:
        added = [number for number, kind in self._kinds.items() if kind in (kinds.CONTROL, kinds.USER_DEFINED)]
        return [self.tokens[number] for number in added], []


def rendered(template: str, chat: Chat, variables: Mapping[str, Any]) -> str:
    requirements.require({"transformers": "transformers"}, "rendering a chat template")
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        texts, _ = render_jinja_template(
            [list(chat)], chat_template=template, **{"add_generation_prompt": True, **variables}
        )
    except Exception as error:  # a template may raise anything
        raise RunFailed(str(error)) from None
    return str(texts[0])


@dataclass
class TextCheck:
    source: TextReader
    target: TextReader
    notes: list[str] = field(default_factory=list)

    def difference(self) -> str | None:
        """The first way in which the target reads text otherwise than the source does."""
        found = self._of_vocabulary() or self._of_ids() or self._of_stops() or self._of_chats() or self._of_templates()
        if not found:
            chats = ", and the chat template writes the same prompts" if self.source.templates else ""
            self.notes.insert(0, f"The tokenizer gives the ids that {self.source.label} does{chats}.")
        return found

    def _of_vocabulary(self) -> str | None:
        theirs, ours = self.source.tokens, self.target.tokens
        for number, text in theirs.items():
            is_padding = number not in ours and text.startswith("[PAD")
            if not is_padding and ours.get(number, "").replace(SPACE, " ") != text.replace(SPACE, " "):
                found = repr(ours[number]) if number in ours else "missing"
                return f"token {number} is {text!r} in {self.source.label}, but {found} in {self.target.label}."
        return None

    @cached_property
    def _words(self) -> tuple[list[str], list[str]]:
        return max(self.source.words(), self.target.words(), key=lambda words: bool(words[1]))

    def _texts(self) -> Iterator[list[str]]:
        """Each text comes in pieces, so that a long one that fails can be cut down."""
        yield from ([text] for text in AWKWARD_TEXTS)
        added, words = self._words
        if any(marked := [[token, "user\n", token, " Hi ", token, token, "\n"] for token in added]):
            yield from _in_groups(list(itertools.chain.from_iterable(marked)))
        usual = [word for word in words if all(map(_is_established, word))]
        yield from _in_groups([f"{word}\n" for word in usual])
        plain = [word for word in usual if word.isascii()]
        yield from _in_groups(
            [plain[place] for place in np.random.default_rng(0).permutation(len(plain))[: 8 * _WORDS_AT_ONCE]]
        )

    def _agree(self, pieces: Sequence[str]) -> bool:
        text = self._plain("".join(pieces))
        theirs, ours = self.source.readings(text), self.target.readings(text)
        expected, actual = next(theirs), next(ours)
        if expected == actual:
            return True
        if actual not in theirs and expected not in ours:
            return False
        if not any(note.startswith("llama.cpp follows") for note in self.notes):
            self.notes.append(
                "llama.cpp follows SentencePiece, whose ids differ from those of tokenizer.json around spaces and "
                f"special tokens, as for {text[:_SHOWN_LETTERS]!r}."
            )
        return True

    def _plain(self, text: str) -> str:
        return self.target.plain(self.source.plain(text))

    def _of_ids(self) -> str | None:
        if any(self._plain(text) != text for text in AWKWARD_TEXTS):
            self.notes.append(
                "llama.cpp does not normalise text, so give it text in Unicode's NFC, as keyboards type it."
            )
        try:
            pieces = next((pieces for pieces in self._texts() if not self._agree(pieces)), None)
            if pieces is None:
                return None
            text = self._plain("".join(self._shortest(pieces)))
            expected, actual = next(self.source.readings(text)), next(self.target.readings(text))
        except RunFailed as error:
            return f"llama.cpp fails on ordinary text: {error}."
        first = max(_common_start(expected, actual) - 1, 0)
        theirs, ours = (_listed(ids, first) for ids in (expected, actual))
        found = (
            f"for {text[: 2 * _SHOWN_LETTERS]!r}, {self.source.label} gives {theirs}, but {self.target.label} {ours}."
        )
        return "\n".join([found, *self._other_keys()])

    def _shortest(self, pieces: Sequence[str]) -> Sequence[str]:
        """Halve a text for as long as some part of it still shows the difference."""
        while len(pieces) > 1:
            half, quarter = len(pieces) // 2, len(pieces) // 4
            parts = [part for part in (pieces[:half], pieces[half:], pieces[quarter : -quarter or 0]) if part]
            shorter = next((part for part in parts if not self._agree(part)), None)
            if shorter is None:
                break
            pieces = shorter
        return pieces

    def _other_keys(self) -> Iterator[str]:
        """Say where the file's keys differ from those that porter would write for the folder's tokenizer."""
        if not isinstance(self.source, FolderReader) or not isinstance(self.target, ServedReader):
            return
        file, right = self.target.file, None
        with suppress(PorterError):
            right = vocabulary.keys_for(self.source.files, len(self.target.tokens), "")
        if right is None:
            return
        names = ["model", "pre", "add_bos_token", "add_eos_token", "add_space_prefix"]
        names += ["bos_token_id"] if right[f"{PREFIX}add_bos_token"] else []
        has_scores = f"{PREFIX}scores" in right
        implied = {"add_bos_token": has_scores, "add_eos_token": False, "add_space_prefix": has_scores}
        for name, key in ((name, PREFIX + name) for name in names if PREFIX + name in right):
            if file.get(key, implied.get(name)) != right[key]:
                yield f"Its {key} is {_spelled(file.get(key))}, and {_spelled(right[key])} fits {self.source.label}."
        if unmarked := sorted(set(self.source.words()[0]) - set(self.target.words()[0]) - self._unknown_tokens()):
            yield f"Its {PREFIX}token_type does not mark {some(unmarked, 3)} as special."
        if f"{PREFIX}merges" in right and file.get(f"{PREFIX}merges") != right[f"{PREFIX}merges"]:
            yield f"Its {PREFIX}merges are not those of {self.source.label}."
        if has_scores and len(set(file.get(f"{PREFIX}scores", ()))) < len(set(right[f"{PREFIX}scores"])) / 2:
            yield f"Its {PREFIX}scores do not rank the pieces."

    def _unknown_tokens(self) -> set[str]:
        return {self.source.special_tokens().get("unk_token", "<unk>")}

    def _of_stops(self) -> str | None:
        theirs, ours = self.source.stops, self.target.stops
        if not theirs or (ours and ours[0] in theirs):
            return None
        found = f"{self.target.tokens[ours[0]]!r} ({ours[0]})" if ours else "no token"
        wanted = f"{self.source.tokens.get(theirs[0])!r} ({theirs[0]})"
        return (
            f"the source ends a text with {wanted}, but {self.target.label} with {found}, so it stops in other places."
        )

    def _of_chats(self) -> str | None:
        if DEFAULT_TEMPLATE not in self.source.templates:
            if self.target.templates:
                self.notes.append(
                    f"{self.target.label} has a chat template, and the source has none to compare it with."
                )
            return None
        has_template = DEFAULT_TEMPLATE in self.target.templates
        is_same = has_template and self.target.templates[DEFAULT_TEMPLATE] == self.source.templates[DEFAULT_TEMPLATE]
        why = "Both have the same chat template." if is_same else "Their chat templates differ."
        why = why if has_template else f"{self.target.label} has no chat template."
        for chat in _CHATS:
            try:
                expected = list(self.source.prompts(chat))
            except RunFailed:
                continue  # some templates take no system message
            try:
                actual = list(self.target.prompts(chat))
            except RunFailed as error:
                return f"{self.target.label} refuses a chat of {_roles(chat)} that the source takes: {error}. {why}"
            if set(expected).isdisjoint(actual):
                return f"for a chat of {_roles(chat)}, {self._contrast(expected[0], actual[0])} {why}"
        return None

    def _of_templates(self) -> str | None:
        """llama.cpp has its own ways with tools, so for those both templates are rendered by transformers."""
        for name, theirs in self.source.templates.items():
            key = vocabulary.template_key(name)
            ours = next(
                (text for other, text in self.target.templates.items() if vocabulary.template_key(other) == key), None
            )
            if ours is None and name != DEFAULT_TEMPLATE:
                return f"{self.target.label} lacks the source's chat template {name!r}."
            for chat, variables in _FURTHER_USES if ours not in (None, theirs) else ():
                expected, actual = (self._if_it_renders(text, chat, variables) for text in (theirs, str(ours)))
                if expected is not None and expected != actual:
                    use = f"a chat of {_roles(chat)}" + "".join(f", with {variable}" for variable in variables)
                    return f"for {use}, {self._contrast(expected, actual or '')} Their chat templates differ."
        return None

    def _if_it_renders(self, template: str, chat: Chat, variables: Mapping[str, Any]) -> str | None:
        special = self.source.special_tokens()
        with suppress(RunFailed):
            return rendered(template, chat, {**special, **variables}).removeprefix(special.get("bos_token", ""))
        return None

    def _contrast(self, expected: str, actual: str) -> str:
        start = max(_common_start(expected, actual) - _SHOWN_LETTERS // 2, 0)
        theirs, ours = (text[start : start + 2 * _SHOWN_LETTERS] for text in (expected, actual))
        return f"the source's prompt has {theirs!r} where that of {self.target.label} has {ours!r}."


def _in_groups(pieces: list[str]) -> Iterator[list[str]]:
    return (pieces[start : start + _WORDS_AT_ONCE] for start in range(0, len(pieces), _WORDS_AT_ONCE))


def _is_established(letter: str) -> bool:
    """Libraries differ on control characters, and on those that Unicode added lately."""
    return letter in "\t\n\r " or (
        unicodedata.ucd_3_2_0.category(letter)[0] not in "CZ" and letter not in f"\ufffd{SPACE}"
    )


def _common_start(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = zip(first, second, strict=False)
    return next((place for place, (one, other) in enumerate(pairs) if one != other), min(len(first), len(second)))


def _listed(ids: Sequence[int], first: int) -> str:
    shown = [str(number) for number in ids[first : first + _SHOWN_IDS]]
    return f"[{', '.join(['…'] * bool(first) + shown + ['…'] * (len(ids) > first + _SHOWN_IDS))}]"


def _spelled(value: object) -> str:
    return "missing" if value is None else str(value).lower()


def _roles(chat: Chat) -> str:
    return ", ".join(message["role"] for message in chat)

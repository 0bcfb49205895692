"""After a dead end, find the commands that take what the user named."""

import itertools
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from porter.catalogue import hub, models
from porter.catalogue.registry import Registry
from porter.frameworks.onnx.flavour import is_asked_for
from porter.support.errors import PorterError, typed

#: The flags whose value is a file, but no model.
_NO_MODEL = ("-o", "--output", "--input", "--target-input", "--reference", "--report", "--weights", "--plugin-file")
_OF_ONNX = ("onnx", "export")
_FACTORY = "model.py:load"
_WITH_PLUGIN = "If `porter list` has the architecture"
_WITH_FACTORY = "With a function that builds the model and loads its weights"


class _Holding(Enum):
    FACTORY = auto()
    #: A folder of timm or transformers.
    LIBRARY = auto()
    ONNX = auto()
    #: A whole model of Keras, TensorFlow or Lite.
    SAVED = auto()
    GGUF = auto()
    WEIGHTS = auto()


class _Named(NamedTuple):
    word: str
    holding: _Holding


def _holding(registry: Registry, word: str) -> _Holding | None:
    path = Path(word).expanduser()
    if not word.startswith(hub.SCHEME) and not path.exists():
        return _Holding.FACTORY if ":" in word and models.is_factory(word) else None
    if by_ending := {".onnx": _Holding.ONNX, ".gguf": _Holding.GGUF}.get(path.suffix.lower()):
        return by_ending
    if word.startswith(hub.SCHEME):
        return _Holding.LIBRARY
    if framework := models.framework_that_opens(registry, path):
        return _Holding.SAVED if framework.exports_with is None else _Holding.LIBRARY
    return None if path.suffix == ".py" else _Holding.WEIGHTS


class _Wish:
    """What a command line shows of the user's aim."""

    def __init__(self, arguments: Sequence[str]) -> None:
        words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
        after = dict(itertools.pairwise(words))
        self._inputs = after.get("--input")
        out = after.get("-o") or after.get("--output") or (words[2] if words[0] == "convert" and words[2:] else "")
        ending = Path(out).suffix.lower()
        self._onnx_file = out if ending == ".onnx" and "edit" not in words[:2] else "model.onnx"
        self._wants_onnx = ending == ".onnx" or is_asked_for(after.get("--to")) or words[0] in _OF_ONNX
        self._wants_gguf = ending == ".gguf" or after.get("--to") == "gguf"
        registry = Registry()
        own = [word for flag, word in itertools.pairwise(words) if flag not in _NO_MODEL and word != out]
        self._named = [_Named(word, holding) for word in own if (holding := _holding(registry, word))]
        # `verify` takes the port first, and `compare` the source.
        self._named.sort(key=lambda named: named.word != after.get("--against"))

    def _input(self) -> tuple[str, str]:
        return "--input", self._inputs or "X.npy"

    def _export(self, model: str, *, needs_input: bool = True) -> str:
        flags = self._input() if needs_input or self._inputs else ()
        return typed("onnx", "export", model, *flags, "-o", self._onnx_file)

    def _for_two(self, source: _Named, target: _Named) -> Iterator[tuple[str, str]]:
        if _Holding.GGUF in (source.holding, target.holding):
            other, gguf = (source, target) if target.holding is _Holding.GGUF else (target, source)
            yield "To prove a GGUF file", typed("verify", "auto", gguf.word, "--against", other.word)
            return
        sides = [_FACTORY if named.holding is _Holding.WEIGHTS else named.word for named in (source, target)]
        if _FACTORY not in sides:
            yield "To compare two models", typed("compare", *sides, *self._input())
            return
        if _Holding.FACTORY not in (source.holding, target.holding):
            yield _WITH_PLUGIN, typed("verify", "auto", target.word, "--against", source.word)
        if len(set(sides)) > 1:
            yield (
                _WITH_FACTORY,
                typed("compare", *sides, *self._input()),
            )

    def _for_one(self, word: str, holding: _Holding) -> Iterator[tuple[str, str]]:
        to = ("--to", "onnx") if self._wants_onnx else ("--to", "gguf") if self._wants_gguf else ()
        if holding is _Holding.ONNX and self._wants_onnx:
            yield "To change an ONNX file", typed("onnx", "edit", word, "-o", "edited.onnx", "--batch", "N")
        elif holding in (_Holding.ONNX, _Holding.SAVED):
            yield "To write it as a PyTorch class", typed("translate", word, "-o", "model.pt")
            if self._wants_onnx:
                yield "And then, to export that", self._export("model_pt.py:load")
        elif holding in (_Holding.FACTORY, _Holding.LIBRARY) and not self._wants_gguf:
            yield "To export a torch model", self._export(word, needs_input=holding is _Holding.FACTORY)
        else:
            yield _WITH_PLUGIN, typed("port", "auto", word, *to)
        if holding is _Holding.GGUF:
            yield "To prove it", typed("verify", "auto", word, "--against", "SOURCE")
        elif holding is _Holding.WEIGHTS and not self._wants_gguf:
            command = self._export(_FACTORY) if to else typed("compare", _FACTORY, "TARGET", *self._input())
            yield _WITH_FACTORY, command
        elif not to:
            yield "To check a port of it", typed("compare", word, "TARGET", *self._input())

    def commands(self) -> Iterator[tuple[str, str]]:
        """Each with the clause that says when it serves."""
        if len(self._named) > 1:
            yield from self._for_two(*self._named[:2])
        elif self._named:
            yield from self._for_one(*self._named[0])


def after(arguments: Sequence[str]) -> str:
    """The lines to add to an error. They never repeat the command that has just failed."""
    try:
        commands = list(_Wish(arguments).commands()) if arguments else []
    except (PorterError, OSError):
        return ""
    if arguments[1:2] == ["auto"]:
        commands = [
            (purpose, command) for purpose, command in commands if not command.startswith(typed(*arguments[:2]))
        ]
    return "".join(f"\n{purpose}, run:\n  {command}" for purpose, command in commands)

"""A pickle parser that imports nothing and calls nothing.

Where Python would look up a class, this gives a `Global`; where it would make a call, an `Instance`.
Long strings stay in the file as `Blob`s, which keeps pickled arrays lazy.
"""

import codecs
import pickletools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from porter.formats.faults import MAX_VALUES, Damaged, OverLimit, Truncated, Unsupported, check_header_size, most_parsed
from porter.formats.spans import Span

_LAZY_BYTES = 1024


@dataclass(frozen=True, slots=True)
class Global:
    name: str


@dataclass(eq=False, slots=True, repr=False)
class Instance:
    maker: Any
    args: Any
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)


@dataclass(eq=False, slots=True, repr=False)
class Persistent:
    """A reference to something that the container holds outside the pickle."""

    key: Any


@dataclass(eq=False, slots=True)
class Blob:
    """A string left in the file. `kind` is "bytes", "text" (UTF-8) or "python2" (either)."""

    span: Span
    kind: str

    def value(self) -> str | bytes:
        check_header_size(self.span.size, "a string")
        return _decode(self.span.read().tobytes(), self.kind)


class Python2Text(str):
    """A Python 2 `str`, which was text or an array's bytes."""

    raw: bytes


def _decode(raw: bytes, kind: str) -> str | bytes:
    if kind == "bytes":
        return raw
    if kind == "text":
        return raw.decode("utf-8", "surrogatepass")
    try:
        text = Python2Text(raw.decode())
    except UnicodeDecodeError:
        text = Python2Text(raw.decode("latin-1"))
    text.raw = raw
    return text


DICT = Global("builtins.dict")
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
# opcode: bytes in its length, kind
_STRINGS = {
    "SHORT_BINSTRING": (1, "python2"), "BINSTRING": (4, "python2"),
    "SHORT_BINBYTES": (1, "bytes"), "BINBYTES": (4, "bytes"), "BINBYTES8": (8, "bytes"),
    "BYTEARRAY8": (8, "bytes"),
    "SHORT_BINUNICODE": (1, "text"), "BINUNICODE": (4, "text"), "BINUNICODE8": (8, "text"),
}  # fmt: skip
_LITERALS = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT", "UNICODE"}
_CONSTANTS: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None, "NEWTRUE": lambda: True, "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple, "EMPTY_LIST": list, "EMPTY_SET": list,
    # Keys are hashed only once they are known to be small.
    "EMPTY_DICT": lambda: Instance(DICT, ()),
}  # fmt: skip


class Parser:
    """Reads the pickles that follow one another in a span."""

    def __init__(self, span: Span) -> None:
        self._most = min(10 * MAX_VALUES, most_parsed(span.file.size))
        self.span = span.plain()
        self._end = self.span.offset + self.span.size
        self.position = 0
        #: Every persistent reference met so far.
        self.references: list[Persistent] = []
        #: What the pickles built and then put aside, such as the call that gives an object its state.
        self.dropped: list[Any] = []

    def parse(self) -> Any:
        with self.span.file.open() as self._file:
            self._file.seek(self.span.offset + self.position)
            value = self._run()
            if self._file.tell() > self._end:
                raise Truncated("a pickle ends early")
            self.position = self._file.tell() - self.span.offset
        return value

    def _run(self) -> Any:
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}
        for _ in range(self._most):
            code = self._file.read(1)
            if code not in _OPCODES:
                raise Damaged("a pickle holds an unknown instruction") if code else Truncated("a pickle ends early")
            name, argument = _OPCODES[code].name, self._argument(_OPCODES[code])
            if name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in _STRINGS or name in _LITERALS or name in ("STRING", "LONG4"):
                stack.append(argument)
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[argument])
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name]())
            elif name == "MARK":
                marks.append(len(stack))
            elif name == "STOP":
                return stack.pop()
            elif name == "POP" and marks and marks[-1] == len(stack):
                marks.pop()
            elif name in _MARKED:
                start = marks.pop()
                values = stack[start:]
                del stack[start:]
                if name == "POP_MARK":
                    self.dropped += values
                _MARKED[name](stack, values, argument)
            else:
                self._apply(name, argument, stack)
        raise OverLimit(f"a pickle has more than {self._most:,} instructions")

    def _argument(self, opcode: pickletools.OpcodeInfo) -> Any:
        if opcode.arg is None:
            return None
        if opcode.name in _STRINGS or opcode.name == "LONG4":
            width, kind = _STRINGS.get(opcode.name, (4, "integer"))
            size, start = int.from_bytes(self._file.read(width), "little"), self._file.tell()
            if start + size > self._end:
                raise Truncated("a pickled value runs past the end of the file")
            if kind == "integer":
                check_header_size(size, "an integer")
                return int.from_bytes(self._file.read(size), "little", signed=True)
            if size < _LAZY_BYTES:
                return _decode(self._file.read(size), kind)
            self._file.seek(size, 1)
            return Blob(Span(self.span.file, start, size), kind)
        try:
            if opcode.name == "STRING":
                with warnings.catch_warnings(action="ignore"):  # about unknown escapes, in a damaged file
                    return _decode(codecs.escape_decode(self._line()[1:-1])[0], "python2")  # type: ignore[arg-type,unused-ignore]
            if opcode.name == "PERSID":
                return self._line().decode()
            if opcode.name in ("GLOBAL", "INST"):
                return Global(f"{self._line().decode()}.{self._line().decode()}")
            return opcode.arg.reader(self._file)
        except ValueError:
            if self._file.tell() >= self._end:
                raise Truncated("a pickle ends early") from None
            raise

    def _line(self) -> bytes:
        line = self._file.readline()
        if not line.endswith(b"\n"):
            raise Truncated("a pickle ends early")
        return line[:-1]

    def _apply(self, name: str, argument: Any, stack: list[Any]) -> None:
        def take(count: int) -> list[Any]:
            return [stack.pop() for _ in range(count)][::-1]

        match name:
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(int(name[-1]))))
            case "REDUCE" | "NEWOBJ":
                stack.append(Instance(*take(2)))
            case "NEWOBJ_EX":
                maker, arguments, keywords = take(3)
                stack.append(Instance(maker, (*arguments, keywords)))
            case "BINPERSID" | "PERSID":
                self.references.append(Persistent(stack.pop() if argument is None else argument))
                stack.append(self.references[-1])
            case "GLOBAL":
                stack.append(argument)
            case "STACK_GLOBAL":
                stack.append(Global(".".join(take(2))))
            case "BUILD":
                state = stack.pop()
                if stack[-1].state is not None:
                    self.dropped.append(stack[-1].state)
                stack[-1].state = state
            case "APPEND":
                _extend(stack, take(1), None)
            case "SETITEM":
                _update(stack, take(2), None)
            case "POP":
                self.dropped.append(stack.pop())
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case _:
                raise Unsupported(f"its pickle needs data from outside the file ({name})")


def _extend(stack: list[Any], values: list[Any], _: Any) -> None:
    (stack[-1] if isinstance(stack[-1], list) else stack[-1].items).extend(values)


def _update(stack: list[Any], values: list[Any], _: Any) -> None:
    stack[-1].pairs.extend(zip(values[::2], values[1::2], strict=True))


def _new_dict(stack: list[Any], values: list[Any], _: Any) -> None:
    stack.append(Instance(DICT, ()))
    _update(stack, values, None)


# The instructions that take everything above the last mark.
_MARKED: dict[str, Callable[[list[Any], list[Any], Any], None]] = {
    "TUPLE": lambda stack, values, _: stack.append(tuple(values)),
    "LIST": lambda stack, values, _: stack.append(values),
    "FROZENSET": lambda stack, values, _: stack.append(values),
    "INST": lambda stack, values, maker: stack.append(Instance(maker, tuple(values))),
    "OBJ": lambda stack, values, _: stack.append(Instance(values[0], tuple(values[1:]))),
    "POP_MARK": lambda stack, values, _: None,
    "APPENDS": _extend,
    "ADDITEMS": _extend,
    "SETITEMS": _update,
    "DICT": _new_dict,
}

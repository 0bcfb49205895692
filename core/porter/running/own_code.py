"""Read a model's Python code while it runs: the lengths that it holds, and the parts of it that stay idle."""

import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

from porter.running.survey import Limit, Survey

_LIMIT_NAME = re.compile(
    r"(?i).*(window|chunk|block_size|context|n_ctx|n_positions|seq(uence)?_len|max_?\w*(len|pos|seq|dist|frames|steps)).*"
)
# These name a setting of training or of generation, or a number of layers.
_NO_LIMIT_NAME = re.compile(r"(?i).*(layers|pattern|dim|width)|max_length")
_SPECIAL_ID_NAME = re.compile(r"(bos|eos|sep|cls|mask|unk)_token_id")
_PADDING_ID_NAME = re.compile(r"pad(ding)?_(token_)?(id|idx|index)")
#: Methods and parameters that are no path through the model at inference.
_HOUSEKEEPING = re.compile(
    r"_.*|(reset|init|get|set|load|save|from|to|tie|compute|build|extra|train|test|output|return)(_.*)?"
    r"|labels|use_cache|logits_to_keep|cache_position|training"
)
_FRAMEWORKS = re.compile(rf"{re.escape(os.sep)}(torch|tensorflow|(tf_)?keras|numpy|onnx\w*|jax\w*){re.escape(os.sep)}")
_PORTER = f"{Path(__file__).parents[1]}{os.sep}"
_SHORTEST, _LONGEST = 8, 1 << 24


@cache
def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


@cache
def is_model_code(file: str) -> bool:
    if _is_installed(file):
        return not _FRAMEWORKS.search(file) and not file.startswith(_PORTER)
    return not file.startswith((_PORTER, "<frozen", sysconfig.get_path("stdlib")))


class CodeReader:
    """In a library, only a setting's name can make it a limit. In the user's code, any round number may be one."""

    def __init__(self) -> None:
        self._found = Survey()
        self._called: set[CodeType] = set()
        self._owners: dict[int, object] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    def _on_call(self, frame: FrameType, *_: object) -> None:
        code = frame.f_code
        if not is_model_code(code.co_filename):
            return
        is_users = not _is_installed(code.co_filename)
        if code not in self._called:
            self._called.add(code)
            if is_users:
                used_globals = {name: frame.f_globals.get(name) for name in code.co_names}
                self._read({**used_globals, **frame.f_locals}, is_users=True)
                self._read({f"{place}": value for place, value in enumerate(code.co_consts)}, is_users=True)
        if code.co_argcount and (is_users or code.co_name in ("forward", "call")):
            owner = frame.f_locals.get(code.co_varnames[0])
            if id(owner) not in self._owners and hasattr(owner, "__dict__") and callable(owner):
                self._owners[id(owner)] = owner
                self._read({**_class_attributes(owner), **vars(owner)}, is_users=is_users)

    def _read(self, settings: Mapping[str, object], *, is_users: bool) -> None:
        for name, value in settings.items():
            if type(value) is int:
                self._read_number(name, value, is_users=is_users)
            elif name == "config" and id(value) not in self._owners and hasattr(value, "__dict__"):
                self._owners[id(value)] = value
                self._read(vars(value), is_users=False)
            elif name.startswith("rope_") and isinstance(value, dict):
                self._read(value, is_users=False)

    def _read_number(self, name: str, value: int, *, is_users: bool) -> None:
        if _PADDING_ID_NAME.fullmatch(name):
            self._found.padding_id = value
        if _SPECIAL_ID_NAME.fullmatch(name):
            self._found.special_ids.add(value)
        elif limit := named_limit(name, value):
            self._found.limits.add(limit)
        elif is_users and _SHORTEST <= abs(value) <= _LONGEST and (value % 32 == 0 or value % 50 == 0):
            self._found.limits.add(Limit(abs(value)))

    def add_to(self, survey: Survey) -> None:
        survey.limits |= self._found.limits
        survey.special_ids |= self._found.special_ids
        survey.padding_id = self._found.padding_id
        for kind in {type(owner) for owner in self._owners.values() if callable(owner)}:
            survey.idle_methods |= set(self._idle_methods(kind))

    def _idle_methods(self, kind: type) -> Iterator[str]:
        for name in {name for base in _users_classes(kind) for name in vars(base)}:
            method = inspect.getattr_static(kind, name)
            is_path = inspect.isfunction(method) and not _HOUSEKEEPING.fullmatch(name)
            if is_path and getattr(inspect.unwrap(method), "__code__", None) not in self._called:
                yield f"{kind.__name__}.{name}"


def named_limit(name: str, value: object) -> Limit | None:
    """The limit that a setting holds, if its name says that it is one."""
    is_limit = _LIMIT_NAME.fullmatch(name) and not _NO_LIMIT_NAME.fullmatch(name)
    return Limit(value, name) if is_limit and type(value) is int and _SHORTEST <= value <= _LONGEST else None


def _users_classes(kind: type) -> list[type]:
    files = {base: getattr(sys.modules.get(base.__module__), "__file__", None) or "" for base in kind.__mro__[:-1]}
    return [base for base, file in files.items() if is_model_code(file) and not _is_installed(file)]


def _class_attributes(owner: object) -> dict[str, object]:
    return {name: value for base in reversed(_users_classes(type(owner))) for name, value in vars(base).items()}


def parameters_of(function: Callable[..., object], given: Mapping[str, object] | int) -> dict[str, bool]:
    """Each parameter that bears on inference, with whether a call leaves it out. `given` is by name, or a count."""
    try:
        every = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return {}
    if isinstance(given, Mapping) and not given.keys() <= {parameter.name for parameter in every}:
        given = len(given)
    found = {}
    for position, parameter in enumerate(every):
        is_given = parameter.name in given if isinstance(given, Mapping) else position < given
        is_optional = parameter.default is not parameter.empty
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_named and (is_given or not _HOUSEKEEPING.fullmatch(parameter.name)):
            found[parameter.name] = is_optional and not is_given
    return found

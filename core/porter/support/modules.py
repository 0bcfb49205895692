"""Import the code that users name: plugin files, loaders and `MODULE:FACTORY`."""

import importlib
import itertools
import os
import pickle
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from porter.support import reads
from porter.support.errors import PorterError

#: What the names of modules that `execute` ran begin with.
EXECUTED = "_porter_"
_numbers = itertools.count()
T = TypeVar("T")


def execute(path: Path, name: str = "") -> ModuleType:
    """Run a file as a module of its own, leaving no bytecode beside it."""
    module = ModuleType(name or f"{EXECUTED}{os.getpid()}_{next(_numbers)}_{path.stem.replace('.', '_')}")
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), module.__file__, "exec"), module.__dict__)
    return module


class Parcel(Generic[T]):
    """An object for another process, even if its class comes from a file that was run and not imported."""

    def __init__(self, content: T) -> None:
        self._module = type(content).__module__
        self._file = sys.modules[self._module].__file__
        self._pickled = pickle.dumps(content)

    def unpack(self) -> T:
        if self._module.startswith(EXECUTED) and self._file:
            execute(Path(self._file), self._module)
        content: T = pickle.loads(self._pickled)
        return content


#: How `MODULE:FACTORY` is written.
FACTORY = re.compile(r".+:[^\W\d][\w.]*")


def failure(error: BaseException) -> str:
    """An error in someone else's code, and where it arose, in one line."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames[1:] if not any(part in frame.filename for part in ("-packages", "<", __file__))]
    where = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}{where}"


def import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise PorterError(f"{path} does not exist. Give the path of a .py file.")
    try:
        with reads.watching():
            return execute(path)
    except (Exception, SystemExit) as error:
        raise PorterError(f"importing {path} failed with {failure(error)}") from error


def split_factory(factory: str) -> tuple[str, str]:
    where, _, name = factory.rpartition(":")
    if not where or not name.replace(".", "_").isidentifier():
        raise PorterError(
            f"{factory!r} is not MODULE:FACTORY. Name a function that builds or loads the model, like models.py:build."
        )
    return where, name


def build_from(factory: str) -> Any:
    """Call `MODULE:FACTORY`."""
    found = object_from(factory)
    with _users_code(factory):
        return found()


def object_from(spelling: str) -> Any:
    """`MODULE:OBJECT`, where the module is importable from the working folder or is a .py path."""
    where, name = split_factory(spelling)
    is_file = where.endswith(".py")
    sys.path.insert(0, str(Path(where).absolute().parent if is_file else Path.cwd()))
    with _users_code(spelling):
        found: Any = import_file(Path(where)) if is_file else importlib.import_module(where)
        for part in name.split("."):
            if not hasattr(found, part):
                raise PorterError(f"{where} has no {name}. Name one of its functions or classes.")
            found = getattr(found, part)
        return found


@contextmanager
def _users_code(spelling: str) -> Iterator[None]:
    try:
        with reads.watching():
            yield
    except PorterError:
        raise
    except (Exception, SystemExit) as error:
        raise PorterError(f"{spelling} failed with {failure(error)}") from error

"""The errors that reach users, and the helpers that word them."""

import difflib
import shlex
from collections.abc import Iterable, Sequence


class PorterError(Exception):
    """Bad input or usage. The message names the file, the cause and the next step."""

    exit_status = 2


class NeedsArguments(PorterError):
    """The same command would work with more arguments. The command line shows it whole, ready to paste."""

    def __init__(self, reason: str, arguments: Sequence[str], command: Sequence[str] = ()) -> None:
        """`reason` ends in a clause that ", run:" completes. `command` is the user's, as far as it is known."""
        super().__init__(reason, arguments, command)
        self.reason, self.arguments, self.command = reason, arguments, command

    def __str__(self) -> str:
        return self.after(self.command)

    def after(self, command: Sequence[str]) -> str:
        return f"{self.reason}, {'run' if command else 'add'}:\n  {shlex.join([*command, *self.arguments])}"


class WrongCommand(PorterError):
    """What the user named is not for this command. The command line adds the commands that take it."""


class WorkerError(PorterError):
    """A worker process crashed, or the model code in it failed."""

    exit_status = 3


class ModelFailed(WorkerError):
    """The model's code raised an error. The worker lives on."""


class BugInWorker(Exception):
    """porter's own code failed in a worker. It is no PorterError, so that nothing takes it for bad input."""


class PluginError(PorterError):
    """What a plugin declares does not fit its own models. That says nothing about the weights."""


class WeightsChanged(PorterError):
    """A zoo entry's source no longer has the hash that was stored."""


class Interrupted(PorterError):
    exit_status = 130


def typed(*words: object) -> str:
    """Write a porter command so that it can be pasted into a shell, whatever its paths contain."""
    return shlex.join(["porter", *map(str, words)])


def nearest(name: str, known: Iterable[str], count: int = 3) -> list[str]:
    return difflib.get_close_matches(name, list(known), count, cutoff=0.5)


def unknown(what: str, name: str, known: Iterable[str]) -> PorterError:
    """Say that there is no such name, and what to choose instead."""
    choices = list(known)
    close = nearest(name, choices)
    message = f"unknown {what} {name!r}."
    if close:
        message += f" Did you mean {' or '.join(close)}?"
    if choices and (len(choices) <= 12 or not close):
        message += f" Choose from: {some(choices, 12)}"
    return PorterError(message)


def some(names: Sequence[str], most: int = 5) -> str:
    """A list short enough for one line."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest

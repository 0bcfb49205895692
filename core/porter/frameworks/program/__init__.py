"""Any other runtime, as a program that porter starts or as the dump that it left."""

import math
import shlex
from dataclasses import dataclass

from porter.declare.conventions import Conventions
from porter.formats.dumps import Dump
from porter.frameworks.framework import Framework
from porter.running.runner import Runner
from porter.support.errors import PorterError

CONVENTIONS = Conventions("program", either_order=True, shows_layers=False, gives_dumps=True)
PREFIX = "run:"
INPUT, OUTPUT = "{input}", "{output}"
USUAL_TIMEOUT = 120.0


@dataclass(frozen=True)
class Program:
    words: tuple[str, ...]
    #: The seconds that one run may take.
    timeout: float = USUAL_TIMEOUT

    @classmethod
    def parsed(cls, name: str, timeout: float | None) -> "Program":
        """`name` is the command after its prefix, with a shell's quotes."""
        try:
            words = tuple(shlex.split(name.removeprefix(PREFIX)))
        except ValueError as error:
            raise PorterError(f"cannot split {name!r} into words: {str(error).lower()}. Check its quotes.") from None
        if missing := [folder for folder in (INPUT, OUTPUT) if not any(folder in word for word in words)]:
            raise PorterError(
                f"{name!r} does not pass {' or '.join(missing)} to the program. porter replaces them with the folders "
                f"of the inputs and of the dump. Write it in quotes, as '{PREFIX}./engine {INPUT} {OUTPUT}'."
            )
        if timeout is not None and not 0 < timeout < math.inf:
            raise PorterError(f"the timeout must be a number of seconds above 0, such as 600, not {timeout}.")
        return cls(words, timeout or USUAL_TIMEOUT)


class OtherRuntime(Framework):
    conventions = CONVENTIONS
    writes_weights = None

    def owns(self, model: object) -> bool:
        return isinstance(model, Program | Dump)

    def runner(self, model: Program | Dump) -> Runner:
        from porter.frameworks.program.runner import DumpRunner, ProgramRunner

        return DumpRunner(model) if isinstance(model, Dump) else ProgramRunner(model)

    def runner_with_weights(self, model: object) -> None:
        return None

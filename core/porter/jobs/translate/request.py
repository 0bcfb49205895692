"""What the user asks of a translation."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from porter.catalogue import files
from porter.declare.inputs.reading import require_path
from porter.frameworks.framework import Opening
from porter.network.steps import Network
from porter.support import requirements
from porter.support.errors import PorterError, WrongCommand

_ENDINGS = (".pt", ".pth")


@dataclass(frozen=True)
class TranslateRequest:
    source: object
    out: Path
    opening: Opening = field(default_factory=Opening)
    #: By name, the user's own function or class, or MODULE:OBJECT.
    layers: Mapping[str, object] = field(default_factory=dict)
    keep_layout: bool = False
    #: Whether to leave out the softmax in which the model ends.
    logits: bool = False
    inputs: object = None
    reference: files.PathLike | None = None
    tolerance: float | None = None
    verify: bool = True
    force: bool = False
    #: It multiplies the work of the hunt. With 0, only the given inputs are tried.
    budget: float = 1
    #: Changes each reading of the model before it is written.
    rewrite: Callable[[Network], Network] | None = None
    #: What the user would type after `porter`, and before the source.
    command: tuple[str, ...] = ("translate",)

    @property
    def label(self) -> str:
        return os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else type(self.source).__name__

    def check(self) -> None:
        """Refuse what can be refused before any framework starts."""
        if self.out.suffix not in _ENDINGS:
            raise WrongCommand(f"cannot write {self.out}. End its name in {' or '.join(_ENDINGS)}.")
        if not self.verify and (self.reference or self.tolerance is not None):
            raise PorterError(
                "--no-verify skips the proof, so --reference and --tolerance would do nothing. Choose one."
            )
        for path in paths_among(self.inputs):
            require_path(path)
        if self.verify:
            requirements.require({"torch": "torch"}, "proving a translation", "Or skip the proof with --no-verify.")


def paths_among(*given: object) -> list[Path]:
    return [Path(item).expanduser() for item in given if isinstance(item, str | os.PathLike)]

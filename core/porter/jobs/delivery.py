"""How every command hands over its files: written to a stage, proven there, and only then moved into place."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from porter.catalogue import record as records
from porter.formats import sink
from porter.frameworks.compose import loader_name
from porter.support import hashing, reads, requirements
from porter.support.errors import PorterError
from porter.support.staging import Stage, staged

if TYPE_CHECKING:
    from porter.verdict.report import Cause, Report


class Output:
    """One file that a command writes. Subclasses add the files that go with it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def files(self) -> list[Path]:
        """The files that it is sure to write. They are checked before any work starts."""
        return [self.path]

    def is_from_earlier_run(self, path: Path) -> bool:
        """Whether porter wrote this file for the same job and nobody changed it since, so that it needs no --force."""
        return False

    def leftovers(self) -> list[Path]:
        """The files of an earlier output that this one replaces, and that must not stay beside it."""
        return []

    def check_surroundings(self) -> None:
        """Refuse a place at which files that would stay change what the output is, or it changes what they are."""


class ModelOutput(Output):
    """A model's weights, the loader that builds it, and the record of how they were made."""

    #: False for a file that its runtime loads by itself.
    has_loader = True

    def __init__(self, path: Path, format_name: str, source_hash: Callable[[], str]) -> None:
        """`source_hash` gives an empty text for a source that is not in a file."""
        super().__init__(path)
        self.format = format_name
        self.source_hash = source_hash
        self.loader = path.with_name(loader_name(path))
        self.record = path.with_name(path.name + records.SUFFIX)

    def files(self) -> list[Path]:
        return [self.loader, self.record, self.path] if self.has_loader else [self.record, self.path]

    @cached_property
    def _earlier_record(self) -> records.Record | None:
        try:
            return records.read(self.record)
        except PorterError:
            return None

    def is_from_earlier_run(self, path: Path) -> bool:
        earlier = self._earlier_record
        return earlier is not None and self.has_same_source() and earlier.vouches_for(path)

    def has_same_source(self) -> bool:
        """Whether the output that this one replaces was made from the same weights."""
        earlier = self._earlier_record
        return earlier is not None and bool(earlier.source_hash) and earlier.source_hash == self.source_hash()

    def leftovers(self) -> list[Path]:
        earlier = self._earlier_record
        if earlier is None:
            return []
        listed = [
            self.path.parent / name for name in earlier.files if ".." not in name and not Path(name).is_absolute()
        ]
        return [path for path in listed if path.is_file() and earlier.vouches_for(path)]


@dataclass(repr=False)
class JobResult:
    """What a job gives back besides its report. It is shown as that report is."""

    report: "Report"
    #: None if nothing was written.
    output: Path | None = field(default=None, kw_only=True)

    @property
    def passed(self) -> bool | None:
        return self.report.passed

    def __bool__(self) -> bool:
        return self.passed is not False

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


@dataclass(repr=False)
class Outcome(JobResult):
    """What a command that hands over a model gives back. The paths are None if nothing was written."""

    loader: Path | None = field(default=None, kw_only=True)
    record: Path | None = field(default=None, kw_only=True)
    #: What was done to fit the target.
    adaptations: list[str] = field(default_factory=list, kw_only=True)

    @property
    def first_divergence(self) -> str | None:
        return self.report.first_divergence

    @property
    def cause(self) -> "Cause | None":
        return self.report.cause

    @property
    def needs_patch(self) -> bool | None:
        return False

    def to_json(self) -> dict[str, Any]:
        paths = {"output": self.output, "loader": self.loader, "record": self.record}
        return {
            **{key: path and str(path) for key, path in paths.items()},
            "needs_patch": self.needs_patch,
            "adaptations": self.adaptations,
            **self.report.to_json(),
        }


Result = TypeVar("Result", bound=Outcome)


@dataclass(frozen=True)
class Provenance:
    """What a record says about the source and the libraries, besides what the outcome itself says."""

    #: The modules whose versions are recorded.
    libraries: Sequence[str]
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: The source's settings that nothing stated or confirmed.
    assumed: Sequence[str] = ()
    trimmed: bool = False


@contextmanager
def delivery(output: Output, *, will_read: Iterable[Path] = (), force: bool) -> Iterator[Stage]:
    """Give a stage for the output, once it is clear that the output replaces nothing that it should not.

    What the command has read, and what it `will_read`, is never replaced or removed, even with `force`.
    """

    def may_replace(path: Path) -> bool:
        return force or output.is_from_earlier_run(path)

    with reads.command():
        for path in will_read:
            reads.add_with_parts(path)
        output.check_surroundings()
        with staged(output.path, may_replace=may_replace) as stage:
            for path in dict.fromkeys([*output.files(), *filter(Path.is_file, output.leftovers())]):
                stage.check(path.relative_to(stage.destination))
            yield stage


def hand_over(output: Output, stage: Stage) -> list[Path]:
    return stage.commit(dict.fromkeys(output.leftovers()))


def deliver_model(
    output: ModelOutput,
    write_and_prove: Callable[[Stage], tuple[Result, Provenance]],
    *,
    will_read: Iterable[Path],
    force: bool,
) -> Result:
    """Have a model written and proven on a stage. Unless its proof fails, add the record and move it into place."""
    with delivery(output, will_read=will_read, force=force) as stage, ThreadPoolExecutor(1) as background:
        source_hash = background.submit(output.source_hash)
        digests: dict[Path, str] = {}
        with sink.hashing_into(digests):
            outcome, provenance = write_and_prove(stage)
        source_hash.result()
        if outcome.passed is False:
            return outcome
        # The files are hashed while they go to the disk.
        flushed = background.submit(stage.flush)
        hashes = {
            name.as_posix(): digests.get(stage.folder / name) or hashing.of_file(stage.folder / name)
            for name in stage.files()
        }
        flushed.result()
        records.write(stage.folder / output.record.name, _record(output, outcome, provenance, hashes))
        hand_over(output, stage)
        outcome.output, outcome.record = output.path, output.record
        outcome.loader = output.loader if output.has_loader else None
        return outcome


def _record(output: ModelOutput, outcome: Outcome, provenance: Provenance, hashes: dict[str, str]) -> dict[str, object]:
    summary = outcome.to_json()
    return {
        "architecture": summary["architecture"],
        "source": {
            "name": Path(summary["source"]).name,
            "sha256": output.source_hash(),
            "flavour": summary["from"],
            "settings": provenance.settings,
            "assumed": provenance.assumed,
            "untrained": summary["untrained"],
        },
        "target": {
            "flavour": summary["to"],
            "format": output.format,
            "settings": summary["settings"],
            "trimmed": provenance.trimmed,
            "files": hashes,
        },
        "versions": requirements.versions(*provenance.libraries),
        "stock": summary["stock"],
        "adaptations": outcome.adaptations,
        "parity": outcome.report.to_json(),
        "plan": summary["plan"],
    }

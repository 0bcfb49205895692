"""A zoo entry: the file NAME.toml."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import ErrorDetails

from porter.support import toml_files
from porter.support.errors import PorterError, nearest

VERSION = 1
NAME = re.compile(r"[^\W_][\w.+-]{0,99}")
Kind = Literal["path", "hub", "url", "sample"]


def _digest(text: str) -> str:
    digest = text.lower().removeprefix("sha256:").strip()
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise ValueError(f"must be 64 hexadecimal digits, not {text[:80]!r}")
    return digest


def kind_of(source: str) -> Kind:
    scheme = re.match(r"(\w\w+)://|(sample|zoo):", source, re.IGNORECASE)
    if not scheme:
        return "path"
    kinds: dict[str, Kind] = {"hf": "hub", "https": "url", "http": "url", "sample": "sample"}
    kind = kinds.get((scheme[1] or scheme[2]).lower())
    if not kind or (kind == "sample" and not re.fullmatch(r"sample:[0-9]{1,9}", source.lower())):
        raise ValueError(f"must be a path, hf://OWNER/REPO, an https URL or sample:SEED, not {source!r}")
    return kind


def _source(text: str) -> str:
    if kind_of(text) == "path":
        return text
    scheme, colon, rest = text.partition(":")
    return scheme.lower() + colon + rest


_Text = Annotated[str, Field(min_length=1)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, frozen=True)


class ReferenceFields(_Table):
    file: _Text
    #: The libraries that recorded it.
    versions: dict[str, str] = {}


class Baseline(_Table):
    """The hashes from a passing run of a case. After a failure, they show which part has changed."""

    #: Hashes of how the source is run, of the ported tensors, and of how the target is run.
    source: str
    tensors: str
    target: str
    versions: dict[str, str] = {}


class EntryFields(_Table):
    version: int = VERSION
    architecture: _Text
    flavour: _Text | None = Field(None, validation_alias=AliasChoices("flavour", "flavor"))
    source: Annotated[_Text, AfterValidator(_source)]
    sha256: Annotated[str, AfterValidator(_digest)] | None = None
    licence: _Text = Field("unknown", validation_alias=AliasChoices("licence", "license"))
    #: None if nobody has said.
    trained: bool | None = None
    #: False leaves it out of the default run.
    verified: bool = True
    targets: Annotated[list[_Text], Field(min_length=1)] | None = None
    options: dict[str, Any] = {}
    reference: ReferenceFields | None = None
    baselines: dict[str, Baseline] = {}

    @field_validator("targets", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return value.split(",") if isinstance(value, str) else value

    @field_validator("reference", mode="before")
    @classmethod
    def _by_name_alone(cls, value: object) -> object:
        return {"file": value} if isinstance(value, str) else value


@dataclass(frozen=True)
class Entry:
    path: Path
    fields: EntryFields

    def __reduce__(self) -> tuple[Callable[[str, EntryFields], "Entry"], tuple[str, EntryFields]]:
        # A cluster's other machines may not have this kind of Path.
        return _unpickled, (self.path.as_posix(), self.fields)

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def kind(self) -> Kind:
        return kind_of(self.fields.source)

    @property
    def trained(self) -> bool | None:
        return False if self.kind == "sample" else self.fields.trained

    def changed(self, **fields: object) -> "Entry":
        return Entry(self.path, self.fields.model_copy(update=fields))

    def located(self, typed: str) -> Path:
        """Resolve a path relative to the entry's folder. It may use either kind of slash."""
        return self.path.parent / Path(typed.replace("\\", "/")).expanduser()

    def reference_file(self) -> Path:
        if not self.fields.reference:
            raise self.mistake("reference", f"there is none yet. Record it with: porter zoo update {self.name}")
        path = self.located(self.fields.reference.file)
        if not path.is_file():
            raise self.mistake("reference.file", f"{path} does not exist. Restore it, or run: porter zoo update")
        return path

    def mistake(self, field: str, problem: object) -> PorterError:
        return PorterError(f"{self.path}: {field}: {problem}")


def _unpickled(path: str, fields: EntryFields) -> Entry:
    return Entry(Path(path), fields)


def checked(path: Path, document: dict[str, Any]) -> Entry:
    try:
        return Entry(path, EntryFields.model_validate(document))
    except ValidationError as error:
        raise PorterError(f"{path}: " + "; ".join(map(_field_error, error.errors()[:3])) + ".") from None


def _field_error(fault: ErrorDetails) -> str:
    keys = [str(key) for key in fault["loc"]]
    field = ".".join(keys)
    if fault["type"] == "missing":
        return f"{field}: add this field"
    if fault["type"] != "extra_forbidden":
        return f"{field}: {fault['msg'].removeprefix('Value error, ')}"
    if len(keys) > 1 and keys[-1] in EntryFields.model_fields:
        return f"{field}: move this line above the first [table]"
    if close := nearest(keys[-1].lower(), [*EntryFields.model_fields, *ReferenceFields.model_fields], 1):
        return f"{field}: there is no such field (did you mean {close[0]}?)"
    return f"{field}: there is no such field"


def read(path: Path) -> Entry:
    return checked(path, toml_files.parse(path, text_of(path), VERSION))


def text_of(path: Path) -> str:
    return toml_files.with_literal_paths(toml_files.text_of(path), ("source", "file", "reference"))

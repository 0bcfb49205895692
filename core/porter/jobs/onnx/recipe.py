"""Read a recipe: a list of edits in a TOML file."""

import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from porter.catalogue.validation import described
from porter.jobs.onnx.edits import KINDS, Edit
from porter.support import reads, toml_files
from porter.support.errors import PorterError, unknown

VERSION = 1


def parse_edit(entry: Mapping[str, object], where: str) -> Edit:
    kind = str(entry.get("kind", "")).strip().lower().replace("-", "_")
    if not kind:
        raise PorterError(f"{where} has no kind. Add one of: {', '.join(KINDS)}")
    if kind not in KINDS:
        raise PorterError(f"{where}: {unknown('kind', kind, KINDS)}")
    given = {key.replace("-", "_"): value for key, value in entry.items()}
    try:
        return KINDS[kind].model_validate({**given, "kind": kind})
    except ValidationError as error:
        fields = ", ".join(name for name in KINDS[kind].model_fields if name != "kind")
        raise PorterError(
            f"{where} ({kind}): {described(error).removeprefix(': ')}. Its fields are: {fields}"
        ) from None


def read_recipe(path: str | os.PathLike[str]) -> list[Edit]:
    reads.add(Path(path).expanduser())
    document = toml_files.read(Path(path).expanduser(), VERSION)
    advice = 'Start each edit with [[edit]], and give it a kind, such as kind = "rename".'
    if strays := sorted(set(document) - {"version", "edit"}):
        raise PorterError(f"{path} has the unknown key {strays[0]}. {advice}")
    entries = document.get("edit")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise PorterError(f"{path} has no list of edits. {advice}")
    return [parse_edit(entry, f"{path}, edit {number}") for number, entry in enumerate(entries, 1)]

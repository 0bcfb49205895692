"""`porter new`: an installable plugin package."""

import keyword
import re
import string
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from porter.support.errors import PorterError
from porter.support.staging import staged


def checked_name(name: str) -> str:
    """Check that a plugin's name is safe to use in a module name and in generated code."""
    if not re.fullmatch(r"[a-z]([a-z0-9_-]*[a-z0-9])?", name) or keyword.iskeyword(name):
        raise PorterError(f"{name!r} cannot name a plugin. Use lower-case letters, digits and _, such as my_net.")
    return name


def template(file: str, name: str, values: Mapping[str, str] | None = None) -> str:
    text = resources.files("porter.catalogue").joinpath(f"templates/{file}.tmpl").read_text(encoding="utf-8")
    names = {"NAME": checked_name(name), "PACKAGE": f"porter_{name.replace('-', '_')}"}
    return string.Template(text).substitute({**names, **(values or {})})


def package(name: str, code: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the package's files by path. Without `code`, its modules are those of a tiny working model."""
    module = f"porter_{name.replace('-', '_')}"
    code = code or {file: template(file, name) for file in ("__init__.py", "keras_model.py", "torch_model.py")}
    return {
        "pyproject.toml": template("pyproject.toml", name),
        "README.md": template("README.md", name),
        f"tests/test_{module}.py": template("test.py", name),
        **{f"{module}/{file}": text for file, text in code.items()},
    }


def check(folder: Path, name: str, *, force: bool) -> None:
    """Refuse early if the files that every package has could not be written."""
    with staged(folder / "pyproject.toml", may_replace=lambda _: force) as stage:
        for path in package(name, {"__init__.py": ""}):
            stage.check(path)


def write(folder: Path, contents: Mapping[str, str], *, force: bool = False) -> list[Path]:
    with staged(folder / "pyproject.toml", may_replace=lambda _: force) as stage:
        for path, text in contents.items():
            (stage.folder / path).parent.mkdir(exist_ok=True)
            (stage.folder / path).write_text(text, encoding="utf-8")
        return stage.commit()

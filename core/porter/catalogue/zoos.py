"""Find the entries in all zoo folders."""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from porter.catalogue import entry as entries
from porter.catalogue.entry import Entry
from porter.catalogue.registry import Registry
from porter.support import folders
from porter.support.errors import PorterError, unknown

# A zoo may share its folder with a project.
NO_ENTRIES = ("pyproject.toml", "ruff.toml", "tox.toml", "uv.toml")


def writable_folder(registry: Registry) -> Path:
    return registry.zoo or folders.data() / "zoo"


def _folders(registry: Registry) -> Iterator[Path]:
    if registry.zoo:
        if not registry.zoo.is_dir():
            raise PorterError(f"the zoo {registry.zoo} is not a folder. Start one with: porter zoo add --zoo DIR")
        yield registry.zoo
        return
    yield Path(str(resources.files("porter_zoo")))
    for plugin, _, folder in registry.declared("porter_zoos", Path):
        if not folder.is_dir():
            registry.problems.append((plugin, f"names the zoo {folder}, which is not a folder"))
        yield folder
    yield writable_folder(registry)


def files(registry: Registry) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in _folders(registry):
        for path in sorted(folder.glob("*.[tT][oO][mM][lL]")):
            if path.name.startswith((".", "~")) or path.name in NO_ENTRIES:
                continue
            if found.setdefault(path.stem, path) != path:
                registry.problems.append((str(folder), f"has the entry {path.stem}, which {found[path.stem]} hides"))
    return dict(sorted(found.items()))


def file_of(registry: Registry, name: str) -> Path:
    known = files(registry)
    name = name.removeprefix("zoo:")
    if name not in known:
        raise unknown("zoo entry", name, known)
    return known[name]


def find(registry: Registry, name: str) -> Entry:
    return entries.read(file_of(registry, name))

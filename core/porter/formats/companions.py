"""The other files that a checkpoint names. They cannot lie outside its folder."""

from pathlib import Path, PureWindowsPath

from porter.formats.faults import FormatError, Missing


def companion(owner: Path, name: str, what: str) -> Path:
    # Read as a Windows path, so that both separators and a drive count.
    relative = PureWindowsPath(name)
    outside = FormatError(f"{what} {name!r} lies outside the checkpoint's folder, where porter does not read")
    if relative.anchor or ".." in relative.parts or not relative.parts:
        raise outside
    path = owner.parent.joinpath(*relative.parts)
    if not any(path.resolve().is_relative_to(folder) for folder in _folders(owner)):
        raise outside
    if not path.is_file():
        raise Missing(f"{what} {name}")
    return path


def _folders(owner: Path) -> list[Path]:
    """Its own folder and, in the hub's cache, the stores that every file of a snapshot links to."""
    folder = owner.parent.resolve()
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    stores = [base / "blobs" for repository in repositories for base in (repository, repository.parent)]
    return [folder, *(store.resolve() for store in stores if not store.is_symlink())]

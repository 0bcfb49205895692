"""Find the files that a checkpoint refers to, such as its shards. They must be inside its folder."""

from pathlib import Path, PureWindowsPath

from porter.formats.faults import FormatError, Missing


def companion(owner: Path, name: str, what: str) -> Path:
    # Read as a Windows path, so that both separators and a drive count.
    relative = PureWindowsPath(name)
    outside = FormatError(f"{what} {name!r} lies outside the checkpoint's folder, where porter does not read")
    if relative.anchor or ".." in relative.parts or not relative.parts:
        raise outside
    path = owner.parent.joinpath(*relative.parts)
    if not any(path.resolve().is_relative_to(folder) for folder in _allowed_folders(owner)):
        raise outside
    if not path.is_file():
        raise Missing(f"{what} {name}")
    return path


def _allowed_folders(owner: Path) -> list[Path]:
    """List the checkpoint's folder and, in the Hugging Face cache, the blob folders that its files link to."""
    folder = owner.parent.resolve()
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    stores = [base / "blobs" for repository in repositories for base in (repository, repository.parent)]
    return [folder, *(store.resolve() for store in stores if not store.is_symlink())]

"""`hf://OWNER/REPO[@REVISION][/FILE]`, through huggingface_hub and its cache."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from porter.support import progress, requirements
from porter.support.errors import PorterError

SCHEME = "hf://"
#: A repository keeps its ONNX files in this folder, and its tokenizer above that.
ONNX_FOLDER = "onnx"
# Any other revision with a slash has it quoted, as %2F.
_ADDRESS = re.compile(
    r"(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?"
    r"(?:/(?P<path>.*))?"
)


def fetch(address: str, beside: Sequence[str] = ()) -> Path:
    """Download the weights, their shards, their config and any files matching `beside`. Return the file to open."""
    parts = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
    revision = unquote(parts["revision"] or "main") if parts else ""
    if not parts or ".." in address.split("/") or {"", ".."} & set(re.split(r"[/\\]", revision)):
        raise PorterError(f"{address} is not of the form hf://OWNER/REPO[@REVISION][/FILE].")
    requirements.require({"huggingface_hub": "hub"}, f"reading {address}")
    import huggingface_hub

    huggingface_hub.logging.set_verbosity_error()
    progress.say(f"Fetching {address}")
    try:
        return _fetch(parts["repository"], revision, (parts["path"] or "").rstrip("/"), address, beside)
    except PorterError:
        raise
    except Exception as error:  # the client's errors are those of whichever HTTP library it is built on
        raise PorterError(f"cannot fetch {address}: {_reason(error)}") from None


def _fetch(repository: str, revision: str, wanted: str, address: str, beside: Sequence[str]) -> Path:
    from huggingface_hub import constants, errors, model_info

    from porter.catalogue import hub_files

    try:
        # The one call that lists a repository within a time limit.
        about = model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.RevisionNotFoundError:
        raise
    except Exception as error:
        if cached := _from_cache(repository, revision, wanted, address, error):
            return cached
        raise
    files = {file.rfilename for file in about.siblings or ()}
    name = hub_files.chosen(files, wanted, address)
    # Asking by the revision's name makes the cache remember its commit, for use offline.
    local = _download(repository, name, revision, about.sha)
    # The folder is named after that commit. Stay on it, in case the branch moves.
    commit = local.parents[len(PurePosixPath(name).parts) - 1].name
    for companion in hub_files.companions(files, name, local, beside):
        _download(repository, companion, commit, commit)
    return local


def _download(repository: str, name: str, revision: str, commit: str | None) -> Path:
    import huggingface_hub as client

    if not isinstance(client.try_to_load_from_cache(repository, name, revision=commit), str):
        # If the download's own first request fails, it tries again for minutes, whatever the user's limit.
        url = client.hf_hub_url(repository, name, revision=revision)
        client.get_hf_file_metadata(url, timeout=client.constants.HF_HUB_ETAG_TIMEOUT)
    return Path(client.hf_hub_download(repository, name, revision=revision))


def _from_cache(repository: str, revision: str, wanted: str, address: str, error: Exception) -> Path | None:
    """Find the weights offline. huggingface_hub cannot list cached files, so this reads its cache folders."""
    from huggingface_hub import constants

    from porter.catalogue import hub_files

    home = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"
    reference = home / "refs" / revision
    snapshot = home / "snapshots" / (reference.read_text("ascii").strip() if reference.is_file() else revision)
    files = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    if not files:
        return None
    try:
        name = hub_files.chosen(files, wanted, f"In the cache, {address}")
    except PorterError as unclear:
        raise PorterError(f"cannot fetch {address}: {_reason(error)}\n{unclear}") from None
    # The cache may hold only some of the repository's weights, and the branch may have moved.
    progress.say(f"Without the hub, reading the cached {name} of commit {snapshot.name[:7]}")
    return snapshot / name


def _reason(error: Exception) -> str:
    """Explain a failed download and what to do about it."""
    from huggingface_hub import constants, errors

    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    kinds = " ".join(kind.__name__ for cause in causes for kind in type(cause).__mro__)
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated. Request access on its page, then run: hf auth login"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such revision. Check it, and write a slash in a branch's name as %2F."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{status}, the model does not exist or is private. Check the name, or run: hf auth login"
    if status in (401, 403):
        return f"{status}, access is denied. The model may be private or gated, or the token wrong. Run: hf auth login"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE is set. Unset that to download it."
    if "Timeout" in kinds:
        limits = f"HF_HUB_ETAG_TIMEOUT ({constants.HF_HUB_ETAG_TIMEOUT} s)"
        limits += f" and HF_HUB_DOWNLOAD_TIMEOUT ({constants.HF_HUB_DOWNLOAD_TIMEOUT} s)"
        return f"the hub did not answer in time. Check the network, or raise {limits}."
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {first_line}\nCheck the name, the network and the space in the cache."

"""Fetch a file by URL into the cache, whole and checked, or not at all."""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import pooch
import requests

from porter.support import claims, folders, progress, swapping
from porter.support.errors import PorterError, WeightsChanged

_RETRIES = 2
_TIMEOUT = 30
_REASONS = {
    requests.Timeout: f"no answer in {_TIMEOUT} s",
    requests.exceptions.SSLError: "its certificate was not accepted",
    requests.exceptions.ChunkedEncodingError: "the transfer broke off",
    requests.ConnectionError: "the connection failed",
}


class _NoCheckpoint(ValueError):
    """The download is not a checkpoint. This is a ValueError so that pooch retries."""


class _Progress:
    """Reports download progress through the interface that pooch expects of a progress bar."""

    def __init__(self, url: str) -> None:
        self.url, self.total, self._done = url, 0, 0

    def update(self, count: int) -> None:
        self._done += count
        share = f"{min(self._done / self.total, 1):.0%}" if self.total else f"{self._done >> 20} MiB"
        progress.say(f"Downloading {self.url}", share)

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        pass


class _Download:
    """One download. If its hash is wrong, `check` inspects the file before pooch deletes it, for a better error."""

    def __init__(self, url: str, sha256: str | None, check: Callable[[Path], object]) -> None:
        self._url, self._sha256, self._check = url, sha256, check
        self.found_sha256 = ""

    def into(self, folder: Path) -> Path:
        name = _file_name(self._url)
        store = pooch.create(
            folder, "", registry={name: self._sha256}, urls={name: self._url}, retry_if_failed=_RETRIES
        )
        return Path(store.fetch(name, downloader=self._attempt))

    def _attempt(self, url: str, partial: str, store: object) -> None:
        # pooch has made it a private file. Made anew, it gets the folder's usual permissions.
        Path(partial).unlink()
        pooch.HTTPDownloader(_Progress(url), chunk_size=1 << 18, timeout=_TIMEOUT)(url, partial, store)
        self.found_sha256 = pooch.file_hash(partial)
        if self.found_sha256 == self._sha256:
            return
        try:
            self._check(Path(partial))
        except PorterError as error:
            message = str(error).replace(partial, url)
            if self._sha256:
                message += f" Its hash is {self.found_sha256}, not {self._sha256}."
            raise _NoCheckpoint(message) from None


def fetch(url: str, sha256: str | None, check: Callable[[Path], object]) -> Path:
    """Download a file into the cache. Without `sha256`, it is kept only if `check` raises no error."""
    pooch.get_logger().setLevel("ERROR")
    root, download = folders.cache() / "downloads", _Download(url, sha256, check)
    try:
        root.mkdir(parents=True, exist_ok=True)
        if sha256:
            return download.into(root / sha256)
        swapping.clear_abandoned(root)
        with claims.claimed(root) as scratch:
            path = download.into(scratch)
            folder = root / download.found_sha256
            folder.mkdir(exist_ok=True)
            return path.replace(folder / path.name)
    except requests.RequestException as error:
        raise PorterError(f"cannot download {url}: {_reason(error)}. Check the address and the network.") from None
    except OSError as error:
        raise PorterError(f"cannot write to {root}: {error.strerror or error}. Set PORTER_CACHE.") from None
    except _NoCheckpoint as error:
        raise PorterError(str(error)) from None
    except ValueError as error:
        if not download.found_sha256:
            raise PorterError(f"cannot download {url}: {error}. Check the address.") from None
        raise WeightsChanged(f"{url} has the hash {download.found_sha256}, not {sha256}. Nothing was kept.") from None


def _file_name(url: str) -> str:
    name = PurePosixPath(unquote(urlsplit(url).path)).name
    return re.sub(r"[^\w.-]", "_", name).strip(".")[-100:] or "weights"


def _reason(error: requests.RequestException) -> str:
    if error.response is not None:
        return f"the server answers {error.response.status_code} {error.response.reason}"
    for kind, reason in _REASONS.items():
        if isinstance(error, kind):
            return reason
    return str(error)[:200]

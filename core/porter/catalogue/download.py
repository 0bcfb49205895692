"""Fetch a file by URL into the cache, whole and checked, or not at all."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import pooch
import requests

from porter.support import folders, hashing, progress
from porter.support.errors import PorterError, WeightsChanged

_RETRIES = 2
_TIMEOUT = 30
_WORTH_RETRYING = (408, 429)


class _NoCheckpoint(ValueError):
    """pooch retries after a ValueError, as it does for a wrong hash."""


class _Progress:
    """What pooch asks of a progress bar."""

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


def fetch(url: str, sha256: str | None, check: Callable[[Path], object]) -> Path:
    """With no hash to go by, the file is kept only if `check` raises no error."""
    name = re.sub(r"[^\w.-]", "_", PurePosixPath(unquote(urlsplit(url).path)).name).strip(".")[-100:] or "weights"
    root, hashes = folders.cache() / "downloads", list[str]()

    def download(_: str, partial: str, owner: Any) -> None:
        _get(url, Path(partial), owner)
        hashes.append(hashing.of_file(Path(partial)))
        try:
            if hashes[-1] != sha256:
                check(Path(partial))
        except PorterError as error:
            wanted = f" Its hash is {hashes[-1]}, not {sha256}." * bool(sha256)
            raise _NoCheckpoint(str(error).replace(partial, url) + wanted) from None

    pooch.get_logger().setLevel("ERROR")
    folder = root / (sha256 or f"new-{os.getpid()}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        store = pooch.create(folder, "", registry={name: sha256}, urls={name: url}, retry_if_failed=_RETRIES)
        path = Path(store.fetch(name, downloader=download))
        if not sha256:
            (root / hashes[-1]).mkdir(exist_ok=True)
            path = path.replace(root / hashes[-1] / name)
        return path
    except requests.RequestException as error:
        raise PorterError(f"cannot download {url}: {_reason(error)}. Check the address and the network.") from None
    except OSError as error:
        raise PorterError(f"cannot write to {root}: {error.strerror or error}. Set PORTER_CACHE.") from None
    except _NoCheckpoint as error:
        raise PorterError(str(error)) from None
    except ValueError:
        raise WeightsChanged(f"{url} has the hash {hashes[-1]}, not {sha256}. Nothing was kept.") from None
    finally:
        if folder.is_dir() and not sha256:
            folder.rmdir()


def _get(url: str, path: Path, owner: Any) -> None:
    try:
        pooch.HTTPDownloader(_Progress(url), 1 << 18, timeout=_TIMEOUT)(url, str(path), owner)
    except requests.HTTPError as error:
        status = error.response.status_code if error.response is not None else 500
        if status < 500 and status not in _WORTH_RETRYING:
            raise PorterError(f"cannot download {url}: {_reason(error)}. Check the address.") from None
        raise
    with path.open("rb") as file:
        if re.match(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)", file.read(1024)):
            raise PorterError(f"{url} gives a web page, not weights. Use the address of the file itself.")


def _reason(error: requests.RequestException) -> str:
    if error.response is not None:
        return f"the server answers {error.response.status_code} {error.response.reason}"
    reasons = {
        requests.Timeout: f"no answer in {_TIMEOUT} s",
        requests.exceptions.SSLError: "its certificate was not accepted",
        requests.exceptions.ChunkedEncodingError: "the transfer broke off",
        requests.ConnectionError: "the connection failed",
    }
    return next((reason for kind, reason in reasons.items() if isinstance(error, kind)), str(error)[:200])

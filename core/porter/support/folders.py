"""Where porter keeps things between runs. PORTER_CACHE moves all of it."""

import os
from pathlib import Path

import platformdirs


def _chosen() -> Path | None:
    folder = os.environ.get("PORTER_CACHE")
    return Path(folder).expanduser() if folder else None


def cache() -> Path:
    """Return the folder for files that can be made again."""
    return _chosen() or platformdirs.user_cache_path("porter", appauthor=False)


def data() -> Path:
    """Return the folder for files that cannot be made again: the user's zoo entries and the run history."""
    return _chosen() or platformdirs.user_data_path("porter", appauthor=False)

"""Where porter keeps things between runs. PORTER_CACHE moves all of it."""

import os
from pathlib import Path

import platformdirs


def _chosen() -> Path | None:
    folder = os.environ.get("PORTER_CACHE")
    return Path(folder).expanduser() if folder else None


def cache() -> Path:
    """For what can be made again."""
    return _chosen() or platformdirs.user_cache_path("porter", appauthor=False)


def data() -> Path:
    """For what cannot: the user's own entries, and the run history."""
    return _chosen() or platformdirs.user_data_path("porter", appauthor=False)

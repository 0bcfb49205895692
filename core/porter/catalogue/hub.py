"""`hf://OWNER/REPO[@REVISION][/FILE]`, through huggingface_hub and its cache."""

import glob
import json
import re
from collections.abc import Sequence
from functools import partialmethod
from pathlib import Path, PurePosixPath

from porter.formats.locate import USUAL_NAMES
from porter.support import progress, requirements
from porter.support.errors import PorterError, some

SCHEME = "hf://"
_ADDRESS = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?")
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|h5|keras|onnx|npz|ckpt|index)")
_CONFIGS = ("config.json", "preprocessor_config.json", "processor_config.json")


def fetch(address: str) -> Path:
    """Download the weights, their shards and their config, and give the file to open."""
    parts = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
    if not parts or ".." in address.split("/"):
        raise PorterError(f"{address} is not of the form hf://OWNER/REPO or hf://OWNER/REPO/FILE.")
    requirements.require({"huggingface_hub": "hub"}, f"reading {address}")
    import huggingface_hub

    huggingface_hub.logging.set_verbosity_error()
    progress.say(f"Fetching {address}")
    repository = _Repository(parts["repository"], parts["revision"])
    try:
        name = _download_weights(repository, (parts["path"] or "").rstrip("/"), address)
        return repository.download(_companions(name, repository.snapshot)) / name
    except PorterError:
        raise
    except huggingface_hub.errors.GatedRepoError:
        raise PorterError(
            f"cannot fetch {address}: the model is gated. Request access on its page, then run: hf auth login"
        ) from None
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise PorterError(
            f"cannot fetch {address}: {reason}\nCheck the name and the network. For a private model, run: hf auth login"
        ) from None


class _Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self.snapshot = Path()

    def download(self, patterns: Sequence[str]) -> Path:
        """Give the cache's folder for this revision, with the files that match in it."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm

        # Most calls have nothing to download. Draw bars only after a second, and only on a terminal.
        late = partialmethod(tqdm.__init__, delay=1, leave=False, disable=None)
        late_bar = type("LateBar", (tqdm,), {"__init__": late})
        self.snapshot = Path(
            snapshot_download(self._name, revision=self._revision, allow_patterns=list(patterns), tqdm_class=late_bar)
        )
        # The folder is named after its commit. Stay on that, in case the branch moves.
        self._revision = self.snapshot.name
        return self.snapshot

    def files(self) -> list[str]:
        from huggingface_hub import list_repo_files

        return sorted(list_repo_files(self._name, revision=self._revision))


def _download_weights(repository: _Repository, wanted: str, address: str) -> str:
    """Give the name of the one file that was chosen."""
    folder = f"{wanted}/" if wanted else ""
    candidates = [folder + usual for usual in USUAL_NAMES]
    if wanted:
        candidates = [wanted, f"{wanted}.index", *candidates]
    for name in candidates:
        if (repository.download([glob.escape(name)]) / name).is_file():
            return name

    weights = [name for name in repository.files() if _is_weights(name)]
    inside = [name for name in weights if name.startswith(folder)]
    if len(inside) != 1:
        raise PorterError(
            f"{address} names no single weights file. Add one to the address: {some(weights, 8) or 'it has none'}"
        )
    repository.download([glob.escape(inside[0])])
    return inside[0]


def _is_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name)) and PurePosixPath(name).name != "training_args.bin"


def _companions(name: str, snapshot: Path) -> list[str]:
    """Patterns for the files that are read together with this one."""
    neighbours = list(_CONFIGS)
    if name.endswith(".json"):
        neighbours += _shards(snapshot / name)
    patterns = [glob.escape(str(PurePosixPath(name).parent / neighbour)) for neighbour in neighbours]
    # ONNX's external data, and the data files of a TensorFlow index.
    for prefix in (f"{name}_data", f"{name}.data", name.removesuffix(".index") + ".data-"):
        patterns.append(glob.escape(prefix) + "*")
    return patterns


def _shards(index: Path) -> set[str]:
    shards: set[str] = set()
    for home in json.loads(index.read_bytes()).get("weight_map", {}).values():
        # Keras gives a list for a layer that spans several shards.
        shards.update(home if isinstance(home, list) else [home])
    return shards

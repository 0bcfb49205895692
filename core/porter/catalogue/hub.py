"""`hf://OWNER/REPO[@REVISION][/FILE]`, through huggingface_hub and its cache."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

from porter.formats.locate import USUAL_NAMES
from porter.support import progress, requirements
from porter.support.errors import PorterError, some

SCHEME = "hf://"
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|h5|keras|onnx|npz|ckpt|index)")


def fetch(address: str) -> Path:
    """Download the weights, their shards and their config, and give the file to open."""
    parts = re.fullmatch(r"([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?", address.removeprefix(SCHEME))
    if not parts or ".." in address.split("/"):
        raise PorterError(f"{address} is not of the form hf://OWNER/REPO or hf://OWNER/REPO/FILE.")
    requirements.require({"huggingface_hub": "hub"}, f"reading {address}")
    progress.say(f"Fetching {address}")
    repository = _Repository(parts[1], parts[2])
    try:
        return repository.weights((parts[3] or "").rstrip("/"), address)
    except PorterError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise PorterError(
            f"cannot fetch {address}: {reason}\nCheck the name and the network. For a private model, run: hf auth login"
        ) from None


class _Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        import huggingface_hub

        huggingface_hub.logging.set_verbosity_error()
        self._hub: Any = huggingface_hub
        self._name, self._revision = name, revision

    def _get(self, name: str) -> Path:
        return Path(self._hub.hf_hub_download(self._name, name, revision=self._revision))

    def _listing(self, wanted: str) -> list[str]:
        try:
            return [one.rfilename for one in self._hub.model_info(self._name, revision=self._revision).siblings]
        except Exception as error:
            # Offline, the cache's own files are the listing.
            for name in filter(None, [wanted, *USUAL_NAMES]):
                if isinstance(
                    found := self._hub.try_to_load_from_cache(self._name, name, revision=self._revision), str
                ):
                    root = Path(found).parents[name.count("/")]
                    return [one.relative_to(root).as_posix() for one in root.rglob("*") if one.is_file()]
            raise error from None

    def weights(self, wanted: str, address: str) -> Path:
        listing = self._listing(wanted)
        name = self._choose(wanted, listing, address)
        folder, path = PurePosixPath(name).parent, self._get(name)
        extras = {"config.json", "preprocessor_config.json"}
        if name.endswith(".json"):
            homes = json.loads(path.read_bytes()).get("weight_map", {}).values()
            extras |= {shard for home in homes for shard in (home if isinstance(home, list) else [home])}
        # ONNX's external data, and the data files of a TensorFlow index.
        beside = (f"{name}_data", f"{name}.data", name.removesuffix(".index") + ".data-")
        for other in listing:
            if other.startswith(beside) or other in {str(folder / extra) for extra in extras}:
                self._get(other)
        return path

    @staticmethod
    def _choose(wanted: str, listing: list[str], address: str) -> str:
        inside = f"{wanted}/" if wanted else ""
        for name in [wanted, f"{wanted}.index", *(inside + usual for usual in USUAL_NAMES)]:
            if name in listing:
                return name
        weights = [name for name in listing if _WEIGHTS.fullmatch(name)]
        if len(found := [name for name in weights if name.startswith(inside)]) == 1:
            return found[0]
        raise PorterError(
            f"{address} names no single weights file. Add one to the address: {some(weights, 8) or 'it has none'}"
        )

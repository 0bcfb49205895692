"""Which of a repository's files are the weights, and which are read together with them."""

import fnmatch
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from porter.catalogue.hub import ONNX_FOLDER
from porter.formats import onnx_locations, ranks, shards
from porter.formats.faults import reading
from porter.formats.locate import OF_A_TRAINER, USUAL_NAMES
from porter.support.errors import PorterError, some

#: The second pattern is used only if nothing matches the first, since its files are often not the main weights.
_WEIGHTS = (
    re.compile(r".*\.(safetensors|bin|pt|pth|h5|keras|onnx|npz|ckpt|index|index(\.[\w-]+)?\.json|weights\.json)"),
    re.compile(r".*\.(gguf|msgpack|pt2|joblib|pkl|pickle|npy|hdf5|pb|pth\.tar|metadata)"),
)
#: What a trainer or a tokenizer leaves beside the weights.
_NO_WEIGHTS = re.compile(rf"({OF_A_TRAINER}|tokenizer|vocab)(_\d+)?\..*")
_SHARD = re.compile(r".*(-\d{5}-of-\d{5}(\.[\w-]+)?\.(safetensors|bin)|_\d{5}\.weights\.h5)")
_GGUF_PART = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")
_EARLIER_STEP = re.compile(r"(checkpoint-\d+|last-checkpoint)/.*")
#: They say what the weights compute.
_CONFIGS = (
    "config.json", "preprocessor_config.json", "processor_config.json", "metadata.json", "modules.json",
    "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin",
)  # fmt: skip
_SENTENCE_STEP = re.compile(r"\d+_(Pooling|Dense)/(config\.json|model\.safetensors|pytorch_model\.bin)")
_VARIABLES = "variables/variables.index"
_SAVED_MODEL = ("saved_model.pb", "keras_metadata.pb", _VARIABLES)


def chosen(files: Collection[str], wanted: str, address: str) -> str:
    """Choose the weights file. `wanted` is a file, a TensorFlow prefix, a folder, or empty."""
    folder = f"{wanted}/" if wanted else ""
    for name in (wanted, f"{wanted}.index", f"{wanted}.index.json", *(folder + usual for usual in USUAL_NAMES)):
        if name in files:
            return name
    inside = _weights(name.removeprefix(folder) for name in files if name.startswith(folder))
    inside = [name for name in inside if not _EARLIER_STEP.fullmatch(name)] or inside
    if inside and all(map(ranks.NAME.fullmatch, inside)):
        inside = inside[:1]
    if len(inside) != 1:
        choices = some(_weights(files), 8) or "it has none"
        raise PorterError(f"{address} names no single weights file. Add one to the address: {choices}")
    return folder + inside[0]


def _weights(files: Iterable[str]) -> list[str]:
    names = sorted(name for name in files if not _NO_WEIGHTS.fullmatch(posixpath.basename(name)))
    for kind in _WEIGHTS:
        if found := [name for name in names if kind.fullmatch(name)]:
            # An index stands for its shards.
            return [name for name in found if not _SHARD.fullmatch(name)] or found
    return []


def companions(files: Collection[str], name: str, local: Path, beside: Sequence[str] = ()) -> list[str]:
    """List the other files to download with the weights at `local`.

    Only files that the repository has are listed. The reader reports any that are missing.
    """
    folder, base = posixpath.split(name)
    neighbours = [*_CONFIGS, *_named_inside(local)]
    same_folder = [posixpath.basename(file) for file in files if posixpath.dirname(file) == folder]
    neighbours += [file for glob in beside for file in fnmatch.filter(same_folder, glob)]
    if posixpath.basename(folder) == ONNX_FOLDER:
        neighbours += [f"../{name}" for name in beside]
    neighbours += [file for file in files if _SENTENCE_STEP.fullmatch(file) and "modules.json" in same_folder]
    if ranks.NAME.fullmatch(base):
        neighbours += filter(ranks.NAME.fullmatch, same_folder)
    if base == _SAVED_MODEL[0]:
        neighbours += _SAVED_MODEL
    if f"/{name}".endswith(f"/{_VARIABLES}"):
        neighbours += [f"../{part}" for part in _SAVED_MODEL]
    wanted = {posixpath.normpath(posixpath.join(folder, other.replace("\\", "/"))) for other in neighbours}
    # The parts of a TensorFlow checkpoint, and those of a distributed one of torch.
    for prefix in {other.removesuffix(".index") for other in (name, *wanted) if other.endswith(".index")}:
        wanted.update(file for file in files if file.startswith(f"{prefix}.data-") or file == f"{prefix}.meta")
    if part := _GGUF_PART.fullmatch(name):
        wanted.update(file for file in files if (other := _GGUF_PART.fullmatch(file)) and other[1] == part[1])
    if base == ".metadata":
        wanted.update(file for file in files if file.endswith(".distcp") and posixpath.dirname(file) == folder)
    return sorted(file for file in wanted if file in files and file != name)


def _named_inside(local: Path) -> set[str]:
    try:
        with reading(local):
            if local.suffix == ".onnx":
                return onnx_locations.locations(local)
            return shards.named_in(local) if local.suffix == ".json" else set()
    except PorterError:
        return set()  # its reader says better what is wrong with it

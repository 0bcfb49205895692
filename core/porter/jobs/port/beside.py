"""Account for the other files in a model's folder: each is used, has no effect on inference, or stops the port."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from porter.declare.flavour import Flavour
from porter.formats import builtin, locate, ranks
from porter.formats.checkpoint import Checkpoint
from porter.formats.detect import read_file
from porter.formats.hub_configs import is_usual_name
from porter.frameworks.torch.folders import SENTENCE_MODULES, is_sentence_encoder
from porter.jobs.port import adapter, tokenizers
from porter.support import reads
from porter.support.errors import NeedsArguments, PorterError, some

_UNFINISHED = re.compile(r"(?P<name>.+)\.(incomplete|part|partial|crdownload|aria2)")
_MAY_HOLD_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|pkl|joblib|ckpt)")
_OF_A_TRAINER = re.compile(rf"({locate.OF_A_TRAINER})(_\d+)?\..*")
_NAME_OF_A_WEIGHT = re.compile(r"weight|bias|kernel|coef_|embed|lora", re.IGNORECASE)
_CONFIGS = ("preprocessor_config.json", "processor_config.json", SENTENCE_MODULES, adapter.CONFIG)


def is_left(name: str, leave: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in leave)


def is_in_model_folder(checkpoint: Checkpoint, label: str) -> bool:
    """Whether the files beside the checkpoint belong to its model, and do not just share a folder with it."""
    has_config = bool(checkpoint.config) and "class_name" not in (checkpoint.config or {})
    if checkpoint.stands_alone:
        return False
    return bool(checkpoint.files) and (has_config or Path(label).expanduser().is_dir())


def has_adapter(checkpoint: Checkpoint, label: str) -> bool:
    is_base = checkpoint.path.name not in adapter.WEIGHTS
    return is_base and is_in_model_folder(checkpoint, label) and checkpoint.path.with_name(adapter.CONFIG).is_file()


def sentence_folder(checkpoint: Checkpoint, label: str, leave: Sequence[str]) -> Path | None:
    """The checkpoint's folder, if that makes it a sentence encoder and the user has not left that out."""
    is_wanted = is_in_model_folder(checkpoint, label) and not is_left(SENTENCE_MODULES, leave)
    return checkpoint.path.parent if is_wanted and is_sentence_encoder(checkpoint.path.parent) else None


def require_whole(checkpoint: Checkpoint, label: str) -> None:
    """Refuse a checkpoint that is plainly only a part of a model."""
    path = checkpoint.path
    if locate.NUMBERED_SHARD.fullmatch(path.name):
        raise PorterError(f"{label} is one shard of a model. Download them all with their index, and name the folder.")
    if path.name in adapter.WEIGHTS:
        raise PorterError(
            f"{label} is an adapter without its base model. Put the base model's weights and config.json in its folder."
        )


def account(checkpoint: Checkpoint, label: str, leave: Sequence[str], *, pools: bool = False) -> list[str]:
    """Stop at a file that makes the model compute more than its port would. Give a note on those that were left."""
    parts = {name: why for name, why in _other_parts(checkpoint) if not (pools and name == SENTENCE_MODULES)}
    if stray := [name for name in parts if not is_left(name, leave)]:
        reasons = "".join(f"\n  {name} {parts[name]}" for name in stray)
        raise NeedsArguments(
            f"{label} has more than the network that porter would port:{reasons}\nTo port the network without that",
            ["--option", f"leave={','.join(stray)}"],
        )
    return [f"Left behind, as --option leave asks: {some(list(parts))}."] if parts else []


def _other_parts(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    folder = checkpoint.path.parent
    for file in sorted(filter(Path.is_file, folder.iterdir())):
        if file in checkpoint.files or file.name.startswith("."):
            continue
        if file.name == SENTENCE_MODULES:
            yield (
                file.name,
                "makes it a sentence encoder, which pools the network's output. Only --to onnx carries that over.",
            )
        elif file.name == adapter.CONFIG:
            yield file.name, "describes an adapter."
        elif (unfinished := _UNFINISHED.fullmatch(file.name)) and not (folder / unfinished["name"]).exists():
            yield file.name, "is a download that did not finish."
        elif _holds_another_part(file, checkpoint):
            yield file.name, "holds further weights, such as a head."


def _holds_another_part(file: Path, checkpoint: Checkpoint) -> bool:
    """Whether it has weights, and too few to be the same network in another format or at another step."""
    name = file.name
    is_known = _is_loaded_as_weights(name) or _OF_A_TRAINER.fullmatch(name) or name in adapter.WEIGHTS
    if is_known or not _MAY_HOLD_WEIGHTS.fullmatch(name):
        return False
    try:
        with reads.apart():
            other = read_file(file, builtin.FORMATS)
    except PorterError:
        return False  # it holds no tensors, as pickled arguments do
    weights = [tensor.size for name, tensor in other.tensors.items() if _NAME_OF_A_WEIGHT.search(name)]
    return bool(weights) and 2 * sum(weights) < sum(tensor.size for tensor in checkpoint.tensors.values())


def _is_loaded_as_weights(name: str) -> bool:
    is_shard = locate.NUMBERED_SHARD.fullmatch(name) or ranks.NAME.fullmatch(name)
    return bool(is_shard) or is_usual_name(name, locate.USUAL_NAMES)


def deciding_files(folder: Path, flavour: Flavour, *, with_tokenizer: bool) -> Iterator[Path]:
    """List the files in an output folder that its library would load together with a port, or in place of it."""
    is_ranked = bool(ranks.NAME.fullmatch(flavour.saved_in))
    for file in sorted(folder.iterdir()):
        is_another_rank = is_ranked and ranks.NAME.fullmatch(file.name)
        describes = file.name in (*_CONFIGS, *flavour.carries) or (
            flavour.carries and tokenizers.FILES.fullmatch(file.name)
        )
        if is_another_rank or (with_tokenizer and describes):
            yield file

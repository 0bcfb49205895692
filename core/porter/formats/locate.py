"""Resolve what the user typed (a file, a folder or a prefix) to a checkpoint file, and read it."""

import glob
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PureWindowsPath

from porter.formats import hub_configs, on_demand, ranks
from porter.formats.checkpoint import Checkpoint, Format
from porter.formats.detect import head_of, read_file, require_tensors
from porter.formats.faults import Missing, reading
from porter.formats.shards import INDEX
from porter.formats.tf_v1 import SHARD
from porter.support.errors import PorterError, nearest, some

#: The usual names of the weights in a Hugging Face folder, in order of preference.
USUAL_NAMES = (
    "model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}",
    "diffusion_pytorch_model.safetensors", f"diffusion_pytorch_model.safetensors{INDEX}",
    "model.weights.h5", "model.weights.json", "tf_model.h5", "model.onnx", "onnx/model.onnx",
    "flax_model.msgpack", f"flax_model.msgpack{INDEX}",
)  # fmt: skip
_BUNDLE_PART = re.compile(r"(.*)\.(meta|data-\d{5}-of-\d{5})")
#: The files that stand for their folder, a SavedModel or an Orbax checkpoint.
_FOLDER_PARTS = (
    "saved_model.pb", "saved_model.pbtxt", "keras_metadata.pb", "fingerprint.pb", "manifest.ocdbt",
    "_CHECKPOINT_METADATA",
)  # fmt: skip
NUMBERED_SHARD = re.compile(r"(?i).*(-\d{5}-of-\d{5}\.(safetensors|bin|msgpack)|_\d{5}\.weights\.h5)")
#: A pattern for the stems of the files that a trainer leaves beside the weights.
OF_A_TRAINER = "training_args|optimizer|scheduler|scaler|rng_state|random_states"
_WEIGHTS_ENDING = re.compile(r"(?i)\.(pt2?|pth|bin|h5|keras|safetensors|onnx|npz|gguf|msgpack|joblib|index|data-.*)$")
_LATER_GGUF_PART = re.compile(r"(?i).*-(?!00001)\d{5}(-of-\d{5}\.gguf)")


def read(path: Path, formats: Sequence[Format], *, may_be_empty: bool = False) -> Checkpoint:
    notes: list[str] = []
    with reading(path):
        file = _in_folder(path, formats, notes) if path.is_dir() else _for_name(path, formats, notes)
        if not file.is_file():
            raise PorterError(f"{file} is a pipe or a device, not a file. Save it to a file first.")
    checkpoint = read_file(file, formats)
    if not may_be_empty:
        require_tensors(checkpoint)
    if (count := len(ranks.files_beside(file))) > 1 and path.is_dir():
        checkpoint = ranks.side_by_side(ranks.read(file))
        notes[:] = [f"Read {count} shards, each under its number. `porter port` joins them."]
    elif count > 1:
        notes.append(f"{file.name} is one of {count} shards. `porter port` joins them.")
    if NUMBERED_SHARD.fullmatch(file.name):
        notes.append(f"{file.name} is one shard. Name its folder or its index to read them all.")
    checkpoint.notes[:0] = notes
    if checkpoint.config is None and not checkpoint.stands_alone:
        hub_configs.attach(checkpoint, file, USUAL_NAMES, partial(read_file, formats=formats))
    return checkpoint


def _with_ending(path: Path, ending: str) -> Path:
    return path.with_name(path.name + ending)


def _for_prefix(prefix: Path) -> Path | None:
    name = glob.escape(numbered[1] if (numbered := SHARD.fullmatch(prefix.name)) else prefix.name)
    first_shard = sorted(prefix.parent.glob(f"{name}-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]"))[:1]
    return next(
        (
            file
            for file in [prefix, _with_ending(prefix, ".index"), _with_ending(prefix, INDEX), *first_shard]
            if file.is_file()
        ),
        None,
    )


def _for_name(path: Path, formats: Sequence[Format], notes: list[str]) -> Path:
    if not path.exists():
        if found := _for_prefix(path):
            return found
        if any(path.parent.glob(f"{glob.escape(path.name)}.data-*")):
            raise Missing(f"its index {path.name}.index")
        if path.is_symlink():
            raise PorterError(f"{path} is a link to {path.readlink()}, which does not exist. Fetch the file again.")
        close = nearest(path.name, [other.name for other in path.parent.glob("*")][:5000], 1)
        on_hub = len(path.parts) == 2 and not path.is_absolute() and not path.parent.exists()
        advice = "Check the path." + f" For the hub, write hf://{path.as_posix()}" * on_hub
        raise PorterError(
            f"{path} does not exist. " + (f"Did you mean {path.with_name(close[0])}?" if close else advice)
        )
    if not path.is_file():
        return path
    if part := _BUNDLE_PART.fullmatch(path.name):
        if found := _for_prefix(path.with_name(part[1])):
            return found
        if part[2] != "meta" or _format_of(path, formats) is None:
            raise Missing(f"its index {part[1]}.index")
    if path.name in _FOLDER_PARTS or (path.name == "checkpoint" and b"model_checkpoint_path" in head_of(path)):
        return _in_folder(path.parent, formats, notes)
    return path


def _format_of(path: Path, formats: Sequence[Format]) -> Format | None:
    head = head_of(path)
    try:
        with reading(path):
            return next((form for form in formats if form.detect(path, head)), None)
    except PorterError:
        # It looks like a checkpoint. Reading it will say what is wrong.
        return formats[0]


def _in_folder(folder: Path, formats: Sequence[Format], notes: list[str]) -> Path:
    if (variables := folder / "variables" / "variables.index").is_file():
        return variables
    if (graph := folder / "saved_model.pb").is_file():
        if b"VarHandleOp" in (data := graph.read_bytes()) or b"VariableV2" in data:
            raise Missing("variables/variables.index")
        return graph
    named = _latest_tf_checkpoint(folder)
    if named and (found := _for_prefix(folder / named)):
        notes.append(f"Read {found.name}, which the folder's `checkpoint` file names.")
        return found
    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    usual = next((folder / name for name in USUAL_NAMES if (folder / name).is_file()), None)
    found = usual or _distributed_metadata(folder, files) or _orbax_metadata(folder, files)
    found = found or _only_checkpoint(folder, files, formats)
    gone = f" The `checkpoint` file names {named}, which is not here." if named else ""
    notes.append(f"Read {found.relative_to(folder).as_posix()}.{gone}")
    return found


def _distributed_metadata(folder: Path, files: list[Path]) -> Path | None:
    """Find the metadata file, if the folder is a torch.distributed.checkpoint."""
    metadata = folder / ".metadata"
    if metadata.is_file() and on_demand.DISTRIBUTED.detect(metadata, head_of(metadata)):
        return metadata
    if not any(file.suffix == ".distcp" for file in files):
        return None
    # Ranks that save without collectives write one each.
    found = [metadata] if metadata.is_file() else [file for file in files if file.suffix == ".metadata"]
    if not found:
        raise Missing("the hidden file .metadata of this torch.distributed.checkpoint")
    if len(found) > 1:
        names = some([file.name for file in found], 8)
        raise PorterError(f"{folder} holds a distributed checkpoint for each rank: {names}. Name one.")
    return found[0]


def _orbax_metadata(folder: Path, files: list[Path]) -> Path | None:
    """Find the metadata file of an Orbax checkpoint. The folder of a training step has a subfolder for each item."""
    if (folder / "_METADATA").is_file():
        return folder / "_METADATA"
    is_step = not files or (folder / "_CHECKPOINT_METADATA").is_file()
    items = [file for file in sorted(folder.glob("*/_METADATA")) if is_step and not file.parent.name.isdigit()]
    if len(items) > 1:
        names = some([item.parent.name for item in items], 8)
        raise PorterError(f"{folder} holds {len(items)} Orbax checkpoints: {names}. Name one of these subfolders.")
    return items[0] if items else None


def _latest_tf_checkpoint(folder: Path) -> str | None:
    """Read the name in TensorFlow's `checkpoint` file, without its folder, which is often on another machine."""
    state = folder / "checkpoint"
    found = (
        re.search(rb'^\W*model_checkpoint_path:\s*"(.*)"', head_of(state), re.MULTILINE) if state.is_file() else None
    )
    if not found:
        return None
    # Protobuf's text form writes other bytes than ASCII in octal.
    return PureWindowsPath(
        re.sub(
            rb"\\(\\|[0-3][0-7]{2})",
            lambda escape: b"\\" if escape[1] == b"\\" else bytes([int(escape[1], 8)]),
            found[1],
        ).decode(errors="replace")
    ).name


def _only_checkpoint(folder: Path, files: list[Path], formats: Sequence[Format]) -> Path:
    """Find the folder's one checkpoint by the files' contents, or raise an error that says what is there."""
    from porter.formats import foreign

    kinds = {
        file: form.name
        for file in files
        if not _BUNDLE_PART.fullmatch(file.name) and file.name != "training_args.bin"
        if not (shard := SHARD.fullmatch(file.name)) or shard[2] == "00000"
        if (form := _format_of(file, formats))
    }
    if not kinds and (known := foreign.of_folder(folder)):
        raise PorterError(f"{folder} {known}")
    indexed = "sharded" in kinds.values()
    found = [file for file in kinds if not NUMBERED_SHARD.fullmatch(file.name)]
    if kinds and not found and not indexed:
        raise Missing("the JSON index of its shards")
    found = [file for file in found if not _LATER_GGUF_PART.fullmatch(file.name)] or found[:1]
    # A .json that is no index is a config. Beside a model's own layout of files, an .npz holds inputs or a reference.
    aside = [file for file in found if file.suffix == ".json" and kinds[file] != "sharded"]
    if any(kinds[file] in ("tf-bundle", "tf-v1") or ranks.NAME.fullmatch(file.name) for file in found):
        aside += [file for file in found if kinds[file] == "npz"]
    found = [file for file in found if file not in aside] or found
    if len(found) == 1 or (found and all(ranks.NAME.fullmatch(file.name) for file in found)):
        return found[0]
    steps = [
        re.fullmatch(r"(.*)-(\d+)(\.index)?", file.name) for file in found if kinds[file] in ("tf-bundle", "tf-v1")
    ]
    if steps and all(steps) and len({step[1] for step in steps if step}) == 1:
        return folder / max(filter(None, steps), key=lambda step: int(step[2]))[0]
    if found:
        raise PorterError(
            f"{folder} holds {len(found)} checkpoints: {some([file.name for file in found], 8)}. Name one."
        )
    weights = [file for file in files if _WEIGHTS_ENDING.search(file.name)]
    if weights:
        return _for_name(weights[0], formats, [])  # reading it says what it is
    for file in files:
        if known := foreign.of_file(head_of(file)):
            raise PorterError(f"{file} {known}")
    inner = [child.name for child in sorted(folder.iterdir()) if child.is_dir() and not child.name.startswith(".")]
    if inner and all(name.isdigit() for name in inner):
        return _in_folder(folder / max(inner, key=int), formats, [])  # TensorFlow Serving's versions
    hint = f"Name the weights file, or a subfolder: {some(inner)}" if inner else "Name the weights file."
    raise PorterError(f"there is no checkpoint in the folder {folder}. {hint}")

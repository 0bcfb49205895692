"""Resolve what the user names to a model: MODULE:FACTORY, a saved model, or `hf://OWNER/REPO`."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from porter.catalogue import files, hub
from porter.catalogue.registry import Registry
from porter.declare.inputs import text
from porter.formats import dumps, onnx_weights, tokenizer_files
from porter.formats.checkpoint import Checkpoint
from porter.formats.detect import head_of, read_file
from porter.formats.faults import reading
from porter.frameworks import program
from porter.frameworks.framework import Framework, Opening
from porter.frameworks.torch import folders
from porter.running.runner import Runner
from porter.support import code_files, reads, requirements
from porter.support.errors import PorterError, WrongCommand
from porter.support.modules import FACTORY, build_from

_ADDRESS = re.compile(r"(hf|https?):[/\\]")
_PARTS_OF_A_FOLDER = (
    "*.pb", "*.pbtxt", "*.meta", "variables/*", "assets/*", "config.json", "metadata.json", "model*.weights.h5",
    "model*.safetensors", "pytorch_model*.bin", "*.index.json", "*.index", "*.data-*",
)  # fmt: skip


def opening(
    start: str | Sequence[str] | None, end: str | Sequence[str] | None, weights: files.PathLike | None
) -> Opening:
    def names(given: str | Sequence[str] | None) -> tuple[str, ...]:
        return (given,) if isinstance(given, str) else tuple(given or ())

    return Opening(names(start), names(end), None if weights is None else Path(weights).expanduser())


def _is_program(name: str) -> bool:
    """`run:build` is a factory, if there is a module called `run`."""
    if not name.startswith(program.PREFIX):
        return False
    has_module = Path("run.py").exists() or Path("run").is_dir() or requirements.is_installed("run")
    return not (has_module and re.fullmatch(r"[\w.]+", name.removeprefix(program.PREFIX)))


def is_factory(name: str) -> bool:
    """Check if a command-line argument refers to Python code, even with a mistake in it, and not to a saved model."""
    path = Path(name).expanduser()
    if _ADDRESS.match(name) or _is_program(name):
        return False
    if os.path.lexists(path):
        return path.suffix == ".py"
    is_prefix = path.parent.is_dir() and any(file.name.startswith(f"{path.name}.") for file in path.parent.iterdir())
    is_module = name.isidentifier() and (not is_prefix or Path(f"{name}.py").exists())
    return bool(FACTORY.fullmatch(name)) or is_module or path.suffix == ".py"


def protect(*given: object) -> None:
    """Count as read the files of the models that these arguments name. Those that are objects have none."""
    for name in (os.fspath(item) for item in given if isinstance(item, str | os.PathLike)):
        path = Path(name).expanduser()
        if _is_program(name):
            reads.add(*map(Path, program.Program.parsed(name, None).words))
        elif is_factory(name):
            code_files.protect(name)
        elif path.is_dir():
            reads.add(*(file for pattern in _PARTS_OF_A_FOLDER for file in path.glob(pattern)))
        else:
            reads.add_with_parts(path)


def named(name: str) -> object:
    """Build the model if the argument is a factory. Otherwise return the argument, for `opened` to load."""
    return build_from(name) if is_factory(name) else name


def with_tokenizers(inputs: object, *given: object) -> object:
    """If the inputs are a text file, tell it the folders of the models that these arguments name."""
    if text.file_of(inputs) is None:
        return inputs
    found = []
    for name in (os.fspath(model) for model in given if isinstance(model, str | os.PathLike)):
        if name.startswith(hub.SCHEME):
            path = hub.fetch(name, tokenizer_files.NAMES)
        else:
            path = Path(name.rpartition(":")[0] if is_factory(name) else name).expanduser()
        folder = path if path.is_dir() else path.parent
        found += [folder, folder.parent] if folder.name == hub.ONNX_FOLDER else [folder]
    return text.file_of(inputs, *found)


def embed_sentences(runner: Runner) -> None:
    """If the model was opened from the folder of a sentence encoder, have it give its embedding."""
    if (folder := runner.folder()) and folders.is_sentence_encoder(folder):
        runner.embed_sentences(folder)


def in_other_runtime(registry: Registry, given: object, timeout: float | None) -> object:
    """The program or the dump that an argument names. Anything else is passed through."""
    if not isinstance(given, str | os.PathLike) or _ADDRESS.match(name := os.fspath(given)):
        return given
    if _is_program(name):
        return program.Program.parsed(name, timeout)
    path = Path(name).expanduser()
    with reading(path):
        is_file = path.is_file()
    if is_file and (checkpoint := _as_dump_file(registry, path)) is not None:
        if dumps.RESULT in checkpoint or not checkpoint.tensors or not framework_that_opens(registry, path):
            return dumps.of_file(checkpoint, name)
    elif dumps.is_folder_of_arrays(path) and not framework_that_opens(registry, path):
        return dumps.of_folder(path, name)
    return given


def _as_dump_file(registry: Registry, path: Path) -> Checkpoint | None:
    with reading(path):
        head = head_of(path)
        form = next((form for form in registry.formats.values() if form.detect(path, head)), None)
    return read_file(path, [form]) if form and form.name in dumps.FORMATS else None


def opened(registry: Registry, given: Sequence[object], how: Opening) -> list[object]:
    """Load each model that is given as a path, and pass the others through.

    `how` applies to the first saved model. Its start and end tensors also apply to others of the same framework.
    """
    models = list(given)
    first: Framework | None = None
    for place, model in enumerate(given):
        if not isinstance(model, str | os.PathLike):
            continue
        path, framework = _located(registry, os.fspath(model))
        if framework is None:
            models[place] = path
        elif first is None:
            first, models[place] = framework, framework.open_model(path, how)
        else:
            models[place] = framework.open_model(path, replace(how, weights=None) if framework is first else Opening())
    if first is None and (how.start or how.end or how.weights):
        raise PorterError("--start, --end and --weights are for a saved TensorFlow or Keras model. Leave them out.")
    return models


def framework_that_opens(registry: Registry, path: Path) -> Framework | None:
    with reading(path):
        return next((framework for framework in registry.frameworks.values() if framework.holds_model(path)), None)


def _located(registry: Registry, name: str) -> tuple[Path, Framework | None]:
    """Find a saved model's path and the framework that opens it. That is None for ONNX, which is used by path."""
    path = Path(name).expanduser()
    if not _ADDRESS.match(name) and (framework := framework_that_opens(registry, path)):
        return path, framework
    if FACTORY.fullmatch(name) and not name.startswith(files.ZOO) and is_factory(name):
        raise PorterError(f"{name} does not exist. In Python, call a factory yourself and pass its model.")
    # This fetches it, finds the file in a folder, and says what is wrong with one that is damaged.
    checkpoint = files.open_with(registry, name)
    if checkpoint.format == onnx_weights.FORMAT.name:
        return checkpoint.path, None
    # On the hub, Keras 3 keeps a whole model as a folder.
    parents = [checkpoint.path.parent] if _ADDRESS.match(name) else []
    for candidate in (checkpoint.path, *parents):
        if framework := framework_that_opens(registry, candidate):
            return candidate, framework
    raise WrongCommand(
        f"porter reads only weights from {name} ({checkpoint.format}), and needs a model that it can run.\n"
        "Name a function that builds the model, as MODULE:FACTORY, or a Keras architecture with --weights. "
        "A dump of activations must be an .npz, a .safetensors or a folder of .npy files."
    )

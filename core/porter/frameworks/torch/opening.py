"""Load a timm or transformers folder with its own library, in float32 and for inference."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from porter.formats import locate
from porter.formats.builtin import FORMATS
from porter.formats.checkpoint import Checkpoint
from porter.formats.dtypes import readable
from porter.frameworks.framework import Opening
from porter.frameworks.opening import OWN_FACTORY, Misfit, loading, refuse_cuts, refuse_weights, within_size
from porter.frameworks.torch import folders
from porter.frameworks.torch.folders import HubFolder
from porter.support import requirements
from porter.support.errors import PorterError, some


def open_model(path: Path, opening: Opening) -> Any:
    folder = folders.read(path)
    if folder is None:
        raise PorterError(f"{path} is not a model that timm or transformers saved. Name the folder with config.json.")
    refuse_cuts(path, opening)
    refuse_weights(path, opening)
    if found := folders.hazard(folder):
        raise PorterError(f"porter does not run the model in {path}: {found}.\n{OWN_FACTORY}")
    # porter's reader runs no pickle, and refuses shards that lie outside the folder.
    checkpoint = locate.read(folder.weights, FORMATS)
    if checkpoint.objects:
        pickled = some(sorted(set(checkpoint.objects.values())))
        raise PorterError(f"porter does not run the model in {path}: it holds pickled code ({pickled}).\n{OWN_FACTORY}")
    requirements.require({"torch": "torch", folder.library: folder.library}, f"opening {path}")
    with _within_size(checkpoint, path), loading(path, folder.library), _offline():
        model = _with_timm(folder, checkpoint) if folder.library == folders.TIMM else _with_transformers(folder)
    return model.float().eval()


@contextmanager
def _within_size(checkpoint: Checkpoint, path: Path) -> Iterator[None]:
    """A parameter is registered before it is initialised, and so before it takes any memory."""
    from torch.nn.modules.module import register_module_parameter_registration_hook

    stored = sum(tensor.size for tensor in checkpoint.tensors.values())
    with within_size(stored, path) as claim:

        def registered(module: Any, _: str, parameter: Any) -> None:
            claim(type(module).__name__, parameter.shape)

        with register_module_parameter_registration_hook(registered):
            yield


@contextmanager
def _offline() -> Iterator[None]:
    """Block access to the hub, since a config can name a backbone there."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _unfilled(folder: HubFolder, class_name: str, names: list[str]) -> PorterError:
    return Misfit(
        f"{folder.weights} does not fit the {class_name} that its config describes, at {some(sorted(names), 3)}.\n"
        f"Correct config.json. {OWN_FACTORY}"
    )


def _with_timm(folder: HubFolder, checkpoint: Checkpoint) -> Any:
    import timm
    import torch

    config, name = folder.config, folder.config["architecture"]
    # Older configs have these fields at the top.
    pretrained = config.get("pretrained_cfg") or config
    overlay = {key: pretrained[key] for key in ("input_size", "num_classes") if key in pretrained}
    arguments = {key: config[key] for key in ("num_classes",) if key in config} | (config.get("model_args") or {})
    model = timm.create_model(name, pretrained=False, pretrained_cfg_overlay=overlay, **arguments)
    # timm records the pooling of the model that it saved, and does not read it back.
    if (pool := _pooling(model)) and config.get("global_pool", pool) != pool:
        arguments.setdefault("global_pool", config["global_pool"])
        model = timm.create_model(name, pretrained=False, pretrained_cfg_overlay=overlay, **arguments)
    wanted = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    stored = {key: tensor.shape for key, tensor in checkpoint.tensors.items()}
    unfit = [key for key in wanted | stored if wanted.get(key) != stored.get(key)]
    if unfit := [key for key in unfit if not key.endswith("num_batches_tracked")]:
        raise _unfilled(folder, name, unfit)
    model.load_state_dict({key: torch.tensor(readable(checkpoint[key])) for key in stored}, strict=False)
    return model


def _pooling(model: Any) -> str | None:
    pool = getattr(model, "global_pool", None)
    kind = getattr(pool, "pool_type", pool)
    return kind if isinstance(kind, str) else None


def _with_transformers(folder: HubFolder) -> Any:
    import transformers

    names = folder.config.get("architectures")
    # sentence-transformers loads the network without its head, whichever class the config names.
    if names and "For" in str(names[0]) and folders.is_sentence_encoder(folder.path):
        names = None
    kind = getattr(transformers, str(names[0]), None) if names else transformers.AutoModel
    if names and not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise PorterError(f"{folder.path} is for {names[0]}, which is no model of this transformers.\n{OWN_FACTORY}")
    model, unfilled = _pretrained(kind, folder)
    # The config does not say whether a base model was built with its pooler.
    if unfilled and all(name.startswith("pooler.") for name in unfilled):
        model, unfilled = _pretrained(kind, folder, add_pooling_layer=False)
    if unfilled:
        raise _unfilled(folder, type(model).__name__, unfilled)
    return model


def _pretrained(kind: Any, folder: HubFolder, **arguments: object) -> tuple[Any, list[str]]:
    """Return the model, and the names of the weights that transformers initialised instead of loading."""
    from transformers.utils import logging

    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        model, report = kind.from_pretrained(
            folder.path.absolute(),
            variant=folders.variant_of(folder.weights),
            use_safetensors=".safetensors" in folder.weights.name,
            dtype="float32",
            weights_only=True,
            trust_remote_code=False,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **arguments,
        )
    return model, [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]

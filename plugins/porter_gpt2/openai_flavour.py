"""GPT-2 in openai/gpt-2."""

from collections.abc import Iterator

from porter.plugin import Flavour, JsonConfig, Listing, Map, PorterError, Rule, Settings, Tap, Tied

from . import canonical

_SCOPES = {step: name.replace(".", "/") for step, name in canonical.STEPS.items()}


def _rules() -> Iterator[Rule]:
    yield from (Map("embed.words", "model/wte"), Map("embed.positions", "model/wpe"))
    for step, scope in _SCOPES.items():
        at = f"{{block}}/{scope}"
        if step.startswith("norm"):
            yield from (Map(f"{{block}}.{step}.gamma", f"{at}/g"), Map(f"{{block}}.{step}.beta", f"{at}/b"))
        else:
            yield from canonical.conv1d(step, f"{at}/w", f"{at}/b", window="1")
    yield from (Map("norm.gamma", "model/ln_f/g"), Map("norm.beta", "model/ln_f/b"))
    yield Tied("head.weight", "embed.words")


def _taps(settings: Settings) -> Iterator[Tap]:
    yield from (Tap("embed", "model/embedded"), Tap("norm", "model/ln_f"), Tap("logits", "logits", output="logits"))
    for number in range(settings["depth"]):
        yield from (Tap(f"blocks.{number}.{step}", f"model/h{number}/{scope}") for step, scope in _SCOPES.items())


def _hparams(settings: Settings) -> Settings:
    sizes = {"n_vocab": "vocabulary", "n_ctx": "positions", "n_embd": "width", "n_head": "heads", "n_layer": "depth"}
    return {field: settings[name] for field, name in sizes.items()}


_CONFIG = JsonConfig(
    name="hparams.json", arguments=_hparams, traits=lambda config, _: {"heads": config.count("n_head", 12)}
)
_IN_ITS_CODE = {"activation": "gelu_tanh", "epsilon": 1e-5}


def _stated(listing: Listing, settings: Settings) -> Settings:
    return {**_IN_ITS_CODE, **(_CONFIG.stated(listing, settings) or {})}


def _folder(settings: Settings) -> dict[str, str]:
    if settings["hidden"] != 4 * settings["width"]:
        raise PorterError(f"OpenAI's GPT-2 has an MLP four times its width, and this one's is {settings['hidden']}.")
    # Its scripts find the weights through this file.
    return {**_CONFIG.folder(settings), "checkpoint": 'model_checkpoint_path: "model.ckpt"\n'}


flavour = Flavour(
    "openai",
    framework="tf",
    eager=True,
    model=".openai_model",
    rewritten=True,
    rules=list(_rules()),
    names=lambda layer, _: layer.name.replace("blocks.", "model/h"),
    taps=_taps,
    traits={"heads": 2, **_IN_ITS_CODE},
    patches=tuple(_IN_ITS_CODE),
    folder=_folder,
    saved_in="model.ckpt",
    carries={"encoder.json": ("encoder.json", "vocab.json"), "vocab.bpe": ("vocab.bpe", "merges.txt")},
    configured=True,
    stated=_stated,
    assumes=canonical.usual,
)

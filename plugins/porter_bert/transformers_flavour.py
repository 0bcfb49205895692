"""BERT in transformers, which has a class for each head."""

import json
import re
from collections.abc import Iterator

from porter.plugin import (
    TORCH,
    Fields,
    Flavour,
    Ignore,
    Layer,
    Listing,
    Map,
    Rule,
    Settings,
    Tap,
    Tied,
    TransformersConfig,
)

from . import canonical
from .transformers_config import class_for, config_for

_MODULES = {
    "q": "attention.self.query", "k": "attention.self.key", "v": "attention.self.value",
    "proj": "attention.output.dense", "norm1": "attention.output.LayerNorm",
    "fc1": "intermediate.dense", "fc2": "output.dense", "norm2": "output.LayerNorm",
}  # fmt: skip
_HEADS = {"next_sentence": "cls.seq_relationship", "classifier": "classifier", "span": "qa_outputs"}


def _rules() -> Iterator[Rule]:
    for role, name in {"words": "word", "positions": "position", "segments": "token_type"}.items():
        yield Map(f"embed.{role}", f"{{base}}embeddings.{name}_embeddings.weight")
    yield from TORCH.layer_norm("embed.norm", "{base}embeddings.LayerNorm")
    for step, module in _MODULES.items():
        usual = TORCH.layer_norm if step.startswith("norm") else TORCH.dense
        yield from usual(f"{{block}}.{step}", f"{{base}}{{block}}.{module}")
    yield from TORCH.dense("pooler", "{base}pooler.dense")
    yield from TORCH.dense("masked_lm.dense", "cls.predictions.transform.dense")
    yield from TORCH.layer_norm("masked_lm.norm", "cls.predictions.transform.LayerNorm")
    yield Map("masked_lm.bias", "cls.predictions.bias")
    yield Tied("masked_lm.decoder.weight", "embed.words", "cls.predictions.decoder.weight", in_folders=False)
    yield Tied("masked_lm.decoder.bias", "masked_lm.bias", "cls.predictions.decoder.bias", in_folders=False)
    for head, module in _HEADS.items():
        yield from TORCH.dense(head, module)
    yield Ignore("bert.embeddings.*_ids", "a buffer that the class computes itself")


def _base(settings: Settings) -> str:
    return "bert." if any(settings.get(head) for head in canonical.HEADS) else ""


def _names(layer: Layer, settings: Settings) -> dict[str, str]:
    return {"base": _base(settings), "block": layer.name.replace("blocks", "encoder.layer")}


def _taps(settings: Settings) -> Iterator[Tap]:
    base = _base(settings)
    yield Tap("embed", f"{base}embeddings")
    for number in range(settings["depth"]):
        for step, module in _MODULES.items():
            yield Tap(f"blocks.{number}.{step}", f"{base}encoder.layer.{number}.{module}")
    for probe, at, key in (("sequence", "encoder", "last_hidden_state"), ("pooler", "pooler", "pooler_output")):
        yield Tap(probe, base + at, {key: ""}, output=None if base else key)
    has_both = settings["masked_lm"] and settings["next_sentence"]
    outputs = {
        "masked_lm": ("cls.predictions", "prediction_logits" if has_both else "logits"),
        "next_sentence": ("cls.seq_relationship", "seq_relationship_logits" if has_both else "logits"),
        "classifier": ("classifier", "logits"),
        "span.start": ("qa_outputs", "start_logits"),
        "span.end": ("qa_outputs", "end_logits"),
    }
    yield from (Tap(probe, at, {key: ""}, output=key) for probe, (at, key) in outputs.items())


def _omits(settings: Settings) -> list[str]:
    has_pooler = class_for(settings) not in (
        "BertForTokenClassification",
        "BertForQuestionAnswering",
        "BertForMaskedLM",
    )
    return canonical.other_heads(settings) + ([] if has_pooler else ["pooler"])


def _standardise(listing: Listing) -> dict[str, str]:
    """Map older names to the current ones. Early releases kept TensorFlow's gamma and beta."""
    if not any("word_embeddings." in name for name in listing.shapes):
        return {}
    renamed = {name: name for name in listing.shapes} | _CONFIG.standardise(listing)
    return {
        name: re.sub(r"(?<=LayerNorm\.)beta$", "bias", re.sub(r"(?<=LayerNorm\.)gamma$", "weight", new))
        for name, new in renamed.items()
    }


_TANH = dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_python_tanh"), "gelu_tanh")
_ACTIVATIONS = {"gelu": "gelu_erf", "gelu_python": "gelu_erf", "relu": "relu", **_TANH}


def _traits(config: Fields, settings: Settings) -> Settings:
    traits = {
        "heads": config.count("num_attention_heads", 12),
        "activation": config.choice("hidden_act", _ACTIVATIONS, "gelu"),
        "epsilon": config.positive("layer_norm_eps", 1e-12),
    }
    saved_by = str(dict(config).get("architectures"))
    if "ForSequenceClassification" in saved_by or not settings["classifier"]:
        return {**traits, "classifies": "sequences"}
    return {**traits, "classifies": "tokens"} if "ForTokenClassification" in saved_by else traits


def _stated(listing: Listing, settings: Settings) -> Settings:
    # Only the class for sequences has both a classifier and a pooler.
    is_tagger = settings["classifier"] and not settings["pooler"]
    return {"classifies": "tokens" if is_tagger else "sequences", **(_CONFIG.stated(listing, settings) or {})}


def _folder(settings: Settings) -> dict[str, str]:
    files = _CONFIG.folder(settings)
    if "lower_case" in settings:
        files["tokenizer_config.json"] = json.dumps({"do_lower_case": settings["lower_case"]}) + "\n"
    return files


_TASKS = ("PreTraining", "MaskedLM", "NextSentencePrediction", "SequenceClassification", "TokenClassification")
_CONFIG = TransformersConfig(
    model_type="bert",
    model_class=class_for,
    arguments=config_for,
    traits=_traits,
    fixed={"position_embedding_type": "absolute", "tie_word_embeddings": True},
    harmless=("*_dropout_prob", "classifier_dropout", "directionality", "pooler_*", "output_past", "sbert_ce_*"),
    other_classes=("BertModel", "BertForQuestionAnswering", *(f"BertFor{task}" for task in _TASKS)),
    base_prefix="bert",
    base_names=("embeddings.word_embeddings", "embeddings.", "encoder.", "pooler."),
    token_ids=lambda _: {"pad_token_id": 0},
)

flavour = Flavour(
    "transformers",
    framework="torch",
    model=".transformers_model",
    requires={"transformers": "transformers"},
    rules=list(_rules()),
    names=_names,
    taps=_taps,
    traits={"heads": 2, "activation": "gelu_erf", "epsilon": 1e-12, "classifies": "sequences"},
    omits=_omits,
    folder=_folder,
    carries=TransformersConfig.TEXT_FILES,
    configured=True,
    standardise=_standardise,
    stated=_stated,
    assumes=canonical.usual,
)

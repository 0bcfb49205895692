"""Which of transformers' classes a BERT is, and the arguments of its config."""

from typing import Any

from .sizes import sizes_for

_ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh", "gelu_erf": "gelu", "relu": "relu"}


def class_for(settings: Any) -> str:
    if settings["classifier"]:
        return "BertForTokenClassification" if settings["classifies"] == "tokens" else "BertForSequenceClassification"
    if settings["span"]:
        return "BertForQuestionAnswering"
    if settings["masked_lm"]:
        return "BertForPreTraining" if settings["next_sentence"] else "BertForMaskedLM"
    return "BertForNextSentencePrediction" if settings["next_sentence"] else "BertModel"


def config_for(settings: Any) -> dict[str, Any]:
    config = sizes_for(settings)
    config |= {"hidden_act": _ACTIVATIONS[settings["activation"]], "layer_norm_eps": settings["epsilon"]}
    return config | {"num_labels": settings["classes"]} if settings["classifier"] else config

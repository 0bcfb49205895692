"""timm's InceptionV3. Without the top, it gives the pooled features."""

from typing import Any

import timm

from .torch_patch import patch


def _logits_only(model: Any, _: Any, outputs: Any) -> Any:
    return outputs if model.training else outputs[0]


def build(settings: Any) -> Any:
    model = timm.create_model("inception_v3", num_classes=settings["classes"], aux_logits=settings["aux"])
    if not settings["top"]:
        model.fc = timm.layers.create_classifier(model.num_features, 0)[-1]
    if settings["aux"]:
        # timm returns the auxiliary logits even in inference.
        model.register_forward_hook(_logits_only)
    return patch(model, settings)

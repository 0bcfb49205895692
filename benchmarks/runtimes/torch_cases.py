"""In these cases the target is a torch module in 16 bits or with quantized weights."""

import copy

import sources
import torch
from lossy import lossy_case
from torch import nn


class Autocast(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(x)


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


def to_float16(model, *_):
    return copy.deepcopy(model).half()


def to_bfloat16(model, *_):
    return copy.deepcopy(model).bfloat16()


def to_autocast(model, *_):
    return Autocast(copy.deepcopy(model)).eval()


def to_dynamic_int8(model, *_):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8)


def to_five_bit_weights(model, *_):
    """Round the weights of every linear layer to five bits, with one scale for each group of 32."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            groups = layer.weight.data.view(-1, 32)
            scales = groups.abs().amax(1, keepdim=True) / 15
            groups.copy_((groups / scales).round() * scales)
    return model


def right_torch_decoder_bfloat16_outliers():
    return lossy_case(sources.decoder_with_outliers(), sources.tokens(2, 24), "bfloat16", to_bfloat16)


def right_torch_mobilenet_autocast():
    return lossy_case(sources.mobilenet(), sources.images(2), "bfloat16", to_autocast)


def right_torch_encoder_dynamic_int8():
    return lossy_case(sources.encoder(), sources.padded_sentences(), "quantized", to_dynamic_int8)


def right_torch_vit_five_bit_weights():
    return lossy_case(sources.vit(), sources.images(2, 32), "quantized", to_five_bit_weights)


def wrong_torch_decoder_float16_overflow():
    """The gated product in one block exceeds 65504. The twin is bfloat16, which has the range for it."""
    model = sources.decoder()
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight.data[:8] *= 300
    mlp.up_proj.weight.data[:8] *= 300
    mlp.down_proj.weight.data[:, :8] /= 300
    case = lossy_case(
        model,
        sources.tokens(),
        "bfloat16",
        to_bfloat16,
        faulty_convert=to_float16,
        places=("layers.1.mlp",),
        kinds=("non-finite", "precision"),
    )
    case.precision = "float16"
    return case


def wrong_torch_decoder_bfloat16_rope_base():
    return lossy_case(
        sources.decoder(),
        sources.tokens(1, 24),
        "bfloat16",
        to_bfloat16,
        faulty_model=sources.decoder(rope_base=50000.0),
        places=("rotary_emb", "layers.0.self_attn"),
        kinds=("positions",),
    )


def wrong_torch_vit_float16_quick_gelu():
    faulty = sources.vit()
    faulty.blocks[1].mlp.act = QuickGelu()
    return lossy_case(
        sources.vit(),
        sources.images(2, 32),
        "float16",
        to_float16,
        faulty_model=faulty,
        places=("blocks.1.mlp.act",),
        kinds=("activation",),
    )


def wrong_torch_encoder_dynamic_int8_query_and_key_swapped():
    faulty = sources.encoder()
    attention = faulty.encoder.layer[1].attention.self
    attention.query, attention.key = attention.key, attention.query
    return lossy_case(
        sources.encoder(),
        sources.padded_sentences(),
        "quantized",
        to_dynamic_int8,
        faulty_model=faulty,
        places=("layer.1.attention.self",),
        kinds=("weights-swapped",),
    )


def wrong_torch_decoder_five_bit_norm_offset():
    """The converter adds one to the weight of the last norm, as it would for Gemma."""
    faulty = sources.decoder()
    faulty.model.norm.weight.data += 1
    return lossy_case(
        sources.decoder(),
        sources.tokens(),
        "quantized",
        to_five_bit_weights,
        faulty_model=faulty,
        places=("model.norm",),
        kinds=("norm-form", "weights-differ"),
    )

"""This module builds the tiny, seeded, untrained source models and their inputs, and runs models without porter."""

import numpy as np
import onnxruntime
import torch
from torch import nn

torch.set_num_threads(1)


def randomized(model):
    """Give every parameter a seeded value that is large enough to matter."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if any(part in name for part in ("embed_tokens", "_embeddings", "pos_embed", "cls_token")):
                parameter.copy_(0.5 * noise)
            elif parameter.ndim > 1:
                parameter.copy_(noise / parameter[0].numel() ** 0.5)
            elif name.endswith("weight"):
                parameter.copy_(1 + 0.2 * noise)
            else:
                parameter.copy_(0.2 * noise)
    return model.eval()


def decoder(rope_base=10000.0, window=None):
    """Build a Llama with four query heads and two key heads, or a Mistral if a sliding window is given."""
    import transformers

    settings = {
        "vocab_size": 96,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": rope_base},
        "use_cache": False,
    }
    if window:
        config = transformers.MistralConfig(sliding_window=window, **settings)
        return randomized(transformers.MistralForCausalLM(config))
    return randomized(transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings)))


def decoder_with_outliers():
    """Build a decoder whose first block writes two huge channels into the residual stream."""
    model = decoder()
    model.model.layers[0].mlp.down_proj.weight.data[[7, 41]] *= 40
    return model


def encoder():
    import transformers

    config = transformers.BertConfig(
        vocab_size=96,
        hidden_size=48,
        intermediate_size=112,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=128,
        attn_implementation="eager",
    )
    return randomized(transformers.BertModel(config, add_pooling_layer=False))


def vit():
    from timm.models.vision_transformer import VisionTransformer

    return randomized(VisionTransformer(img_size=32, patch_size=8, num_classes=20, embed_dim=64, depth=3, num_heads=4))


class ConvUnit(nn.Module):
    def __init__(self, inputs, outputs, size, stride=1, groups=1, linear=False):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs, momentum=1.0)
        self.act = nn.Identity() if linear else nn.ReLU6()

    def forward(self, x):
        return self.act(self.norm(self.conv(x)))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.expand = ConvUnit(inputs, 3 * inputs, 1)
        self.depthwise = ConvUnit(3 * inputs, 3 * inputs, 3, stride, groups=3 * inputs)
        self.project = ConvUnit(3 * inputs, outputs, 1, linear=True)
        self.has_shortcut = stride == 1

    def forward(self, x):
        branch = self.project(self.depthwise(self.expand(x)))
        return x + branch if self.has_shortcut else branch


class MobileNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = ConvUnit(3, 8, 3)
        self.block0 = InvertedResidual(8, 8, 1)
        self.block1 = InvertedResidual(8, 16, 2)
        self.block2 = InvertedResidual(16, 16, 1)
        self.last = ConvUnit(16, 40, 1)
        self.classifier = nn.Linear(40, 20)

    def forward(self, x):
        return self.classifier(self.last(self.block2(self.block1(self.block0(self.stem(x))))).mean((2, 3)))


def mobilenet():
    """Build a small MobileNetV2 whose batch norms hold the statistics of real activations."""
    model = randomized(MobileNet()).train()
    with torch.no_grad():
        model(torch.from_numpy(images(batch=8, seed=5)))
    return model.eval()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter = nn.Conv2d(3, 8, 3, padding=1)
        self.down = nn.Conv2d(8, 16, 3, stride=2, padding=1)
        self.middle = nn.Conv2d(16, 16, 3, padding=2, dilation=2)
        self.upsample = nn.Upsample(scale_factor=2, mode="bilinear")
        self.merge = nn.Conv2d(24, 8, 3, padding=1)
        self.mask = nn.Conv2d(8, 4, 1)

    def forward(self, x):
        skip = self.enter(x).relu()
        deep = self.middle(self.down(skip).relu()).relu()
        return self.mask(self.merge(torch.cat([self.upsample(deep), skip], 1)).relu())


def unet():
    return randomized(UNet())


def keras_cnn(epsilon=1e-3, activation="silu", symmetric_padding=False):
    """Build a Keras classifier of pixels from 0 to 255. The arguments change its layers but never its weights."""
    import keras
    from keras import layers

    pixels_in = keras.Input((24, 24, 3), name="pixels")
    x = layers.Rescaling(1 / 127.5, -1, name="rescale")(pixels_in)
    x = layers.Conv2D(16, 3, padding="same", name="stem_conv")(x)
    x = layers.BatchNormalization(name="stem_norm")(x)
    x = layers.ReLU(name="stem_relu")(x)
    if symmetric_padding:
        x = layers.ZeroPadding2D(1, name="down_pad")(x)
    x = layers.Conv2D(24, 3, 2, padding="valid" if symmetric_padding else "same", name="down_conv")(x)
    shortcut = layers.ReLU(name="down_relu")(x)
    x = layers.DepthwiseConv2D(3, padding="same", name="mix_conv")(shortcut)
    x = layers.BatchNormalization(epsilon=epsilon, name="mix_norm")(x)
    x = layers.Activation(activation, name="mix_act")(x)
    x = layers.Add(name="join")([x, shortcut])
    x = layers.AveragePooling2D(3, 1, padding="same", name="smooth")(x)
    x = layers.Conv2D(48, 1, activation="relu", name="top_conv")(x)
    x = layers.GlobalAveragePooling2D(name="gather")(x)
    model = keras.Model(pixels_in, layers.Dense(20, name="logits")(x), name="classifier")
    random = np.random.default_rng(0)
    for weight in model.weights:
        noise = random.standard_normal(weight.shape)
        if weight.name == "kernel":
            value = noise / np.prod(weight.shape[:-1]) ** 0.5 * 1.4
        elif weight.name == "moving_variance":
            value = np.exp(noise) * (0.02 if "mix" in weight.path else 0.5)
        else:
            value = 0.2 * noise + (weight.name == "gamma")
        weight.assign(value.astype(np.float32))
    return model


def tokens(batch=1, length=12):
    return np.random.default_rng(1).integers(1, 96, (batch, length))


def padded_sentences():
    """Return two sentences with their attention mask, of which the second is padded."""
    mask = np.ones((2, 10), np.int64)
    mask[1, 6:] = 0
    return {"input_ids": tokens(2, 10) * mask, "attention_mask": mask}


def images(batch=1, size=20, seed=2):
    """Return normalized images, channels first, with both coarse structure and fine noise."""
    random = np.random.default_rng(seed)
    coarse = random.standard_normal((batch, 3, size // 4, size // 4)).repeat(4, 2).repeat(4, 3)
    return (0.8 * coarse + 0.6 * random.standard_normal(coarse.shape)).astype(np.float32)


def pixels(batch=1, seed=2):
    """Return images with values from 0 to 255, channels last."""
    return np.ascontiguousarray(np.clip(128 + 60 * images(batch, 24, seed), 0, 255).round().transpose(0, 2, 3, 1))


def as_tuple(inputs):
    if isinstance(inputs, dict):
        return tuple(inputs.values())
    return inputs if isinstance(inputs, tuple) else (inputs,)


def weights_of(model):
    if isinstance(model, nn.Module):
        return {name: value.numpy().copy() for name, value in model.state_dict().items()}
    return {f"{layer.name}.{weight.name}": weight.numpy() for layer in model.layers for weight in layer.weights}


class FirstOutput(nn.Module):
    """This wrapper makes a language model return one plain tensor, as export scripts do."""

    def __init__(self, model):
        super().__init__()
        self.net = model

    def forward(self, *inputs):
        return self.net(*inputs)[0]


def export_onnx(model, inputs, path):
    arrays = tuple(torch.from_numpy(array) for array in as_tuple(inputs))
    names = list(inputs) if isinstance(inputs, dict) else ["input"]
    exported = FirstOutput(model).eval() if hasattr(model, "generation_config") or len(arrays) > 1 else model
    torch.onnx.export(
        exported, arrays, path, input_names=names, output_names=["output"], opset_version=17, dynamo=False
    )
    return path


def run(model, inputs):
    """Return the first output of a torch module, a Keras model, an ONNX file or a TensorFlow Lite file."""
    arrays = as_tuple(inputs)
    if isinstance(model, nn.Module):
        dtype = next(model.parameters()).dtype
        tensors = [torch.from_numpy(array) for array in arrays]
        with torch.no_grad():
            result = model(*(tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors))
        return (result if torch.is_tensor(result) else result[0]).float().numpy()
    if not isinstance(model, str):
        return np.asarray(model(*arrays))
    return run_onnx(model, arrays) if model.endswith(".onnx") else run_tflite(model, *arrays)


def run_onnx(path, arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    runtime = onnxruntime.InferenceSession(path, options)
    return runtime.run(None, {entry.name: array for entry, array in zip(runtime.get_inputs(), arrays, strict=True)})[0]


def run_tflite(path, array):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    entry, result = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
    scale, zero = entry["quantization"]
    if scale:
        limits = np.iinfo(entry["dtype"])
        array = np.clip(np.round(array / scale + zero), limits.min, limits.max).astype(entry["dtype"])
    interpreter.set_tensor(entry["index"], array)
    interpreter.invoke()
    output = interpreter.get_tensor(result["index"]).astype(np.float32)
    scale, zero = result["quantization"]
    return (output - zero) * scale if scale else output

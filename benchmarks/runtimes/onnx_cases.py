"""In these cases the target is an ONNX file that the converters of ONNX Runtime made lossy."""

from functools import partial

import onnx
import sources
from lossy import lossy_case
from onnxruntime import quantization


class CalibrationImages(quantization.CalibrationDataReader):
    def __init__(self, shape, scale):
        batches = (scale * sources.images(shape[0], shape[-1], seed) for seed in range(10, 26))
        self.feeds = ({"input": batch} for batch in batches)

    def get_next(self):
        return next(self.feeds, None)


def to_float16(model, inputs, stem):
    from onnxruntime.transformers.onnx_model import OnnxModel

    graph = OnnxModel(onnx.load(sources.export_onnx(model, inputs, f"{stem}_float.onnx")))
    graph.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    graph.save_model_to_file(f"{stem}.onnx")
    return f"{stem}.onnx"


def to_dynamic_int8(model, inputs, stem):
    exported = sources.export_onnx(model, inputs, f"{stem}_float.onnx")
    quantization.quantize_dynamic(exported, f"{stem}.onnx", weight_type=quantization.QuantType.QUInt8)
    return f"{stem}.onnx"


def to_static_int8(model, inputs, stem, form="QDQ", calibration_scale=1.0):
    quantization.quantize_static(
        sources.export_onnx(model, inputs, f"{stem}_float.onnx"),
        f"{stem}.onnx",
        CalibrationImages(inputs.shape, calibration_scale),
        quant_format=quantization.QuantFormat[form],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    return f"{stem}.onnx"


def to_four_bits(model, inputs, stem, swap_nibbles_in=None):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    exported = onnx.load(sources.export_onnx(model, inputs, f"{stem}_float.onnx"))
    quantizer = MatMulNBitsQuantizer(exported, block_size=16, is_symmetric=False)
    quantizer.process()
    graph = quantizer.model.model.graph
    if swap_nibbles_in:
        node = next(node for node in graph.node if node.op_type == "MatMulNBits" and swap_nibbles_in in node.name)
        tensor = next(tensor for tensor in graph.initializer if tensor.name == node.input[1])
        packed = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array((packed << 4) | (packed >> 4), tensor.name))
    quantizer.model.save_model_to_file(f"{stem}.onnx")
    return f"{stem}.onnx"


def right_onnx_encoder_float16():
    return lossy_case(sources.encoder(), sources.padded_sentences(), "float16", to_float16)


def right_onnx_mobilenet_qdq():
    return lossy_case(sources.mobilenet(), sources.images(2), "quantized", to_static_int8)


def right_onnx_vit_four_bits():
    image = sources.images(2, 32)
    case = lossy_case(sources.vit(), image, "quantized", to_four_bits)
    case.source = "target_float.onnx"
    return case


def wrong_onnx_mobilenet_qdq_narrow_calibration():
    """The calibration images are 25 times dimmer than the real ones, so the input itself is clipped."""
    return lossy_case(
        sources.mobilenet(),
        sources.images(2),
        "quantized",
        to_static_int8,
        faulty_convert=partial(to_static_int8, calibration_scale=0.04),
        places=("input", "stem"),
        kinds=("precision",),
    )


def wrong_onnx_unet_qoperator_dilation_lost():
    faulty = sources.unet()
    faulty.middle.dilation = faulty.middle.padding = (1, 1)
    return lossy_case(
        sources.unet(),
        sources.images(size=16),
        "quantized",
        partial(to_static_int8, form="QOperator"),
        faulty_model=faulty,
        places=("middle",),
        kinds=("dilation",),
    )


def wrong_onnx_unet_float16_nearest_resize():
    faulty = sources.unet()
    faulty.upsample.mode = "nearest"
    return lossy_case(
        sources.unet(),
        sources.images(size=16),
        "float16",
        to_float16,
        faulty_model=faulty,
        places=("upsample",),
        kinds=("resize",),
    )


def wrong_onnx_encoder_dynamic_int8_scores_unscaled():
    faulty = sources.encoder()
    faulty.encoder.layer[2].attention.self.scaling = 1.0
    return lossy_case(
        sources.encoder(),
        sources.padded_sentences(),
        "quantized",
        to_dynamic_int8,
        faulty_model=faulty,
        places=("layer.2/attention/self", "layer.2.attention.self"),
        kinds=("attention",),
    )


def wrong_onnx_vit_four_bits_nibbles_swapped():
    return lossy_case(
        sources.vit(),
        sources.images(2, 32),
        "quantized",
        to_four_bits,
        faulty_convert=partial(to_four_bits, swap_nibbles_in="blocks.1/mlp/fc1"),
        places=("blocks.1/mlp/fc1", "blocks.1.mlp.fc1"),
        kinds=("weights-permuted", "weights-differ"),
    )

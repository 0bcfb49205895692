"""The optional settings that porter's own translators read, or know to have no effect on inference.

A step with any other setting away from its default is not given to them, so that a new one cannot slip by.
"""

import re
from functools import cache

from porter.network.steps import Step

_OF_EVERY_LAYER = r"name|dtype|trainable|autocast|dynamic|seed|rng_type|force_generator|\w*(izer|constraint)"
_WINDOW = "data_format strides padding"
_RECURRENT = (
    "activation recurrent_activation use_bias unit_forget_bias reset_after dropout recurrent_dropout go_backwards "
    "return_sequences return_state stateful time_major unroll use_cudnn implementation zero_output_for_mask"
)
#: By a pattern for the kind of step.
_KNOWN = {
    r"(Depthwise|Separable)?Conv\dD(Transpose)?": (
        f"{_WINDOW} activation use_bias dilation_rate groups depth_multiplier output_padding"
    ),
    r"(Max|Average)Pooling\dD": f"{_WINDOW} pool_size",
    r"UpSampling\dD": "data_format size interpolation",
    "CenterCrop": "data_format",
    "(Einsum)?Dense": "activation use_bias bias_axes",
    "Embedding": "input_length mask_zero",
    "PReLU": "shared_axes",
    "MultiHeadAttention": (
        "attention_axes dropout flash_attention output_shape softmax_robust_masking use_bias value_dim"
    ),
    r"\w*Dropout\w*": "data_format noise_shape",
    "BatchNormalization": (
        "axis center scale epsilon momentum fused synchronized renorm renorm_clipping renorm_momentum "
        "virtual_batch_size"
    ),
    "(Layer|RMS|Group)Normalization": "axis center scale epsilon groups",
    "LSTM|GRU|SimpleRNN|Bidirectional": _RECURRENT,
    r"tf\.((Max|Avg)Pool|(Depthwise)?Conv\d).*": "data_format dilations explicit_paddings use_cudnn_on_gpu",
    r"tf\.(BiasAdd|DepthToSpace|SpaceToDepth)": "data_format",
    r"tf\.FusedBatchNorm.*": "data_format epsilon is_training exponential_avg_factor",
    r"tf\.LRN": "depth_radius bias alpha beta",
    r"tf\.Resize.*": "align_corners half_pixel_centers",
    r"tf\.ScaleAndTranslate": "kernel_type antialias",
    r"tf\.StridedSlice": "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask",
    r"tf\.Gather(V2)?": "batch_dims validate_indices",
    r"tf\.ReverseSequence": "batch_dim",
    r"tf\.(Pack|Unpack|OneHot)": "axis",
    r"tf\.Squeeze": "squeeze_dims",
    r"tf\.DenseBincount": "binary_output",
    r"tf\.(Not)?Equal": "incompatible_shape_error",
    r"tf\.LeakyRelu": "alpha",
    r"tf\.Random.*": "seed seed2",
    r"tf\.MatMul": "transpose_a transpose_b grad_a grad_b",
    r"tf\.BatchMatMul.*": "adj_x adj_y grad_x grad_y",
    r"tf\.(Sum|Mean|Max|Min|Any|All|Prod|EuclideanNorm)": "keep_dims",
    r"tf\.Cum(sum|prod)": "exclusive reverse",
    r"tf\.TopKV2": "sorted",
    r"tf\.AudioSpectrogram": "magnitude_squared",
    r"tf\.Mfcc": "upper_frequency_limit lower_frequency_limit filterbank_channel_count dct_coefficient_count",
}


@cache
def _known(kind: str) -> frozenset[str]:
    return frozenset(name for kinds, names in _KNOWN.items() if re.fullmatch(kinds, kind) for name in names.split())


def unread(step: Step) -> list[str]:
    """List the settings that were chosen for this step, and that its translator would pass over."""
    unknown = [name for name, kind in step.chosen.items() if name not in _known(kind)]
    return [name for name in unknown if not re.fullmatch(_OF_EVERY_LAYER, name)]

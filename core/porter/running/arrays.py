"""Any framework's tensor as a numpy array of its own."""

from typing import Any

import numpy as np

from porter.support.arrays import Array


def copied(tensor: Any) -> Array:
    """A copy, since an in-place ReLU may overwrite the tensor next. Narrow floats are widened."""
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        tensor = (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
    values = np.array(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
    return values.astype(np.float32) if "float" in values.dtype.name and values.itemsize < 4 else values

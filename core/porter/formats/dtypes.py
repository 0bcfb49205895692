"""Element types by name, including those that numpy lacks."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from porter.formats.faults import Damaged
from porter.support.errors import PorterError, some

if TYPE_CHECKING:
    from porter.formats.checkpoint import Tensor

DType = np.dtype[Any]

NUMPY = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip
EXTENDED = (
    "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
)  # fmt: skip


@cache
def named(name: str) -> DType:
    if name in NUMPY:
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]


@cache
def name_of(dtype: DType) -> str:
    return dtype.name


def is_float(dtype: DType) -> bool:
    return "float" in name_of(dtype)


def is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biufc" or is_float(dtype) or name_of(dtype) in ("int4", "uint4")


def strings(values: np.ndarray[Any, Any]) -> Any:
    """Convert an array of strings to Python values."""
    # Past the last code point, numpy raises SystemError.
    if values.dtype.kind == "U" and (np.frombuffer(values.tobytes(), values.dtype.str[0] + "u4") > 0x10FFFF).any():
        raise Damaged("an array of strings is not valid text")
    return values.tolist()


def require_held(tensors: Mapping[str, "Tensor"], held: Collection[str], format_name: str) -> None:
    """Raise an error that names the tensors whose dtype a format cannot store."""
    kinds = {name: name_of(tensor.dtype) for name, tensor in tensors.items()}
    refused = [f"{name} ({kind})" for name, kind in kinds.items() if kind not in held]
    if refused:
        floats = all("float" in kind for kind in kinds.values() if kind not in held)
        cast = ", or cast with --dtype float32" if floats else ""
        raise PorterError(f"{format_name} cannot hold {some(refused)}. Choose another format{cast}.")


def readable(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Cast to float32 if numpy cannot print or compare the dtype, as with bfloat16."""
    return values if name_of(values.dtype) in NUMPY else values.astype(np.float32)


def limits(dtype: DType) -> Any:
    """numpy's `finfo` or `iinfo`, for the types that it lacks too."""
    import ml_dtypes

    describe: Any = ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo
    return describe(dtype)

"""Find what in a stored config would make Keras run a file's code, or reach outside the file.

Keras's `safe_mode` is not enough: Keras 2 ignores it for HDF5, and imports any module that a config names.
So only what is known to be harmless is let through.
"""

import re
import sys
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

from porter.frameworks.keras import application_layers

_FORBIDDEN = {
    "Lambda": "runs Python code from the file",
    "__lambda__": "is Python bytecode",
    "TFSMLayer": "loads another file",
    "TorchModuleWrapper": "unpickles a torch module",
    "JaxLayer": "calls a function that the file names",
    "FlaxLayer": "calls a module that the file names",
    "ClassMethod": "calls a method that the file names",
    "InstanceMethod": "calls a method that the file names",
    "InstanceProperty": "reads an attribute that the file names",
}
_PLAIN_VALUES = {
    "__keras_tensor__", "__tensor__", "__numpy__", "__bytes__", "__ellipsis__", "__slice__", "__tuple__", "TensorShape",
}  # fmt: skip
_OTHER_CLASSES = {
    "Functional", "Model", "Sequential", "DTypePolicy", "FloatDTypePolicy", "QuantizedDTypePolicy", "Policy",
    "TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer", "AddLoss", "AddMetric",
}  # fmt: skip
_CLASS_HOMES = ("layers", "initializers", "regularizers", "constraints", "optimizers", "losses", "metrics")
_FUNCTION_HOMES = ("activations", "losses", "metrics")
_LOOKUPS = ("get", "serialize", "deserialize")
_MODULE = re.compile(
    rf"(tf_)?keras(\.src)?(\.({'|'.join(_CLASS_HOMES)}|activations|models|engine|ops|dtype_policies|mixed_precision)"
    r"(\.\w+)*)?"
)
#: The TensorFlow functions that a Keras 2 config may call between layers.
_TF_FUNCTION = re.compile(
    r"(compat\.v1\.)?((math|nn|linalg|signal|__operators__)\.\w+|image\.(resize\w*|rgb_to_\w+|flip_\w+|central_crop"
    r"|per_image_standardization|extract_patches|convert_image_dtype)|broadcast_to|cast|clip_by_value|concat"
    r"|convert_to_tensor|einsum|expand_dims|fill|gather(_nd)?|identity|norm|one_hot|(ones|zeros)(_like)?|pad|range"
    r"|realdiv|repeat|reshape|reverse|roll|shape|slice|split|squeeze|stack|stop_gradient|strided_slice|tensordot|tile"
    r"|transpose|unstack|where|depth_to_space|space_to_depth|meshgrid|linspace|sequence_mask|size|rank)"
)


def hazard(config: Mapping[str, Any], library: ModuleType) -> str | None:
    """Describe the first unsafe entry, if any. `compile_config` is never loaded, so it is not checked."""
    return next((reason for _, reason in hazards({**config, "compile_config": None}, library)), None)


def hazards(value: object, library: ModuleType, given: Collection[str] = ()) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each outermost unsafe entry with the reason. `given` names the user's own objects, which are allowed."""
    if isinstance(value, dict) and "class_name" in value:
        name = value.get("config") if value["class_name"] == "function" else value["class_name"]
        is_given = str(name) in given and value.get("module") is None
        if not is_given and (reason := _hazard_in(value, library)):
            yield value, reason
            return
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from hazards(item, library, given)


def entries(value: object) -> Iterator[dict[str, Any]]:
    """Yield every object in a config, outermost first. The caller may edit each before its children are visited."""
    if isinstance(value, dict) and "class_name" in value:
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from entries(item)


def _hazard_in(entry: Mapping[str, Any], library: ModuleType) -> str | None:
    kind, module, config = str(entry["class_name"]), entry.get("module"), entry.get("config")
    if kind in _PLAIN_VALUES or application_layers.includes(entry):
        return None
    if kind == "function":
        return _hazard_in_function(entry, library)
    settings = config if isinstance(config, dict) else {}
    what = f"{settings['name']} ({kind})" if "name" in settings else kind
    if kind in _FORBIDDEN:
        return f"{what} {_FORBIDDEN[kind]}"
    if module is not None and not _MODULE.fullmatch(str(module)):
        return f"{what} comes from the module {module}"
    if entry.get("registered_name") not in (None, kind) or not _is_stock(kind, str(module), library):
        return f"{what} is a class that {library.__name__} does not have"
    if isinstance(settings.get("vocabulary"), str):
        return f"{what} reads its vocabulary from another file"
    if kind.endswith("OpLambda") and not _TF_FUNCTION.fullmatch(str(settings.get("function"))):
        return f"{what} calls tf.{settings.get('function')}, which is not known to be plain arithmetic"
    if kind == "TensorFlowOpLayer":
        node = settings.get("node_def")
        if not isinstance(node, dict) or not _only_computes(str(node.get("op"))):
            return f"{what} runs an operation that is not known to be plain arithmetic"
    return None


def _only_computes(operation: str) -> bool:
    from porter.frameworks.tf_graph import guard

    return guard.only_computes(operation)


def _hazard_in_function(entry: Mapping[str, Any], library: ModuleType) -> str | None:
    name, module = str(entry.get("config")), entry.get("module")
    is_stock = any(callable(getattr(getattr(library, home), name, None)) for home in _FUNCTION_HOMES)
    # Keras writes `builtins` for its own functions too.
    is_at_home = module in (None, "builtins") or _MODULE.fullmatch(str(module))
    is_plain = name not in _LOOKUPS and not name.startswith("_")
    if is_stock and is_at_home and is_plain and entry.get("registered_name") in (None, name, "function"):
        return None
    return f"it calls the function {name}" + (f" of the module {module}" if module else "")


def _is_stock(kind: str, module: str, library: ModuleType) -> bool:
    if kind in _OTHER_CLASSES:
        return True
    if any(isinstance(getattr(getattr(library, home), kind, None), type) for home in _CLASS_HOMES):
        return True
    # Keras 3 stores an operation between layers as a class of a private module.
    operation = getattr(sys.modules.get(module), kind, None) if module.startswith("keras.src.ops.") else None
    return isinstance(operation, type) and issubclass(operation, getattr(library, "Operation", ()))

"""Interpret torch's pickles: tensors become views of storages, and modules become state dicts."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from porter.formats import dtypes
from porter.formats.checkpoint import Array, Tensor, checked_shape, stored_tensor
from porter.formats.faults import Damaged, Unsupported, check_repetition
from porter.formats.pickled import Constructor, Interpreter, class_name, class_of
from porter.formats.shared_storage import SharedStorages
from porter.formats.spans import Span
from porter.formats.tree import Placeholder, Unreadable
from porter.formats.unpickle import Instance, Persistent

STORAGE_DTYPES = {
    "Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool",
    "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip
_OTHER_STORAGES = {
    "Untyped": "uint8", "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32",
    "QUInt4x2": "uint8", "QUInt2x4": "uint8",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Storage:
    span: Span
    dtype: dtypes.DType
    start: int = 0
    big_endian: bool = False


def storage_dtype(kind: Any) -> dtypes.DType:
    name = class_name(kind).rpartition(".")[2].removesuffix("Storage")
    dtype = STORAGE_DTYPES.get(name) or _OTHER_STORAGES.get(name)
    if dtype is None:
        raise Unsupported(f"it holds a storage of the unknown type {class_name(kind)}")
    return dtypes.named(dtype)


def view(
    storage: Storage,
    offset: int,
    sizes: Any,
    steps: Any,
    dtype: dtypes.DType | None = None,
    shared: SharedStorages | None = None,
) -> Tensor:
    """The tensor that starts `offset` elements into the storage and moves by `steps`."""
    kind = storage.dtype if dtype is None else dtype
    shape, strides = checked_shape(sizes), tuple(steps)
    if len(strides) != len(shape) or not all(type(step) is int and step >= 0 for step in (offset, *strides)):
        raise Damaged("a tensor's strides are not valid")
    start = storage.start + offset * kind.itemsize
    dense = all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
    if 0 in shape or (dense and not storage.big_endian):
        return stored_tensor(storage.span, shape, kind, start)
    reach = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    flat = stored_tensor(storage.span, (reach,), kind, start)
    check_repetition(math.prod(shape) * kind.itemsize, flat.nbytes)
    byte_strides = [step * kind.itemsize if size > 1 else 0 for size, step in zip(shape, strides, strict=True)]
    if shared:
        shared.expect(storage.span, flat.nbytes)

    def load() -> Array:
        values = shared.read(storage.span, start, flat.nbytes) if shared else flat.read()
        raw = np.lib.stride_tricks.as_strided(values.view(f"V{kind.itemsize}"), shape, byte_strides)
        return raw.copy().view(kind).byteswap() if storage.big_endian else raw.copy().view(kind)

    return Tensor(shape, kind, load)


class TorchInterpreter(Interpreter):
    def __init__(
        self, find: Callable[[Any], Storage | Tensor], script_state: Mapping[str, list[str]] | None = None
    ) -> None:
        """`script_state` gives the parameters and buffers of each TorchScript class."""
        super().__init__(_CONSTRUCTORS)
        self._find, self._script_state = find, script_state or {}
        self._shared = SharedStorages()
        self._views: dict[Tensor | Unreadable, Hashable] = {}

    def view(self, reference: Any, offset: int, sizes: Any, steps: Any, dtype: dtypes.DType | None = None) -> Tensor:
        storage, strides = self.storage(reference), tuple(self(steps))
        tensor = view(storage, offset, self(sizes), strides, dtype, self._shared)
        self._views[tensor] = (storage.span, offset, tensor.shape, strides, tensor.dtype)
        return tensor

    def identity(self, tensor: Tensor | Unreadable) -> Hashable:
        return self._views.get(tensor, id(tensor))

    def is_tensor(self, value: Any) -> bool:
        if isinstance(value, Instance):
            name = class_of(value)
            return super().is_tensor(value) or _is_old_tensor(name) or _is_packed(name)
        return isinstance(value, Persistent)

    def attributes(self, tensor: Any) -> list[Any]:
        if isinstance(tensor, Instance) and class_name(tensor.maker).endswith(_WITH_ATTRIBUTES):
            state = tensor.args[3]
            return list(state) if isinstance(state, tuple) else [state]
        return super().attributes(tensor)

    def storage(self, reference: Any) -> Storage:
        found = self._find(reference.key)
        if not isinstance(found, Storage):
            raise Damaged("a tensor has no storage")
        return found

    def persistent(self, reference: Persistent) -> Any:
        if class_name(reference) != "object" and reference.key[0] == "module":
            return Placeholder(class_name(reference))
        found = self._find(reference.key)
        if isinstance(found, Tensor):
            return found
        return view(found, 0, ((found.span.size - found.start) // found.dtype.itemsize,), (1,))

    def unknown(self, instance: Instance) -> Any:
        name = class_of(instance)
        if _is_old_tensor(name):
            return self._old_tensor(instance)
        if name.startswith("torch._utils._rebuild"):
            return Unreadable(_UNREADABLE.get(name.rpartition("_rebuild_")[2], "tensor of a special kind"))
        if _is_packed(name) or (
            name.startswith("torch.") and ".quantized." in name and isinstance(instance.state, tuple)
        ):
            return Unreadable("packed weights, as of a quantized layer")
        if name.startswith("torch.nested.") and name.endswith("._rebuild_njt"):
            return Unreadable(_UNREADABLE["nested_tensor"])
        if name.startswith("torch.nn.parameter.Uninitialized"):
            return Unreadable("tensor of a lazy module, which has no values")
        if name == "torch._dynamo.eval_frame.OptimizedModule" and instance.args and instance.state is None:
            return Placeholder(name, _merge_state({}, {"_orig_mod": self(instance.args[0])}))
        # A module's attributes are its state, the first half of that with `__slots__`, or as in torch.fx an argument.
        halves = instance.state if isinstance(instance.state, tuple) else (instance.state,)
        for part in (*halves, *instance.args):
            fields = self._fields(part)
            if "_parameters" in fields and "_modules" in fields:
                return Placeholder(
                    "torch.fx.GraphModule" if name.startswith("torch.fx.") else name, self._state_dict(fields)
                )
        fields = self._fields(instance.state)
        if name in self._script_state and fields:
            own = {key: self(fields[key]) for key in self._script_state[name] if key in fields}
            children = {
                key: self(value)
                for key, value in fields.items()
                if isinstance(value, Instance) and class_name(value.maker).startswith("__torch__.")
            }
            return Placeholder(name, _merge_state(own, children))
        return super().unknown(instance)

    def _fields(self, state: Any) -> dict[str, Any]:
        pairs = state.pairs if isinstance(state, Instance) else []
        self.spend(1 + len(pairs))
        return {key: value for key, value in pairs if isinstance(key, str)}

    def _old_tensor(self, instance: Instance) -> Any:
        """Rebuild a tensor or a parameter from before torch 0.4, when each was pickled as a class and a state."""
        parts = instance.state if isinstance(instance.state, tuple) else instance.args
        if len(parts) == 4 and isinstance(parts[0], Persistent) and isinstance(parts[2], tuple | Instance):
            return self.view(*parts)
        found = self(parts[0]) if parts else None
        return found if isinstance(found, Tensor) else Unreadable("tensor without data")

    def _state_dict(self, fields: dict[str, Any]) -> dict[str, Any]:
        transient = self(fields.get("_non_persistent_buffers_set", []))
        buffers = self(fields["_buffers"]) if "_buffers" in fields else {}
        own = self(fields["_parameters"]) | {key: buffers[key] for key in buffers if key not in transient}
        for key, value in self._fields(fields.get("_buffers")).items():
            if key in transient:
                self.derived.add(id(value))
        for key, value in fields.items():
            # Pruning, spectral norm and weight norm compute this attribute anew before each call.
            if f"{key}_orig" in own or (f"{key}_g" in own and f"{key}_v" in own):
                self.derived.add(id(value))
        return _merge_state(own, self(fields["_modules"]))


def _is_old_tensor(name: str) -> bool:
    return name.startswith("torch.") and name.endswith(("Tensor", ".Parameter", ".Variable"))


def _is_packed(name: str) -> bool:
    """Check for a C++ class, such as a quantized layer's packed weights. Its state has no names."""
    return name in ("torch.ScriptObject", "torch._C.ScriptObject") or name.startswith("__torch__.torch.classes.")


def _merge_state(own: dict[str, Any], children: dict[str, Any]) -> dict[str, Any]:
    state = {key: value for key, value in own.items() if value is not None}
    for name, child in children.items():
        contents = child.contents if isinstance(child, Placeholder) else None
        if isinstance(contents, dict):
            state |= {f"{name}.{key}": value for key, value in contents.items()}
        elif contents or isinstance(child, Unreadable):
            state[name] = child
    return state


_WITH_ATTRIBUTES = ("._rebuild_parameter_with_state", "._rebuild_from_type", "._rebuild_from_type_v2")
_UNREADABLE = {
    "sparse_tensor": "sparse tensor",
    "qtensor": "quantized tensor",
    "meta_tensor_no_storage": "meta tensor, which has no values",
    "nested_tensor": "nested tensor",
}


def _tensor(meaning: Any, instance: Instance) -> Any:
    reference, offset, shape, strides, *rest = instance.args
    dtype = None
    if class_name(instance.maker).endswith("v3"):
        name = class_name(rest.pop(2)).removeprefix("torch.")
        if name not in dtypes.NUMPY + dtypes.EXTENDED:
            return Unreadable(f"tensor of dtype {name}")
        dtype = dtypes.named(name)
    stored: Tensor = meaning.view(reference, offset, shape, strides, dtype)
    flags = meaning(rest[2]) if len(rest) > 2 else None
    if not flags:
        return stored

    def load() -> Array:
        # torch stores a conjugated or negated view as the original and a flag.
        values = stored.read().conj() if flags.get("conj") else stored.read()
        return -values if flags.get("neg") else values

    return Tensor(stored.shape, stored.dtype, load)


def _first_argument(meaning: Interpreter, instance: Instance) -> Any:
    return meaning(instance.args[0])


def _from_device(meaning: Interpreter, instance: Instance) -> Any:
    """Rebuild a tensor saved from a device such as a TPU. bfloat16 was stored as a wider type, so cast it back."""
    stored, name = meaning(instance.args[0]), class_name(instance.args[1]).removeprefix("torch.")
    if not isinstance(stored, Tensor) or name not in dtypes.NUMPY + dtypes.EXTENDED:
        return stored
    dtype = dtypes.named(name)
    return stored if dtype == stored.dtype else Tensor(stored.shape, dtype, lambda: stored.read().astype(dtype))


def _subclass(meaning: Interpreter, instance: Instance) -> Any:
    return meaning(Instance(instance.args[0], instance.args[2]))


_CONSTRUCTORS: dict[str, Constructor] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": _first_argument,
    "torch._utils._rebuild_parameter_with_state": _first_argument,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_xla_tensor": _from_device,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.Size": _first_argument,
    "torch.jit._pickle.build_intlist": _first_argument,
    "torch.jit._pickle.build_doublelist": _first_argument,
    "torch.jit._pickle.build_boollist": _first_argument,
    "torch.jit._pickle.build_tensorlist": _first_argument,
    "torch.jit._pickle.restore_type_tag": _first_argument,
}

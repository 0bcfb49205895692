"""Interpret a parsed pickle by imitating a short list of known constructors."""

import math
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from porter.formats import dtypes
from porter.formats.checkpoint import Array, Tensor, checked_shape, stored_tensor
from porter.formats.faults import MAX_NESTING, MAX_VALUES, Damaged, OverLimit
from porter.formats.tree import Placeholder, StateDict, Unreadable, is_plain
from porter.formats.unpickle import Blob, Global, Instance, Persistent, Python2Text

Constructor = Callable[["Interpreter", Instance], Any]
# Python refuses to print much longer integers, and torch.load to read them.
_MAX_INTEGER_BITS = 2000
_BYTES_PER_VALUE = 64
_ARRAYS = ("numpy.core.multiarray._reconstruct", "numpy.core.numeric._frombuffer", "jax._src.array._reconstruct_array")
_STRING_DTYPE = "numpy.core._internal._convert_to_stringdtype_kwargs"
# Constructors whose arguments are numbers in a layout that porter does not read.
_UNREAD = {
    "array.array": "array of Python's array module",
    "array._array_reconstructor": "array of Python's array module",
    "numpy.ma.core._mareconstruct": "masked array",
    "torch.storage._load_from_bytes": "torch storage that pickle wrote, not torch.save",
}


def class_name(maker: Any) -> str:
    """Return the dotted name of a pickled callable, normalised across Python and numpy versions."""
    if isinstance(maker, Persistent) and isinstance(maker.key, tuple):
        # Old torch stores a module's class together with its source code.
        maker = next((part for part in maker.key if isinstance(part, Global)), None)
    if not isinstance(maker, Global):
        return "object"
    name = maker.name.replace("numpy._core.", "numpy.core.")
    return name.replace("__builtin__.", "builtins.").replace("copy_reg.", "copyreg.")


def class_of(instance: Instance) -> str:
    """Return the name of an instance's class, looking through the `copyreg` helpers of older protocols."""
    name = class_name(instance.maker)
    return class_name(instance.args[0]) if name in ("copyreg._reconstructor", "copyreg.__newobj__") else name


def has_objects(dtype: Instance) -> bool:
    """Are the elements of an array of this pickled dtype pickled one by one?"""
    return class_name(dtype.maker) == _STRING_DTYPE or bool(dtype.state[7] & 1)


class Interpreter:
    """Turns parsed values into a tree of tensors, plain values and placeholders."""

    def __init__(self, constructors: Mapping[str, Constructor] | None = None) -> None:
        self._constructors = {**CONSTRUCTORS, **(constructors or {})}
        # id -> (parsed value, meaning, values under it). The parsed value is kept so that its id stays its own.
        self._known: dict[int, tuple[Any, Any, int]] = {}
        self._depth = self._values = 0
        #: The ids of parsed tensors that `state_dict()` would omit, such as non-persistent buffers.
        self.derived: set[int] = set()

    def known(self, value: Any) -> Any:
        """Return the result of interpreting this value earlier, or None."""
        return self._known[id(value)][1] if id(value) in self._known else None

    def is_tensor(self, value: Any) -> bool:
        """Could this parsed value stand for a tensor, readable or not?"""
        name = class_name(value.maker) if isinstance(value, Instance) else ""
        return (
            name in _ARRAYS or name in _UNREAD or name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild"))
        )

    def attributes(self, tensor: Any) -> list[Any]:
        """Return the extra Python attributes that were pickled with a tensor."""
        if isinstance(tensor, Instance) and isinstance(tensor.state, tuple) and class_name(tensor.maker) in _ARRAYS:
            return list(tensor.state[5:])
        return []

    def identity(self, tensor: Tensor | Unreadable) -> Hashable:
        """Return a key that is equal for tensors that view the same stored values."""
        return id(tensor)

    def spend(self, values: int) -> None:
        """Count values against a limit, since a small pickle can refer to a large container any number of times."""
        self._values += values
        if self._values > MAX_VALUES:
            raise OverLimit(f"its containers expand to more than {MAX_VALUES:,} values")

    def __call__(self, value: Any) -> Any:
        self.spend(1 + len(value) // _BYTES_PER_VALUE if isinstance(value, str | bytes) else 1)
        if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            return Placeholder(f"integer of {value.bit_length():,} bits")
        if is_plain(value):
            return str(value) if isinstance(value, Python2Text) else value
        if isinstance(value, Global):
            return Placeholder(class_name(value))
        if id(value) in self._known:
            _, meaning, size = self._known[id(value)]
            self.spend(size)
            return meaning
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise OverLimit(f"its containers are nested more than {MAX_NESTING} deep")
        before = self._values
        self._known[id(value)] = (value, Placeholder("a reference to its own container"), 0)
        meaning = self._meaning(value)
        self._known[id(value)] = (value, meaning, self._values - before)
        self._depth -= 1
        return meaning

    def _meaning(self, value: Any) -> Any:
        if isinstance(value, Blob):
            return self(value.value())
        if isinstance(value, list | tuple):
            return type(value)([self(item) for item in value])
        if isinstance(value, Persistent):
            return self.persistent(value)
        return self._constructors.get(class_name(value.maker), type(self).unknown)(self, value)

    def persistent(self, reference: Persistent) -> Any:
        return Placeholder("persistent object")

    def mapping(self, pairs: Any) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        for key, value in pairs:
            key = self(key)
            simple = is_plain(key) or (isinstance(key, tuple) and len(key) < 100 and all(map(is_plain, key)))
            found[key if simple else f"<key {len(found)}>"] = self(value)
        return found

    def unknown(self, instance: Instance) -> Any:
        name = class_name(instance.maker)
        if name in _UNREAD:
            return Unreadable(_UNREAD[name])
        if name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild")):
            return Unreadable("torch tensor that pickle wrote, not torch.save")
        if name == "copyreg._reconstructor" and class_name(instance.args[1]) in ("builtins.dict", "builtins.list"):
            # Before protocol 2, a subclass of a container gets its items as an argument.
            return Placeholder(class_name(instance.args[0]), self(instance.args[2]))
        name = class_of(instance)
        if instance.pairs:
            return Placeholder(name, self.mapping(instance.pairs))
        return Placeholder(name, self(instance.items or instance.state or instance.args))


def _dict(meaning: Interpreter, instance: Instance) -> Any:
    # Python 2 passes an OrderedDict its items as an argument.
    first = instance.args[0] if instance.args else None
    given = first if isinstance(first, list) else first.pairs if isinstance(first, Instance) else []
    items = meaning.mapping([*given, *instance.pairs])
    attributes = instance.state.pairs if isinstance(instance.state, Instance) else []
    meaning.spend(len(attributes))
    for name, value in attributes:
        if name == "_metadata" and isinstance(versions := meaning(value), dict):
            return StateDict(items, versions)
    return items


def _dtype(instance: Instance) -> dtypes.DType | None:
    """Return the pickled dtype, or None if it is not a number, string or object type, as with records and dates."""
    if class_name(instance.maker) == _STRING_DTYPE:
        return np.dtype("O")
    code = instance.args[0] if instance.args else None
    if isinstance(code, Global):
        name = code.name.rpartition(".")[2]
        return dtypes.named(name) if name in dtypes.EXTENDED + dtypes.NUMPY else None
    if not isinstance(code, str) or not re.fullmatch(r"[biufcOSU]\d{0,6}", code):
        return None
    order = instance.state[1] if instance.state else "="
    return np.dtype("O" if code[0] == "O" else (order if order in ("<", ">") else "=") + code)


def _raw(data: Any) -> Blob | bytes:
    """Extract an array's bytes, however the pickle protocol encoded them."""
    if isinstance(data, Instance) and class_name(data.maker) in ("builtins.bytes", "builtins.bytearray"):
        data = data.args[0] if data.args else b""
    if isinstance(data, Instance) and class_name(data.maker) == "_codecs.encode":
        data = data.args[0]
    if isinstance(data, str):
        return data.raw if isinstance(data, Python2Text) else data.encode("latin-1")
    if not isinstance(data, Blob | bytes):
        raise Damaged("a pickled array has no data")
    return data


def _in_memory(data: Blob | bytes) -> bytes:
    if isinstance(data, bytes):
        return data
    raw = data.span.read().tobytes()
    return raw.decode().encode("latin-1") if data.kind == "text" else raw


def _array(meaning: Interpreter, sizes: Any, kind: Instance, fortran: bool, data: Any) -> Any:
    shape, dtype = checked_shape(meaning(sizes)), _dtype(kind)
    if dtype is None:
        is_time = kind.args[:1] in (("M8",), ("m8",))
        return Placeholder("numpy.ndarray") if is_time else Unreadable("array of records or of an unknown dtype")
    if dtype.kind == "O":
        return meaning(data[0] if shape == () else data)
    raw, size = _raw(data), math.prod(shape) * dtype.itemsize
    if isinstance(raw, Blob) and raw.kind == "text":
        fits = size <= raw.span.size <= 2 * size
    else:
        fits = size == (len(raw) if isinstance(raw, bytes) else raw.span.size)
    if not fits:
        raise Damaged(f"a pickled array of shape {shape} has the wrong amount of data")

    def load() -> Array:
        return np.frombuffer(bytearray(_in_memory(raw)), dtype).reshape(shape, order="F" if fortran else "C")

    if isinstance(raw, bytes) or not dtypes.is_numeric(dtype):
        meaning.spend(size // _BYTES_PER_VALUE)
    if not dtypes.is_numeric(dtype):
        meaning.spend(math.prod(shape) if size else 0)
        return dtypes.strings(load()) if size else []
    if isinstance(raw, Blob) and raw.kind != "text":
        return stored_tensor(raw.span, shape, dtype, fortran=fortran)
    return Tensor(shape, dtype if dtype.isnative else dtype.newbyteorder("="), load)


def _reconstruct(meaning: Interpreter, instance: Instance) -> Any:
    # The oldest states lack the leading version, and a subclass appends its attributes.
    shape, kind, fortran, data = instance.state[:5][-4:]
    return _array(meaning, shape, kind, bool(fortran), data)


def _jax_array(meaning: Interpreter, instance: Instance) -> Any:
    """Rebuild a JAX array, whose arguments are those of a pickled numpy array."""
    return meaning(Instance(*instance.args[:3]))


def _frombuffer(meaning: Interpreter, instance: Instance) -> Any:
    data, kind, shape, order, *axes = instance.args
    stored = _array(meaning, shape, kind, order == "F", data)
    if order != "K" or not isinstance(stored, Tensor):
        return stored
    permutation = checked_shape(axes[0])
    if sorted(permutation) != list(range(len(stored.shape))):
        raise Damaged("a pickled array has an impossible axis order")
    shape = tuple(stored.shape[axis] for axis in permutation)
    return Tensor(shape, stored.dtype, lambda: stored.read().transpose(permutation))


def _scalar(meaning: Interpreter, instance: Instance) -> Any:
    dtype = _dtype(instance.args[0])
    if dtype is None or dtype.kind == "O":
        return Placeholder("numpy scalar")
    if not dtype.itemsize:
        return ""
    value = dtypes.strings(np.frombuffer(meaning(_in_memory(_raw(instance.args[1]))), dtype, 1))[0]
    return value if is_plain(value) else float(value)


def _bytes(meaning: Interpreter, instance: Instance) -> Any:
    given = instance.args[0] if instance.args else b""
    return meaning(_in_memory(_raw(instance))) if not isinstance(given, int | list) else Placeholder("bytes")


def _sequence(meaning: Interpreter, instance: Instance) -> Any:
    return [*meaning(instance.args[0] if instance.args else []), *meaning(instance.items)]


def _complex(meaning: Interpreter, instance: Instance) -> Any:
    return complex(*meaning(instance.args))


CONSTRUCTORS: dict[str, Constructor] = {
    "builtins.complex": _complex,
    "builtins.dict": _dict,
    "collections.OrderedDict": _dict,
    "collections.defaultdict": _dict,
    "collections.Counter": _dict,
    "builtins.set": _sequence,
    "builtins.frozenset": _sequence,
    "builtins.list": _sequence,
    "collections.deque": _sequence,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "_codecs.encode": _bytes,
    "numpy.core.multiarray._reconstruct": _reconstruct,
    "jax._src.array._reconstruct_array": _jax_array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _frombuffer,
}

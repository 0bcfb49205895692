"""torch's zip container, written since 1.6, and TorchScript archives."""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from porter.formats import dtypes, zips
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.faults import Damaged, check_header_size
from porter.formats.on_demand import TORCH_PICKLE
from porter.formats.pickle_audit import audited
from porter.formats.pickle_writer import Raw, call, dump, encode, named
from porter.formats.spans import File, Span
from porter.formats.torch_objects import STORAGE_DTYPES, Storage, TorchInterpreter, storage_dtype
from porter.formats.tree import Placeholder, flatten, report, report_members
from porter.formats.unpickle import Parser

# torch.load skips members that it does not know, so a bare state dict can still carry porter's note.
_NOTE = "porter.json"
# What torch writes besides the pickles and their storages: facts about the file, code, and a trace's example inputs.
_NO_WEIGHTS = re.compile(
    r"byteorder|version|\.format_version|\.storage_alignment|\.data/(version|serialization_id)|porter\.json"
    r"|code/.*|bytecode\.pkl|(callstack_debug_map|mobile_debug_handles|delegated_debug_info)\.pkl"
    r"|traced_inputs(\.pkl|/.*)"
)


def read(path: Path) -> Checkpoint:
    return read_within(File(path).whole())


def read_within(archive: Span) -> Checkpoint:
    """Read what `torch.save` wrote, whether it is a whole file or part of a larger one."""
    if not zips.is_zip(archive.peek(4)):
        raise Damaged(f"a part of {archive.file.path.name} is not what torch.save writes")
    everything = zips.members_within(archive)
    root = next(filter(None, map(TORCH_PICKLE.fullmatch, everything)))[1]
    members = {name.removeprefix(root): span for name, span in everything.items()}
    big_endian = is_big_endian(members)
    script_state = _script_state(members)
    unread = {name: span for name, span in members.items() if not _NO_WEIGHTS.fullmatch(name)}

    def load(name: str) -> Checkpoint:
        def find(key: Any) -> Storage:
            if not isinstance(key[2], str) or f"{name}/{key[2]}" not in members:
                raise Damaged("a tensor's storage is missing from the archive")
            return Storage(members[f"{name}/{key[2]}"], storage_dtype(key[1]), big_endian=big_endian)

        if members[f"{name}.pkl"].file.size < members[f"{name}.pkl"].size:
            check_header_size(members[f"{name}.pkl"].size, "its compressed pickle")
        parser = Parser(unread.pop(f"{name}.pkl"))
        found = audited(TorchInterpreter(find, script_state), parser.parse(), parser.dropped)
        for reference in parser.references:
            if isinstance(reference.key, tuple) and len(reference.key) > 2 and isinstance(reference.key[2], str):
                unread.pop(f"{name}/{reference.key[2]}", None)
        return found

    checkpoint = load("data")
    if "constants.pkl" in members:
        checkpoint = _with_constants(checkpoint, load("constants"))
    report_members(checkpoint, unread)
    if _NOTE in members:
        checkpoint.metadata["porter"] = zips.read_header(members[_NOTE], _NOTE).decode()
    return checkpoint


def is_big_endian(members: dict[str, Span]) -> bool:
    return "byteorder" in members and zips.read_header(members["byteorder"], "byteorder") == b"big"


def _with_constants(module: Checkpoint, constants: Checkpoint) -> Checkpoint:
    """Add a TorchScript module's constants. Freezing turns weights into constants, as does tracing a free tensor."""
    if not constants.tensors and not constants.unreadable:
        return module
    if module.tensors and not constants.unreadable and all(value.shape == () for value in constants.tensors.values()):
        module.notes.append(f"{len(constants)} scalar constants of the TorchScript code are not listed.")
        return module
    state = module.tree.contents if isinstance(module.tree, Placeholder) else None
    if not module.tensors and not module.unreadable:
        both = flatten({"constants": constants.tree})
    elif isinstance(state, dict) and "constants" not in state:
        both = flatten(Placeholder(module.tree.kind, {**state, "constants": constants.tree}))
    else:
        report(module, "constants.pkl", "constants of the TorchScript code")
        return module
    both.unreadable |= module.unreadable | {f"constants/{name}": kind for name, kind in constants.unreadable.items()}
    both.notes += module.notes
    return both


def _script_state(members: dict[str, Span]) -> dict[str, list[str]]:
    """Find each TorchScript class's parameter and buffer names by searching its source text."""
    state: dict[str, list[str]] = {}
    for name, span in members.items():
        if name.startswith("code/") and name.endswith(".py"):
            module, current = name[5:-3].replace("/", "."), ""
            for line in zips.read_header(span, name).decode().splitlines():
                if declared := re.match(r"class (\w+)\(Module\)", line):
                    state[current := f"{module}.{declared[1]}"] = []
                elif current and line.startswith(("  __parameters__ =", "  __buffers__ =")):
                    state[current] += re.findall(r'"([^"]*)"', line)
    return state


def write(checkpoint: Checkpoint, path: Path) -> None:
    dtypes.require_held(checkpoint.tensors, dtypes.NUMPY + dtypes.EXTENDED, "a torch file")
    storages: dict[Tensor, int] = {}
    classes = {dtype: f"{name}Storage" for name, dtype in STORAGE_DTYPES.items()}

    def rebuild(tensor: Tensor) -> Raw:
        key, dtype = str(storages.setdefault(tensor, len(storages))), dtypes.name_of(tensor.dtype)
        typed = dtype in classes
        kind = named("torch", classes[dtype]) if typed else named("torch.storage", "UntypedStorage")
        count = tensor.size if typed else tensor.nbytes
        storage = Raw([*encode(("storage", kind, key, "cpu", count)), pickle.BINPERSID])
        strides = [1]
        for size in reversed(tensor.shape):
            strides.insert(0, strides[0] * max(size, 1))
        arguments = (storage, 0, tensor.shape, tuple(strides[1:]), False, call(named("collections", "OrderedDict")))
        if typed:
            return call(named("torch._utils", "_rebuild_tensor_v2"), *arguments)
        return call(named("torch._utils", "_rebuild_tensor_v3"), *arguments, named("torch", dtype))

    def contents() -> Iterator[tuple[str, int, Any]]:
        tree = checkpoint.tensors if checkpoint.tree is None else checkpoint.tree
        small = {"data.pkl": b"".join(dump(tree, 2, rebuild)), "byteorder": b"little", "version": b"3\n"}
        if isinstance(note := checkpoint.metadata.get("porter"), str):
            small[_NOTE] = note.encode()
        for name, data in small.items():
            yield f"archive/{name}", len(data), [data]
        for tensor, key in storages.items():
            yield f"archive/data/{key}", tensor.nbytes, tensor.chunks()

    zips.write_zip(path, contents())

"""What `torch.save` wrote into a part of a larger file."""

from typing import Any

from porter.formats import zips
from porter.formats.faults import Damaged, Unsupported
from porter.formats.spans import Span
from porter.formats.torch_objects import Storage, TorchInterpreter, storage_dtype
from porter.formats.unpickle import Parser


def load(span: Span) -> Any:
    if not zips.is_zip(span.peek(4)):
        raise Unsupported(f"a part of {span.file.path.name} is not what torch.save writes")
    members = {name.partition("/")[2]: member for name, member in zips.members_within(span).items()}
    big_endian = is_big_endian(members)

    def find(key: Any) -> Storage:
        if not isinstance(key[2], str) or f"data/{key[2]}" not in members:
            raise Damaged("a tensor's storage is missing from the archive")
        return Storage(members[f"data/{key[2]}"], storage_dtype(key[1]), big_endian=big_endian)

    return TorchInterpreter(find)(Parser(members["data.pkl"]).parse())


def is_big_endian(members: dict[str, Span]) -> bool:
    return "byteorder" in members and zips.read_header(members["byteorder"], "byteorder") == b"big"

"""The settings of a source's layer or operation. One that no reader asks for cannot slip by."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from porter.network.steps import Untranslatable


class Settings(Mapping[str, Any]):
    def __init__(self, values: Mapping[str, Any], chosen: Iterable[str] = ()) -> None:
        """`chosen` names those that are not at their defaults."""
        self._values, self._unread = values, dict.fromkeys(chosen)

    def __getitem__(self, name: str) -> Any:
        self._unread.pop(name, None)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def ignore(self, *names: str) -> None:
        for name in names:
            self._unread.pop(name, None)

    def require_all_read(self) -> None:
        if self._unread:
            raise Untranslatable(f"it has no translator that reads its {', '.join(self._unread)}")

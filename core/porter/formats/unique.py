"""Make names unique where a file gives several tensors the same one."""

import collections


class UniqueNames:
    """Appends `#2`, `#3` and so on to a repeated name."""

    def __init__(self) -> None:
        self._uses: collections.Counter[str] = collections.Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while self._uses[name]:
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
        self._uses[name] = 1
        return name

"""Names for tensors that a file does not tell apart."""

import collections


class UniqueNames:
    """A name that comes again gets `#2`, then `#3`."""

    def __init__(self) -> None:
        self._uses: collections.Counter[str] = collections.Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while self._uses[name]:
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
        self._uses[name] = 1
        return name

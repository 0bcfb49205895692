"""Account for the fields of a config: each is used, has no effect on inference, or stops the port."""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from porter.declare.listing import Listing
from porter.support.errors import PorterError, some

Config = Mapping[str, Any]
_LONGEST_VALUE = 60
#: No model has a size or a factor near this, and products of such numbers stay finite.
_LARGEST = 10**15


class Fields(dict[str, Any]):
    """A config that remembers which of its fields were read."""

    def __init__(self, values: object, where: str, *, nulls: bool = False) -> None:
        """Wrap a config. Unless `nulls` is set, a null counts as absent, as it does in timm and image processors."""
        if not isinstance(values, Mapping):
            raise PorterError(f"has {_short(values)} as its {where}, which must be a JSON object. Correct it.")
        super().__init__({key: value for key, value in values.items() if nulls or value is not None})
        self.where = where
        self.used: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.used.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.used.add(key)
        return super().get(key, default)

    def _unread(self) -> list[str]:
        return [key for key, value in self.items() if key not in self.used and value is not None]

    def spelled(self, keys: Iterable[str]) -> str:
        return some([f"{key}={_short(dict.get(self, key))}" for key in keys], 6)

    def invalid(self, key: str, wanted: str) -> PorterError:
        is_text = isinstance(dict.get(self, key), str)
        advice = "It is text, in quotes. Correct it." if is_text else "Correct it."
        return PorterError(f"has {self.spelled([key])} in its {self.where}, which must be {wanted}. {advice}")

    def positive(self, key: str, default: float) -> float:
        value: float = self.get(key, default)
        if not _is_number(value) or value <= 0:
            raise self.invalid(key, "a positive number")
        if value > _LARGEST:
            raise self.invalid(key, f"at most {_LARGEST:.0e}")
        return value

    def count(self, key: str, default: int) -> int:
        value = self.get(key)
        if value is None:
            return default
        if not _is_number(value) or value <= 0 or value % 1:
            raise self.invalid(key, "a positive whole number")
        return int(self.positive(key, default))

    def choice(self, key: str, meanings: Mapping[Any, Any], default: object) -> Any:
        """Look up the field's value in `meanings`, and raise if the plugin does not support that value."""
        value = self.get(key, default)
        if isinstance(value, list | dict) or value not in meanings:
            known = some([str(name) for name in meanings], 8)
            raise PorterError(f"has {self.spelled([key])} in its {self.where}. The plugin ports only: {known}.")
        return meanings[value]

    def per_channel(self, key: str, default: object = None, *, divisor: bool = False) -> list[float] | None:
        value = self.get(key, default)
        if value is None:
            return None
        values = list(value) if isinstance(value, list | tuple) else [value]
        if len(values) not in (1, 3) or not all(map(_is_number, values)) or (divisor and 0 in values):
            raise self.invalid(key, "one number or three, and not 0" if divisor else "one number or three")
        return values * (3 // len(values))

    def require(self, fixed: Config, plugin: str) -> None:
        self.used.update(fixed)
        if changed := departures(self, fixed):
            raise PorterError(f"has {self.spelled(changed)} in its {self.where}, which {plugin} does not port.")

    def confirm(self, expected: Config) -> None:
        """Check that the unread fields agree with `expected`, the config that the tensors imply."""
        for key, value in expected.items():
            if key in self._unread() and not _same_size(self[key], value):
                raise PorterError(
                    f"has {self.spelled([key])} in its {self.where}, but the plugin makes a model with {key}={value} "
                    "from its tensors. If the config is out of date, correct it."
                )

    def account(self, listing: Listing, harmless: Iterable[str], *, strict: bool) -> None:
        """Report the fields that are neither read nor `harmless`: as an error if `strict`, and otherwise as a note."""
        globs = tuple(harmless)
        rest = [key for key in self._unread() if not _matches(key, globs)]
        stray = [key for key in rest if not _matches(key, listing.leave)]
        if stray and strict:
            raise PorterError(
                f"has {self.spelled(stray)} in its {self.where}, which porter does not know and so cannot port. "
                f"If that has no effect on inference, add --option leave={','.join(stray)}"
            )
        if rest:
            listing.note(f"Not read from its {self.where}, so taken to have no effect: {self.spelled(rest)}.")


def departures(config: Config, fixed: Config) -> dict[str, Any]:
    """Return the fields that differ from their `fixed` value. A frozenset lists several allowed values."""
    found = {}
    for key, value in fixed.items():
        allowed = list(value) if isinstance(value, frozenset) else [value]
        if not any(allowed):
            allowed.append(None)  # another way to say "off"
        if key in config and config[key] not in allowed:
            found[key] = config[key]
    return found


def _same_size(stated: object, expected: object) -> bool:
    """Compare two sizes, where a square may be written as one number or as two."""
    if isinstance(expected, tuple):
        expected = list(expected)
    return stated in (expected, [expected, expected])


def _is_number(value: object) -> bool:
    is_finite_float = isinstance(value, float) and math.isfinite(value)
    return is_finite_float or (isinstance(value, int) and not isinstance(value, bool))


def _matches(key: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(key, glob) for glob in globs)


def _short(value: object) -> str:
    text = str(value) or "''"
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"

"""The rounding in long sums. A nudge leaves it as it is, so measured noise does not show it."""

import math
import re

from porter.running.trace import Call, Trace

_SUMS = re.compile(r"^(Reduce)?(Mean|Sum)$|Av(era)?ge?_?Pool", re.IGNORECASE)
_LAST_PLACE, _MOST = 2.0**-23, 5e-5
# Equal terms round the same way, so their errors add up. This is an eighth of the worst case.
_DRIFT = _LAST_PLACE / 16


def _terms(call: Call) -> int:
    # torch, whose channels come first, sums in pairs and loses next to nothing.
    if not call.conventions.channels_last:
        return 1
    if call.kind == "group_norm":
        groups = call.config.get("groups", 1)
        return int(call.inputs[0][0].size // (groups if groups > 0 else call.inputs[0].shape[-1]))
    return call.inputs[0].size // max(call.outputs[0].size, 1) if _SUMS.search(call.label) else 1


def rounding(source: Trace, *, repeats: bool) -> float:
    """Relative, for the longest sum of a run. `repeats` is for inputs with a flat region, as derived ones have."""
    terms = max((_terms(call) for call in source.calls if call.inputs and call.outputs), default=1)
    return min(max(math.sqrt(terms) * _LAST_PLACE, terms * _DRIFT if repeats else 0), _MOST)

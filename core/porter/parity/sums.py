"""The rounding in long sums. A nudge leaves it as it is, so measured noise does not show it."""

import math
import re

from porter.running.trace import Trace

_SUMS = re.compile(r"^(Reduce)?(Mean|Sum)$|Av(era)?ge?_?Pool", re.IGNORECASE)
_LAST_PLACE, _MOST = 2.0**-23, 5e-5
# Equal terms round the same way, so their errors add up. This is an eighth of the worst case.
_DRIFT = _LAST_PLACE / 16


def rounding(source: Trace, *, repeats: bool) -> float:
    """Relative, for the longest sum of a run. `repeats` is for inputs with a flat region, as derived ones have."""
    sums = [call for call in source.calls if _SUMS.search(call.label) and call.inputs and call.outputs]
    terms = max((call.inputs[0].size // max(call.outputs[0].size, 1) for call in sums), default=1)
    return min(max(math.sqrt(terms) * _LAST_PLACE, terms * _DRIFT if repeats else 0), _MOST)

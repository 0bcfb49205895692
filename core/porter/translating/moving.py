"""The shortest code that puts a tensor's axes in another order."""

from porter.translating.spelling import call
from porter.translating.values import Order, Value


def rearranged(value: Value, order: Order) -> str:
    """Axes of length 1 are dropped and added again, so that they never cause a permute."""
    long = [axis for axis in value.order if value.shape[axis] != 1]
    stays_in_order = long == [axis for axis in order if axis in long]
    sizes = [value.shape[axis] for axis in order]
    if len(long) == 1 and None not in sizes:
        return call(f"{value}.reshape", *(size if size == 1 else -1 for size in sizes))
    kept = [axis for axis in value.order if axis in order]
    if stays_in_order and kept != [axis for axis in order if axis in kept]:
        kept = long
    text = value.code
    if dropped := [dim for dim, axis in enumerate(value.order) if axis not in kept]:
        text = call(f"{text}.squeeze", dropped[0] if len(dropped) == 1 else dropped)
    dims = [kept.index(axis) for axis in order if axis in kept]
    moved = [dim for dim, origin in enumerate(dims) if dim != origin]
    if moved:
        text = call(f"{text}.transpose", *moved) if len(moved) == 2 else call(f"{text}.permute", *dims)
    added = [dim for dim, axis in enumerate(order) if axis not in kept]
    if len(added) == 1:
        return call(f"{text}.unsqueeze", added[0])
    if added:
        return f"{text}[{', '.join('None' if dim in added else ':' for dim in range(added[-1] + 1))}]"
    return text

"""A tolerance that nobody stated leaves the judging to the noise."""


class _Unstated(float):
    """Reads as any other number, but can be told from a 1e-4 that someone wrote."""


TOLERANCE: float = _Unstated(1e-4)


def is_stated(tolerance: float) -> bool:
    return not isinstance(tolerance, _Unstated)

"""This module builds a case from a model and a lossy conversion of it."""

import sources
from case import Case, check_right_port, relative_error


def lossy_case(source, inputs, precision, convert, *, faulty_model=None, faulty_convert=None, places=(), kinds=()):
    """Build a case whose fault, if any, is in the model before its conversion or in the conversion itself.

    A conversion takes a model, its inputs and the stem of a file name, and returns the target.
    """
    is_right = faulty_model is None and faulty_convert is None
    target = (faulty_convert or convert)(source if faulty_model is None else faulty_model, inputs, "target")

    def check():
        expected, actual = sources.run(source, inputs), sources.run(target, inputs)
        if is_right:
            error = check_right_port(actual, expected, precision)
            assert error > 1e-5, "The conversion lost nothing."
            return f"output off by {error:.1e}"
        twin = sources.run(convert(source, inputs, "twin"), inputs)
        rounding, error = check_right_port(twin, expected, precision), relative_error(actual, expected)
        measured = f"output off by {error:.1e}, its twin by {rounding:.1e}"
        if faulty_model is None:
            assert error > 3 * rounding, f"The faulty conversion does little harm: {measured}."
            return measured
        fault = relative_error(sources.run(faulty_model, inputs), expected)
        assert fault > 1e-3 and relative_error(actual, twin) > 0, f"The fault of {fault:.1e} is too small."
        return f"{measured}, the fault alone by {fault:.1e}"

    return Case(source, target, inputs, precision, is_right, places, kinds, check)

"""Arithmetic on lengths that are not known must give what it gives on numbers."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from porter.network import sizes

HEIGHT, WIDTH = sizes.new_length(), sizes.new_length()
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
LEAVES = st.sampled_from([HEIGHT, WIDTH]) | st.integers(-4, 6)
KINDS = st.sampled_from([*OPERATORS, "min", "max", "==", "<", "truncated"])
TREES = st.recursive(LEAVES, lambda inner: st.tuples(KINDS, inner, inner), max_leaves=6)


def value_of(tree, lengths):
    if not isinstance(tree, tuple):
        return lengths.get(tree, tree)
    kind, left, right = tree[0], *(value_of(side, lengths) for side in tree[1:])
    return OPERATORS[kind](left, right) if kind in OPERATORS else sizes.combined(kind, left, right)


@given(TREES, st.integers(1, 9), st.integers(1, 9))
def test_a_formula_has_the_value_of_its_arithmetic(tree, height, width):
    lengths = {HEIGHT: height, WIDTH: width}
    try:
        expected = value_of(tree, lengths)
    except ZeroDivisionError:
        return
    assert sizes.computed(value_of(tree, {}), lengths) == expected


def test_what_cancels_leaves_a_number():
    assert (4 * HEIGHT * WIDTH) // (WIDTH * HEIGHT) == 4
    assert (HEIGHT + 3 + WIDTH % 2) - (HEIGHT + WIDTH % 2) == 3

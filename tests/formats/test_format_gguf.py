"""The writer of GGUF files and the stacks of experts, on random input. The `gguf` package is the judge."""

from pathlib import Path

import gguf
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from porter.formats import gguf_blocks, gguf_files, gguf_writer, stacks
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.gguf_blocks import BF16, F16, F32, Q8_0, Encoded

NAMES = st.text("abc.", min_size=1, max_size=6)
SCALARS = [st.booleans(), st.integers(0, 2**31 - 1), st.floats(width=32, allow_nan=False), st.text(min_size=1)]
VALUES = st.one_of(*SCALARS, *(st.lists(scalar, min_size=1, max_size=4) for scalar in SCALARS))
SHAPES = st.tuples(st.lists(st.integers(1, 5), max_size=2), st.sampled_from([32, 96])).map(
    lambda two: (*two[0], two[1])
)


def random_values(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@given(
    st.dictionaries(NAMES, VALUES), st.dictionaries(NAMES, st.tuples(SHAPES, st.sampled_from([F32, F16, BF16, Q8_0])))
)
def test_both_readers_get_what_was_written(keys, described):
    path = Path("random.gguf")
    tensors = {name: Encoded.of(Tensor.of(random_values(shape)), kind) for name, (shape, kind) in described.items()}
    gguf_writer.write(path, gguf_writer.entries({"general.architecture": "toy", **keys}), tensors)
    theirs, ours = gguf.GGUFReader(path), gguf_files.contents(path)
    assert {key: theirs.fields[key].contents() for key in keys} == {key: ours.get(key) for key in keys} == keys
    assert [tensor.name for tensor in theirs.tensors] == list(described)
    for tensor in theirs.tensors:
        shape, kind = described[tensor.name]
        blocks = gguf.quants.quantize(random_values(shape), gguf.GGMLQuantizationType[kind.name])
        assert tensor.data.tobytes() == blocks.tobytes()
        expected = gguf.quants.dequantize(blocks, tensor.tensor_type)
        assert np.array_equal(ours.tensors[tensor.name].in_float32().read(), expected)


@given(st.integers(1, 9000), st.lists(st.integers(0, 9000 * 128), max_size=5))
def test_bands_do_not_depend_on_where_the_chunks_end(rows, cuts):
    values = random_values((rows, 32))
    chunks = np.split(values.reshape(-1).view(np.uint8), sorted(cuts))
    tensor = Tensor(values.shape, values.dtype, lambda: values, lambda: iter(chunks))
    assert np.array_equal(np.concatenate(list(gguf_blocks.bands_of(tensor))), values)


@given(st.integers(1, 12), st.integers(1, 3), st.randoms())
def test_experts_stack_in_the_order_of_their_numbers_and_split_again(count, rows, random):
    stack = stacks.Stack("experts.both", ("experts.{}.gate", "experts.{}.up"))
    whole = random_values((count, 2, rows, 4))
    pieces = [
        (f"layer.experts.{number}.{role}", whole[number, place])
        for number in range(count)
        for place, role in enumerate(("gate", "up"))
    ]
    random.shuffle(pieces)
    joined = stacks.joined(Checkpoint({name: Tensor.of(values) for name, values in pieces}), [stack])
    assert list(joined) == ["layer.experts.both"]
    assert np.array_equal(joined["layer.experts.both"], whole.reshape(count, 2 * rows, 4))
    again = stacks.split(joined.tensors, [stack])
    assert len(again) == len(pieces) and all(np.array_equal(again[name].read(), values) for name, values in pieces)

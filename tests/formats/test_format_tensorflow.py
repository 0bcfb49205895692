"""TensorFlow's checkpoints and graphs, against TensorFlow."""

import struct
from pathlib import Path

import cramjam
import numpy as np
import pytest
import tensorflow as tf

import porter
from formats_kit import DTYPES, case, command, read, refused, sample
from helpers import same_bits
from porter.formats import tf_table, wire

v1 = tf.compat.v1
HELD = [dtype for dtype in DTYPES if not dtype.endswith("fnuz") and dtype != "float8_e8m0fnu"]
SAVED = [dtype for dtype in HELD if "float8" not in dtype]


def by_tensorflow(prefix):
    reader = tf.train.load_checkpoint(prefix)
    kinds = reader.get_variable_to_dtype_map()
    return {name: reader.get_tensor(name) for name, kind in kinds.items() if kind != tf.string}


def save_v2(prefix, tensors, slices=None):
    values = [tf.constant(one) for one in tensors.values()]
    tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=list(tensors), shape_and_slices=slices or [""] * len(values), tensors=values
    )


def save_v1(name, tensors, slices=None):
    values = [tf.constant(one) for one in tensors.values()]
    tf.raw_ops.SaveSlices(
        filename=name, tensor_names=list(tensors), shapes_and_slices=slices or [""] * len(values), data=values
    )


def test_v2_dtypes_and_strings():
    wanted = {dtype: sample(dtype) for dtype in SAVED} | {"scalar": sample(shape=()), "empty": sample(shape=(0, 2))}
    save_v2("model.ckpt", wanted | {"note": "héllo", "words": ["a", "b"]})
    same_bits(read("model.ckpt"), wanted)
    assert porter.open("model.ckpt").metadata == {"note": "héllo", "words": "(strings)"}


def test_v1_dtypes():
    kinds = [
        "float16",
        "float32",
        "float64",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "bool",
        "complex64",
        "complex128",
    ]
    wanted = {dtype: sample(dtype) for dtype in kinds} | {"scalar": sample(shape=())}
    save_v1("model.ckpt", wanted | {"note": "text"})
    assert porter.open("model.ckpt").format == "tf-v1"
    same_bits(read("model.ckpt"), wanted)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("axis", [0, 1])
def test_sharded_and_partitioned_variables(version, axis):
    wanted = {"embedding": sample(shape=(200, 9000 if axis else 3)), "bias": sample(shape=(4,))}
    Path("run").mkdir()
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        for number, (name, values) in enumerate(wanted.items()):
            with tf.device(f"/cpu:{number}"):
                partitioner = v1.fixed_size_partitioner(3, axis) if name == "embedding" else None
                v1.get_variable(name, initializer=tf.constant(values), partitioner=partitioner)
        session.run(v1.global_variables_initializer())
        v1.train.Saver(sharded=True, write_version=version).save(session, "run/model.ckpt", write_meta_graph=False)
    shards = sorted(Path("run").glob("*-of-*"))
    assert len(shards) == 2
    for path in ["run", "run/model.ckpt", "run/checkpoint", *shards]:
        same_bits(read(path), wanted)
    shards[-1].unlink()
    refused("run/model.ckpt", "is missing|does not exist")


def test_v1_slices_across_shards():
    whole = sample(shape=(4, 3))
    save_v1("model-00000-of-00002", {"w": whole[:1]}, ["4 3 0,1:-"])
    save_v1("model-00001-of-00002", {"w": whole[1:]}, ["4 3 1,3:-"])
    for path in ("model", "model-?????-of-00002", "model-00001-of-00002", "."):
        same_bits(read(path), {"w": whole})
    Path("model-00001-of-00002").unlink()
    refused("model", "shard model-00001-of-00002 is missing")


def test_v1_shard_named_00000_of_00001():
    save_v1("export-00000-of-00001", {"w": sample()})
    same_bits(read("export"), {"w": sample()})


@pytest.mark.parametrize("save", [save_v1, save_v2])
def test_slices_must_cover_the_tensor(save):
    save("model.ckpt", {"w": sample()}, ["4 3 0,2:-"])
    refused("model.ckpt", "slices of w do not cover it")


def test_overlapping_slices_of_the_right_total_are_refused():
    save_v1("model-00000-of-00002", {"w": sample()}, ["4 3 0,2:-"])
    save_v1("model-00001-of-00002", {"w": sample()}, ["4 3 1,2:-"])
    refused("model", "slices of w do not cover it")


def test_snappy_compressed_index_blocks():
    save_v2("model.ckpt", {f"layer_{number}/weights": sample(seed=number) for number in range(30)})
    wanted, data = by_tensorflow("model.ckpt"), bytearray()

    def block(entries):
        plain = b"".join(
            b"\0" + wire.encode_varint(len(key)) + wire.encode_varint(len(value)) + key + value
            for key, value in entries
        )
        packed = bytes(cramjam.snappy.compress_raw(plain + struct.pack("<II", 0, 1))) + b"\1"
        handle = wire.encode_varint(len(data)) + wire.encode_varint(len(packed) - 1)
        data.extend(packed + struct.pack("<I", tf_table.masked(tf_table.crc32c(packed))))
        return handle

    items = list(tf_table.SortedTable(Path("model.ckpt.index")).items())
    index = [(part[-1][0], block(part)) for part in (items[:9], items[9:])]
    footer = (block([]) + block(index)).ljust(40, b"\0") + Path("model.ckpt.index").read_bytes()[-8:]
    Path("model.ckpt.index").write_bytes(data + footer)
    same_bits(by_tensorflow("model.ckpt"), wanted)
    same_bits(read("model.ckpt"), wanted)


def module():
    root = tf.Module()
    root.head = tf.Module()
    root.head.w = tf.Variable(sample(), name="dense/kernel")
    return root


def test_an_object_graph_shows_real_names():
    prefix = tf.train.Checkpoint(model=module()).save("run/ckpt")
    checkpoint = porter.open("run")
    same_bits(checkpoint, by_tensorflow(prefix))
    assert checkpoint.real_names["model/head/w/.ATTRIBUTES/VARIABLE_VALUE"] == "dense/kernel"


def test_a_saved_model_by_any_of_its_paths():
    tf.saved_model.save(module(), "served/12")
    for path in (
        "served",
        "served/12",
        "served/12/saved_model.pb",
        "served/12/variables",
        "served/12/variables/variables",
    ):
        same_bits(read(path), by_tensorflow("served/12/variables/variables"))
    Path("served/12/variables/variables.index").unlink()
    refused("served/12", "variables.index is missing")


def test_a_frozen_graph():
    wanted = {dtype: sample(dtype) for dtype in HELD} | {f"one_{dtype}": np.full((), 3).astype(dtype) for dtype in HELD}
    with tf.Graph().as_default() as graph:
        v1.placeholder(tf.float32, name="input")
        for name, values in wanted.items():
            tf.constant(values, name=name)
        v1.constant([1.0, 2.0], shape=(2, 2), name="filled")
        tf.constant("text", name="label")
    wanted["filled"] = np.float32([[1, 2], [2, 2]])
    Path("frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    same_bits(read("frozen.pb"), wanted)
    with v1.Session(graph=graph) as session:
        builder = v1.saved_model.Builder("saved")
        builder.add_meta_graph_and_variables(session, ["serve"])
        builder.save()
    same_bits(read("saved"), wanted)


def test_a_constant_that_claims_too_much():
    graph = v1.GraphDef()
    tensor = graph.node.add(name="huge", op="Const").attr["value"].tensor
    tensor.dtype = tf.float32.as_datatype_enum
    tensor.tensor_shape.dim.add(size=1 << 40)
    Path("frozen.pb").write_bytes(graph.SerializeToString())
    refused("frozen.pb", "past a limit: a tensor expands")


def test_tensorflow_reads_what_porter_writes():
    wanted = {dtype: sample(dtype) for dtype in SAVED} | {"scalar": sample(shape=()), "empty": sample(shape=(0, 2))}
    # Enough names for several blocks of the index.
    wanted |= {f"权重/{'long' * 100}/{number}": sample(seed=number).T for number in range(1500)}
    porter.save(wanted, "out.ckpt")
    same_bits(by_tensorflow("out.ckpt"), wanted)


@pytest.mark.parametrize("dtype", sorted(set(DTYPES) - set(SAVED)))
def test_float8_is_kept_or_refused_by_name(dtype):
    if dtype in HELD:
        porter.save({"w": sample(dtype)}, "out.ckpt")
        assert tf.train.load_checkpoint("out.ckpt").get_variable_to_dtype_map()["w"].name == dtype
        same_bits(read("out.ckpt"), {"w": sample(dtype)})
    else:
        with pytest.raises(porter.PorterError, match=rf"cannot hold w \({dtype}\)"):
            porter.save({"w": sample(dtype)}, "out.ckpt")


def test_an_older_v1_file_cannot_shadow_the_output():
    save_v1("out.ckpt", {"old": sample()})
    porter.save({"new": tf.Variable(sample())}, "in.npz")
    assert "out.ckpt already exists" in command("convert", "in.npz", "out.ckpt", status=2).err
    command("convert", "in.npz", "out.ckpt", "--force")
    same_bits(read("out.ckpt"), {"new": sample()})


def test_any_file_of_a_bundle_names_it():
    case("tf1_data_file_sharded")
    for path in [".", "checkpoint", "model.ckpt-250", *Path().glob("model.ckpt-250.*")]:
        same_bits(read(path), by_tensorflow("model.ckpt-250"))


def test_zero_tensors_is_an_error():
    save_v2("model.ckpt", {"note": "text"})
    refused("model.ckpt", "holds no tensors")


@pytest.mark.parametrize(
    ("named", "step", "note"),
    [
        ("/old/machine/model.ckpt-9", 9, "which the folder's `checkpoint` file names"),
        (r"C:\\old\\model.ckpt-9", 9, "which the folder's `checkpoint` file names"),
        ("model.ckpt-99", 10, "names model.ckpt-99, which is not here"),
    ],
)
def test_a_stale_checkpoint_file(named, step, note):
    for number in (9, 10):
        save_v2(f"model.ckpt-{number}", {"step": number})
    Path("checkpoint").write_text(f'model_checkpoint_path: "{named}"\n')
    assert read(".")["step"] == step
    shown = command("inspect", ".").out
    assert note in shown and f"Read model.ckpt-{step}.index" in shown

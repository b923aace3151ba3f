"""Reshards, reductions and exchanges on the simulated TPU, against unsharded TensorFlow."""

import itertools
import math
import re

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, compare, kinds, layout
from tests.tpu.simulator import tpu_strategy
from tf_dtensor_rewrite.collectives import abstract, xla

pytestmark = pytest.mark.tpu

SPECS = ["--", "x-", "-y", "xy", "yx", "(xy)-", "(yx)-", "-(yx)"]
DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 bfloat16 float16 float64 complex64"
COLLECTIVE = r"hlo\.(all_reduce|reduce_scatter|all_gather|all_to_all|collective_permute)\b"


def collectives(tpu):
    return re.findall(COLLECTIVE, "".join(tpu.modules))


@pytest.mark.parametrize(
    ("kind", "fn", "specs", "out"),
    [
        ("all_reduce", tf.matmul, ["-y", "y-"], "--"),
        ("reduce_scatter", tf.matmul, ["-y", "y-"], "y-"),
        ("all_gather", tf.identity, ["y-"], "--"),
        ("all_to_all", tf.identity, ["y-"], "-y"),
    ],
)
def test_each_collective_is_the_one_of_xla(tpu, mesh, kind, fn, specs, out):
    inputs = [T((8, 64), specs[0]), *(T((64, 8), spec) for spec in specs[1:])]
    assert kinds(compare(fn, *inputs, mesh=mesh, out=out)) == collectives(tpu) == [kind]


def test_swapping_blocks_is_one_permute(tpu, mesh):
    compare(tf.identity, T((16, 2), "(xy)-"), mesh=mesh, out="(yx)-", tol=0)
    assert collectives(tpu) == ["collective_permute"]


@pytest.mark.parametrize("shape", [(16, 8), (11, 5), (3, 1)])
@pytest.mark.parametrize("source", SPECS)
def test_every_reshard_keeps_the_bits(tpu, mesh, source, shape):
    compare(lambda x: [x] * len(SPECS), T(shape, source), mesh=mesh, out=",".join(SPECS), tol=0)
    assert len(tpu.modules) == 1


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_dtype_is_gathered_dealt_and_permuted(tpu, mesh, dtype):
    inputs = [T((8, 4), spec, dtype) for spec in ("y-", "y-", "(xy)-")]
    compare(lambda *xs: xs, *inputs, mesh=mesh, out="--,-y,(yx)-", tol=0)
    assert set(collectives(tpu)) == {"all_gather", "all_to_all", "collective_permute"}


@pytest.mark.parametrize("dtype", DTYPES.split()[1:])
def test_every_dtype_is_summed_and_scattered(tpu, mesh, dtype):
    x = T((4, 8), "y-", dtype, value=np.arange(32).reshape(4, 8) % 5)
    compare(lambda *xs: [tf.reduce_sum(x, 0) for x in xs], x, x, mesh=mesh, out="-,y")
    assert set(collectives(tpu)) == {"all_reduce", "reduce_scatter"}


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_padding_stays_out_of_reductions(tpu, mesh, dtype):
    def reductions(x):
        numbers = [reduce(x - 9, 0) for reduce in (tf.reduce_max, tf.reduce_min, tf.reduce_prod)]
        return [*numbers, tf.reduce_any(x > 1, 0), tf.reduce_all(x > 0, 0), tf.argmax(x, 0)]

    compare(reductions, T((5, 3), "yx", dtype), mesh=mesh)


MOVES = {
    "shift": lambda x: x[1:],
    "middle": lambda x: x[3:9, 2:],
    "row": lambda x: x[7],
    "stride": lambda x: x[1::3, ::2],
    "backwards": lambda x: x[::-1, ::-2],
    "empty": lambda x: x[4:4],
    "pad": lambda x: tf.pad(x, [[2, 3], [1, 0]], constant_values=7),
    "concat": lambda x: tf.concat([x, x[:5] * 2], 0),
    "roll": lambda x: tf.roll(x, [3, -1], [0, 1]),
    "reshape": lambda x: tf.reshape(x, [x.shape[1], -1]),
    "spread": lambda x: tf.gradients(x[1::3, ::-2] ** 2, x),
}


@pytest.mark.parametrize(("shape", "spec"), [((16, 8), "yx"), ((13, 7), "yx"), ((19, 3), "(yx)-")])
def test_slices_and_their_kin_keep_the_bits(tpu, mesh, shape, spec):
    program = compare(lambda x: [f(x) for f in MOVES.values()], T(shape, spec), mesh=mesh, tol=0)
    assert "exchange" in kinds(program) and "collective_permute" in collectives(tpu)


@pytest.mark.parametrize("move", ["shift", "middle", "stride", "backwards", "pad", "reshape"])
def test_permutes_move_about_what_the_plan_says(mesh, monkeypatch, move):
    received, permute = np.zeros(8), xla.permute

    def counted(b, value, pairs):
        received[[receiver for _, receiver in pairs]] += value.nbytes
        return permute(b, value, pairs)

    monkeypatch.setattr(xla, "permute", counted)
    spec = dr.TensorSpec((101, 38), tf.float32, layout("yx", mesh))
    program = dr.function(MOVES[move]).lower(spec)
    assert program.graph_def.node
    exchanges = [node for node in program.graph.walk() if node.op == abstract.EXCHANGE]
    planned = sum(map(abstract.bytes_received, exchanges))
    assert (planned <= received).all() and (received <= planned * 4 / 3).all()


@pytest.mark.parametrize("axes", [{"x": 3}, {"x": 2, "y": 2, "z": 2}])
def test_a_mesh_may_have_any_shape(tpu, axes):
    mesh = dr.Mesh(axes, strategy=tpu_strategy(range(math.prod(axes.values()))))
    orders = [f"({''.join(order)})-" for order in itertools.permutations(axes)]
    out = ",".join([*orders, "-x"])
    x = T((10, 4), orders[0])
    compare(lambda x: [x - tf.reduce_mean(x)] * (len(orders) + 1), x, mesh=mesh, out=out)

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.graph_defs import Handwritten, shapes
from tests.oracle import T, compare, layout

MESH = dr.Mesh({"x": 2, "y": 4})
STRICT = dr.Config(uneven="error")
GATHER, SCATTER = "DTensorAllGather", "DTensorAllScatter"


def imported(g, config=None):
    """With no passes, only the import's verifiers run."""
    assert dr.grappler_like.rewrite(g.graph_def, [], outputs=["y"], config=config) == g.graph_def


def annotated(shape, spec, dtype=tf.float32, **attributes):
    g = Handwritten()
    g.float_op("h", "Neg", g.placeholder("x", shape))
    g.op("y", "Relayout", "h", T=dtype, layout=layout(spec, MESH), **attributes)
    return g


def collective(op, before, after, local, result=None, whole=None):
    g = Handwritten()
    attributes = {"input_layout": layout(before, MESH), "output_layout": layout(after, MESH)}
    attributes |= {"_output_shapes": shapes(result)} if result else {}
    attributes |= {"_global_shape": shapes(whole)} if whole else {}
    g.float_op("y", op, g.placeholder("x", local), **attributes)
    return g


def test_a_layout_has_the_rank_of_its_tensor():
    with pytest.raises(dr.LayoutError, match=r"rank 1.*Relayout 'y' has rank 2"):
        imported(annotated([8, 4], "x"))


def test_the_layout_of_a_handle_has_the_rank_of_its_variable():
    def variable(spec):
        g, shape = Handwritten(), tf.TensorShape([8, 4])
        g.op("y", "VarHandleOp", dtype=tf.float32, shape=shape, _layout=(layout(spec, MESH),))
        return g

    imported(variable("x-"))
    with pytest.raises(dr.LayoutError, match=r"rank 0.*variable.*rank 2"):
        imported(variable(""))


@pytest.mark.parametrize("shape", [None, [None, 4]])
def test_an_unknown_rank_or_size_is_skipped(shape):
    imported(annotated(shape, "xy"), STRICT)


@pytest.mark.parametrize("change", [{"dtype": tf.int32}, {"_output_shapes": shapes([4, 8])}])
def test_an_annotation_keeps_the_type_of_its_input(change):
    with pytest.raises(dr.LayoutError, match="must keep the type"):
        imported(annotated([8, 4], "x-", **change))


def test_uneven_blocks_are_padded_unless_they_are_refused():
    imported(annotated([8, 6], "xy"))
    with pytest.raises(dr.LayoutError, match="dimension 1 has size 6, which its 4 shards"):
        imported(annotated([8, 6], "xy"), STRICT)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (tf.square, T((10,), "y")),
        (lambda v: v.assign_add(tf.ones(10)), T((10,), "y", variable=True)),
        (lambda x: dr.relayout(x, layout("y", MESH)), T((10,), "x")),
        (lambda x: dr.copy_to_mesh(x, layout("y", dr.Mesh({"y": 4}))), T((10,), "x")),
    ],
)
def test_a_function_refuses_uneven_arguments_variables_and_pins_on_request(fn, x):
    compare(fn, x, mesh=MESH)
    with pytest.raises(dr.LayoutError, match="dimension 0 has size 10, which its 4 shards"):
        compare(fn, x, mesh=MESH, config=STRICT)


def test_even_blocks_pass_although_their_local_sizes_do_not_divide():
    compare(lambda x: x @ tf.transpose(x), T((4, 6), "yx"), mesh=MESH, config=STRICT)


def test_a_rank_that_only_the_arguments_settle_is_checked():
    pin = tf.function(
        lambda x: dr.relayout(x, layout("x", MESH)), input_signature=[tf.TensorSpec(None)]
    )
    with pytest.raises(dr.LayoutError, match=r"rank 1.*test_verifiers\.py:\d+ has rank 2"):
        dr.function(pin)(np.ones((2, 2), np.float32))


@pytest.mark.parametrize(
    "case",
    [
        (GATHER, "xy", "x-", [4, 2], [4, 8]),
        (GATHER, "(xy)", "x", [1], [4], [8]),
        (GATHER, "y", "-", [3], [10], [10]),
        (GATHER, "x-", "--", [4, None]),
        (GATHER, "x-", "--", None),
        (SCATTER, "x-", "xy", [4, 8], [4, 2], [8, 8]),
        (SCATTER, "x", "(xy)", [4], [1]),
    ],
)
def test_sound_collectives_pass(case):
    imported(collective(*case))


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ((GATHER, "x-", "-", [4, 8]), "equal rank"),
        ((SCATTER, "-", "x-", [4]), "equal rank"),
        ((GATHER, "x", "y", [4]), "prefix"),
        ((GATHER, "-", "x", [4]), "prefix"),
        ((GATHER, "(xy)", "y", [4]), "prefix"),
        ((SCATTER, "x", "-", [4]), "prefix"),
        ((SCATTER, "y", "(xy)", [4]), "prefix"),
        ((GATHER, "x", "-", [4, 4]), "input of .* has rank 2"),
        ((GATHER, "x", "-", [4], [4]), "output of .* local size of 8"),
        ((GATHER, "x", "-", [4], [16], [16]), "input of .* local size of 8"),
        ((SCATTER, "-", "y", [8], [4]), "output of .* local size of 2"),
    ],
)
def test_unsound_collectives_are_refused(case, cause):
    with pytest.raises(dr.LayoutError, match=cause):
        imported(collective(*case))

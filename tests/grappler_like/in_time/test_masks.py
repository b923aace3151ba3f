import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, compare
from tf_dtensor_rewrite.graph import Builder, Graph
from tf_dtensor_rewrite.grappler_like.in_time import masks

pytestmark = pytest.mark.usefixtures("small_chunks")

LENGTH = 96
ROWS, COLUMNS = np.ogrid[:LENGTH, :LENGTH]
CAUSAL = ROWS >= COLUMNS
MESH = {"x": 2}


def operand(**changes):
    value = T((2, LENGTH, 4)).array(seed=len(changes))
    for place, item in changes.get("items", {}).items():
        value[place] = item
    return T(value.shape, "x--", value=value * changes.get("scale", 1))


def attention(mask, masked=-1e9, adds=False):
    def attend(q, k, v):
        scores = tf.matmul(q, k, transpose_b=True)
        if adds:
            return tf.nn.softmax(scores + np.where(mask, 0, masked).astype(np.float32)) @ v
        return tf.nn.softmax(tf.where(mask, scores, masked)) @ v

    return attend


def with_gradient(attend):
    def both(*qkv):
        with tf.GradientTape() as tape:
            tape.watch(qkv)
            output = attend(*qkv)
        return output, *tape.gradient(output, qkv, output)

    return both


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(
    "mask",
    [CAUSAL, CAUSAL & (ROWS - COLUMNS < 20), ROWS // 30 == COLUMNS // 30, CAUSAL & (ROWS % 40 > 0)],
    ids=["causal", "window", "documents", "rows masked in full"],
)
def test_skipping_columns_changes_no_result(mask, adds):
    x = T((2, LENGTH, 4), "x--")
    program = compare(with_gradient(attention(mask, adds=adds)), x, x, x, mesh=MESH, tol=1e-3)
    assert sum(node.op == "Case" for node in program.graph.walk()) == 2


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_shows_in_rows_that_mask_it(bad, adds):
    fine, last_is_bad = operand(), operand(items={(0, LENGTH - 1, 0): bad})
    attend = with_gradient(attention(CAUSAL, -np.inf, adds))
    for inputs in [(fine, fine, last_is_bad), (fine, last_is_bad, fine), (last_is_bad, fine, fine)]:
        compare(attend, *inputs, mesh=MESH, tol=1e-3)


def test_scores_that_outweigh_an_added_mask_are_not_skipped():
    large = T((2, LENGTH, 4), "x--", value=T((2, LENGTH, 4), dtype="int32", high=200).array())
    compare(attention(CAUSAL, -1e4, adds=True), large, large, operand(), mesh=MESH)


def test_causal_attention_computes_five_eighths_of_the_scores(monkeypatch):
    widths, on_columns = [], masks._on_columns

    def counted(outer, columns, operands, results, width, full_width):
        branch = on_columns(outer, columns, operands, results, width, full_width)
        b = Builder(branch.nodes).at(branch.nodes[-1])
        branch.results = [b.AddV2(b.ZerosLike(value), float(width)) for value in branch.results]
        widths.append(width)
        return Graph(branch.params, branch.nodes, branch.results)

    monkeypatch.setattr(masks, "_on_columns", counted)
    x = T((2, LENGTH, 4), "x--").sharded(dr.Mesh(MESH))
    assert dr.function(attention(CAUSAL))(x, x, x).numpy().mean() / LENGTH == pytest.approx(
        5 / 8, 0.05
    )
    assert widths == [24, 48, 72, 96]


def test_nothing_is_skipped_if_a_result_needs_the_masked_scores():
    def penalised(q, k, v):
        scores = tf.matmul(q, k, transpose_b=True)
        weights = tf.nn.softmax(tf.where(CAUSAL, scores, -1e9))
        return (weights + 0.01 * scores) @ v

    program = compare(penalised, operand(), operand(), operand(), mesh=MESH)
    assert [node.op for node in program.graph.walk() if node.regions] == ["While"]

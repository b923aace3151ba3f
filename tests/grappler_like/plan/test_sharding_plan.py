import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import layout
from tf_dtensor_rewrite.cost.model import traffic_model
from tf_dtensor_rewrite.grappler_like.expand.expand import expand
from tf_dtensor_rewrite.grappler_like.expand.spmd_program import verify_program
from tf_dtensor_rewrite.grappler_like.plan.plan_sharding import plan_sharding
from tf_dtensor_rewrite.grappler_like.plan.sharding_plan import Divided, Reshard
from tf_dtensor_rewrite.grappler_like.plan.verify_plan import verify_plan

MESH = dr.Mesh.abstract({"x": 4})


@pytest.fixture
def plan():
    """That of a product of a sharded batch and a sharded weight."""
    graphs = {}
    config = dr.Config(after_pass=lambda name, graph: graphs.update({name: graph.copy()}))
    specs = [dr.TensorSpec([rows, 64], tf.float32, layout("x-", MESH)) for rows in (512, 64)]
    dr.function(lambda x, w: x @ w, config=config).lower(*specs)
    return plan_sharding(graphs["propagate_layouts"], traffic_model(8))


def test_a_plan_holds_each_reshard_and_each_assignment(plan):
    gather, product = plan.steps
    assert isinstance(gather, Reshard) and gather.results[0].layout == layout("--", MESH)
    assert isinstance(product, Divided) and product.assignment.axes == {"m": ("x",)}
    assert [node.op for node in expand(plan).graph.nodes] == ["DTensorAllGather", "MatMul"]


def test_the_verifier_finds_a_missing_reshard(plan):
    plan.steps[1].operands = plan.params
    with pytest.raises(AssertionError, match="operand 1 does not lie as its factors do"):
        verify_plan(plan)


def test_the_verifier_finds_a_step_out_of_order(plan):
    plan.steps.reverse()
    with pytest.raises(AssertionError, match="not made"):
        verify_plan(plan)


def test_the_programs_verifier_finds_a_collective_of_the_wrong_shape(plan):
    program = expand(plan)
    program.graph.nodes[0].output.shape = (32, 64)
    with pytest.raises(AssertionError, match="shape that its groups give"):
        verify_program(program)


def test_an_op_whose_rule_cannot_divide_a_large_operand_is_listed():
    spec = dr.TensorSpec([1024, 1024], tf.float32, layout("x-", MESH))
    with pytest.warns(dr.report.FallbackWarning, match="Cholesky"):
        program = dr.function(tf.linalg.cholesky).lower(spec)
    assert [(f.op, f.bytes) for f in program.fallbacks] == [("Cholesky", 4 << 20)]

import numpy as np
import pytest
import tensorflow as tf

from tests.cli.models import MEGATRON, assert_same, normal, save, signature
from tests.cli.test_saved_model import serve_in_session


@pytest.mark.parametrize("backend", ["local", "raw_ops"])
def test_a_sharded_batch_may_have_any_size(mlp, convert, backend):
    flags = ("--mesh=data=2,model=2", *MEGATRON[1:], "--layout=x=data,", f"--collectives={backend}")
    path = convert(mlp, *flags, "--verify")
    old, new = signature(mlp), signature(path)
    assert "[data, -]" in convert.printed.out and "all_gather" not in convert.printed.out
    assert new.structured_input_signature == old.structured_input_signature
    assert [y.shape.as_list() for y in new.outputs] == [y.shape.as_list() for y in old.outputs]
    for batch in (5, 0, 1, 2, 64):
        assert_same(new(x=normal(batch, 6)), old(x=normal(batch, 6)))
    served = serve_in_session(path, "serving_default", x=normal(3, 6).numpy())
    np.testing.assert_allclose(served["y"], old(x=normal(3, 6))["y"], 1e-5, 1e-5)


class Ranker(tf.Module):
    """It pairs `ids` with `mask`, mixes the batch's rows, and has `items` of another number."""

    def __init__(self):
        self.table = tf.Variable(normal(9, 4), name="table")
        specs = [([None, None], tf.int32, "ids"), ([None, None], tf.float32, "mask")]
        specs += [([None, 4], tf.float32, "items")]
        self.__call__ = tf.function(self.forward, [tf.TensorSpec(*spec) for spec in specs])

    def forward(self, ids, mask, items):
        users = tf.reduce_sum(tf.gather(self.table, ids) * mask[..., None], 1)
        users -= tf.reduce_mean(users, 0)
        return {"scores": tf.nn.softmax(users @ tf.transpose(items)), "flat": tf.reshape(ids, [-1])}


def test_sizes_are_equal_only_where_the_model_pairs_them(tmp_path, convert):
    source = save(Ranker(), tmp_path / "ranker")
    new = signature(convert(source, "--mesh=data=4", "--layout=ids|mask|items=data,"))
    for users, length, items in [(5, 3, 7), (1, 1, 2), (9, 4, 1)]:
        ids = tf.constant(np.arange(users * length, dtype=np.int32).reshape(users, length) % 9)
        inputs = {"ids": ids, "mask": normal(users, length), "items": normal(items, 4)}
        assert_same(new(**inputs), signature(source)(**inputs))
    with pytest.raises(tf.errors.InvalidArgumentError, match="0 of ids and 0 of mask"):
        new(**inputs | {"mask": normal(10, 4)})

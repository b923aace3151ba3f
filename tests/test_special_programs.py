"""Programs that the importer or XLA could easily misread."""

import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import T, compare


def test_a_function_called_by_name_gives_each_of_its_outputs():
    def ctc(logits):
        labels = tf.ones([3, 2], tf.int32)
        return tf.nn.ctc_loss(labels, logits, [2, 1, 2], [5, 5, 4], logits_time_major=False)

    compare(ctc, T((3, 5, 5), "x--"))


@pytest.mark.parametrize(
    "mask", [lambda p: tf.cast(p, tf.float32), lambda p: tf.where(p, 1.0, 0.0)]
)
def test_a_fused_mask_does_not_hide_what_is_not_finite(mask):
    values = T((1024, 512), "x-", value=np.resize([np.nan, -np.inf, 1, -1], 512))
    compare(lambda x: mask(x * 2 > 0) * x * 3 + 1, values)

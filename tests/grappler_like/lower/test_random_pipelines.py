"""Models that wander over three meshes at random, with skip connections and several losses."""

import random

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.stages import SCHEDULES, check_training, meshes, rows


def check_seed(seed):
    rng, stages = random.Random(seed), meshes(3)
    path = [stages[0], *rng.choices(stages, k=rng.randint(2, 5))]

    def loss(x, *weights):
        rng, values, losses = random.Random(seed), [x], []
        for mesh, weight in zip(path, weights):
            a, b = rng.choice(values[-2:]), rng.choice(values)
            join = rng.choice([tf.add, lambda a, b: tf.concat([a[:, :2], b[:, 2:]], 1)])
            y = tf.tanh(
                join(*(dr.copy_to_mesh(v, rng.choice(layouts(mesh))) for v in (a, b))) @ weight
            )
            if rng.random() < 0.1:
                y -= tf.reduce_mean(y, 0)
            y = tf.concat([y[:, 3:], 2 * y[:, :3]], 1) if rng.random() < 0.3 else y
            values.append(tf.stop_gradient(y) if rng.random() < 0.2 else y)
            losses.append(tf.reduce_mean(tf.square(y if rng.random() < 0.4 else weight)))
        return tf.add_n([*losses, tf.reduce_mean(y)])

    options = {"schedule": rng.choice(SCHEDULES), "collectives": rng.choice(["local", "raw_ops"])}
    config = dr.Config(microbatches=rng.randint(2, 5), fuse=False, **options)
    specs = rng.choice([(None, None), ("x", None), (None, "x")])
    check_training(loss, path, config, rng.choice([10, 16]), specs)


def layouts(mesh):
    return [rows(mesh), dr.Layout([None, "x"], mesh)]


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))]
)
def test_any_path_gives_the_unsharded_answer(seed):
    check_seed(seed)

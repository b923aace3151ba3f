"""A small training run that resumes from its last checkpoint, on any mesh or on none."""

import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, layout

STEPS = 9


def train(folder, mesh=None):
    """Yields each step's number and loss, and saves after it."""

    def variable(value, spec):
        return dr.Variable(value, layout(spec, mesh)) if mesh else tf.Variable(value)

    weights = [variable(T((6, 7)).array(), "-y"), variable(T((7, 3)).array(), "y-")]
    momenta = [variable(tf.zeros([6, 7]), "xy"), variable(tf.zeros([7, 3]), "(yx)-")]
    steps = tf.Variable(0)
    examples = T((21, 6)).array(), T((21, 3)).array()
    data = tf.data.Dataset.from_tensor_slices(examples).shuffle(21, seed=1).batch(8).repeat()
    batches = iter(dr.distribute_dataset(data, layout("x-", mesh)) if mesh else data)

    @(dr.function if mesh else tf.function)
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.tanh(x @ weights[0]) @ weights[1] - y))
        for weight, momentum, gradient in zip(weights, momenta, tape.gradient(loss, weights)):
            weight.assign_sub(0.1 * momentum.assign(0.9 * momentum + gradient))
        steps.assign_add(1)
        return loss

    state = tf.train.Checkpoint(weights=weights, momenta=momenta, steps=steps, batches=batches)
    manager = tf.train.CheckpointManager(state, folder, max_to_keep=2)
    manager.restore_or_initialize()
    while steps < STEPS:
        yield int(steps), float(step(*next(batches)))
        manager.save()

"""Times `lower` without tracing, as the graph and the mesh grow.

python -m benchmarks.lowering
"""

import time

import tensorflow as tf

import tf_dtensor_rewrite as dr
from tf_dtensor_rewrite.graph import Value
from tf_dtensor_rewrite.graph.importer import import_graph
from tf_dtensor_rewrite.grappler_like import pipeline

WIDTH = 4096


def training_step(x: tf.Tensor, weights: list[list[tf.Tensor]]) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(weights)
        for up, down in weights:
            mean, variance = tf.nn.moments(x, [-1], keepdims=True)
            x += tf.nn.gelu((x - mean) * tf.math.rsqrt(variance + 1e-5) @ up) @ down
        loss = tf.reduce_mean(x * x)
    flat = tf.nest.flatten(weights)
    return [w - 0.1 * g for w, g in zip(flat, tape.gradient(loss, flat))]


def main() -> None:
    for layers in (110, 1100):
        spec = tf.TensorSpec([WIDTH, WIDTH])
        function = tf.function(training_step, autograph=False)
        graph = function.get_concrete_function(spec, [[spec, spec]] * layers).graph
        graph_def = graph.as_graph_def(add_shapes=True)
        for axes in ({"data": 2, "model": 4}, {"data": 64, "model": 16}):
            mesh = dr.Mesh.abstract(axes)
            specs = [["data", None], *[["data", "model"], ["model", "data"]] * layers]
            inputs = {
                tensor.op.name: Value(tf.float32, (WIDTH, WIDTH), layout=dr.Layout(each, mesh))
                for tensor, each in zip(graph.inputs, specs, strict=True)
            }
            start = time.perf_counter()
            imported = import_graph(graph_def, [t.name for t in graph.outputs], inputs=inputs)
            program = pipeline.partition(pipeline.simplify(imported), mesh, dr.Config())
            print(
                f"{len(graph_def.node):7,} nodes on {mesh.size:5,} devices: "
                f"{time.perf_counter() - start:6.2f} s, {len(program.nodes):,} nodes a device"
            )


if __name__ == "__main__":
    main()

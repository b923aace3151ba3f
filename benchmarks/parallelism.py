"""Plans one Llama's training step under each kind of parallelism, on eight abstract devices.

python -m benchmarks.parallelism
"""

import keras
import keras_hub
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tf_dtensor_rewrite.keras import Parallel

GIB = 2**30
TOKENS = tf.TensorSpec([16, 2048], tf.int32)
KINDS = {
    "data": ({"data": 8}, Parallel(), {}),
    "optimizer": ({"data": 8}, Parallel(optimizer="data"), {}),
    "fsdp": ({"data": 8}, Parallel(fsdp="data"), {}),
    "fsdp in groups": ({"host": 2, "data": 4}, Parallel(fsdp="data"), {}),
    "tensor": ({"model": 8}, Parallel(tensor="model"), {}),
    "tensor and fsdp": ({"data": 4, "model": 2}, Parallel(tensor="model", fsdp="data"), {}),
    "stages": ({"stage": 4, "data": 2}, Parallel(stages="stage"), {"microbatches": 8}),
    "fsdp in 8 GiB": ({"data": 8}, Parallel(fsdp="data"), {"memory_limit": 8 * GIB}),
}


def plan(axes: dict[str, int], parallel: Parallel, config: dr.Config) -> dr.Program:
    batch_axes = [axis for axis in axes if axis in ("host", "data")]
    with dr.keras.scope(dr.Mesh.abstract(axes), parallel, batch_axis=batch_axes, config=config):
        backbone = keras_hub.models.Llama3Backbone(
            vocabulary_size=32000,
            num_layers=16,
            hidden_dim=2048,
            intermediate_dim=8192,
            num_query_heads=32,
            num_key_value_heads=8,
        )
        model = keras_hub.models.Llama3CausalLM(backbone)
    model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return dr.keras.lower(model, {"token_ids": TOKENS, "padding_mask": TOKENS}, TOKENS)


def main() -> None:
    keras.config.set_dtype_policy("mixed_bfloat16")
    print(f"{'':16}{'state, GiB':>12}{'peak, GiB':>12}{'received, GiB':>15}")
    for name, (axes, parallel, options) in KINDS.items():
        program = plan(axes, parallel, dr.Config(**options))
        held = program.memory_by_kind
        state = (held["weights"] + held["optimizer state"]).max()
        peak, received = program.peak_bytes_per_device, program.bytes_per_device
        print(f"{name:16}{state / GIB:12.1f}{peak / GIB:12.1f}{received / GIB:15.1f}", flush=True)


if __name__ == "__main__":
    main()

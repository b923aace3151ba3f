"""Plans a training step of Llama 3.1 405B on 512 devices, on a machine that has none of them.

The model is keras-hub's, unchanged. It is cut into 8 pipeline stages, and within each stage its
weights are sharded 8 ways for FSDP and 8 ways for tensor parallelism.

    python examples/plan_llama_405b.py [--layers 126] [--html plan.html]
"""

import argparse
import pathlib

import keras
import keras_hub
import tensorflow as tf

import tf_dtensor_rewrite as dr

BATCH, TOKENS, MICROBATCHES = 256, 8192, 32
WITHIN_A_STAGE = {
    "token_embedding/embeddings": ["model", "data"],
    "reverse_embeddings": ["data", "model"],
    "(query|key|value)/kernel": ["data", "model", None],
    "attention_output/kernel": ["model", None, "data"],
    "(gate|intermediate)_dense/kernel": ["data", "model"],
    "output_dense/kernel": ["model", "data"],
}


def plan(layers, memory_limit):
    keras.config.set_dtype_policy("mixed_bfloat16")
    mesh = dr.Mesh.abstract({"stage": 8, "data": 8, "model": 8})
    layouts = dr.keras.Parallel(stages="stage", overrides=WITHIN_A_STAGE)
    config = dr.Config(microbatches=MICROBATCHES, memory_limit=memory_limit)
    with dr.keras.scope(mesh, layouts, batch_axis="data", config=config):
        backbone = keras_hub.models.Llama3Backbone(
            vocabulary_size=128256,
            num_layers=layers,
            hidden_dim=16384,
            intermediate_dim=53248,
            num_query_heads=128,
            num_key_value_heads=8,
        )
        model = keras_hub.models.Llama3CausalLM(backbone)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=keras.optimizers.AdamW(), loss=loss, weighted_metrics=None)
    tokens = tf.TensorSpec([BATCH, TOKENS], tf.int32)
    return dr.keras.lower(model, {"token_ids": tokens, "padding_mask": tokens}, tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=126)
    parser.add_argument("--gib", type=float, default=72.7, help="the memory of a device")
    parser.add_argument("--html", type=pathlib.Path, help="where to write the plan's page")
    flags = parser.parse_args()
    program = plan(flags.layers, flags.gib * 2**30)
    print(program)
    if flags.html:
        flags.html.write_text(program.to_html())

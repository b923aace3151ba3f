"""Shards a pretrained language model over four devices, generates with it and fine-tunes it.

    python examples/keras_language_model.py
    python examples/keras_language_model.py --preset hf://HuggingFaceTB/SmolLM2-135M-Instruct

The unsharded model does the same first, and the script fails if the two differ. It needs the
`keras-hub` extra, and downloads the model.
"""

import argparse
import collections
import gc

import keras
import keras_hub
import numpy as np

import tf_dtensor_rewrite as dr

DEVICES = 4
PROMPTS = ["The capital of France is", "A matrix can be split"]
CORPUS = [
    "A mesh arranges devices along named axes, and a layout maps dimensions to those axes.",
    "Each device holds one block of every weight and of the optimizer's state.",
    "A product of two sharded matrices leaves partial sums, which the devices then add up.",
    "The sharded model gives the answers that the plain model gives on one device.",
]

TENSOR_PARALLEL = {
    "embedding/embeddings": ["devices", None],
    "(query|key|value)/kernel": [None, "devices", None],
    "attention_output/kernel": ["devices", None, None],
    "(intermediate|gate)_dense/kernel": [None, "devices"],
    "output_dense/kernel": ["devices", None],
}


def distribute(model: keras.Model, parallelism: str) -> None:
    mesh = dr.Mesh({"devices": DEVICES})
    if parallelism == "fsdp":
        dr.keras.distribute(model, mesh, "fsdp", batch_axis="devices")
        return
    layouts = dict(TENSOR_PARALLEL)
    if getattr(model.backbone, "num_key_value_heads", DEVICES) % DEVICES:
        # The heads would not divide, so attention's weights are split along the width instead.
        layouts["(query|key|value)/kernel"] = ["devices", None, None]
        layouts["attention_output/kernel"] = [None, None, "devices"]
    dr.keras.distribute(model, mesh, layouts)


def load(preset: str, length: int) -> keras.Model:
    keras.utils.set_random_seed(0)  # For the same dropout in both runs.
    model = keras_hub.models.CausalLM.from_preset(preset, dtype="float32")
    model.preprocessor.sequence_length = length
    model.compile(optimizer=keras.optimizers.Adam(5e-5), sampler="greedy")
    return model


def generate_and_tune(model: keras.Model, length: int, steps: int) -> tuple[list[str], list[float]]:
    texts = model.generate(PROMPTS, max_length=length)
    print(*(f"  {text!r}" for text in texts), sep="\n")
    history = model.fit(CORPUS, batch_size=len(CORPUS), epochs=steps, shuffle=False, verbose=0)
    print("  losses:", *(f"{loss:.4f}" for loss in history.history["loss"]))
    return texts, history.history["loss"]


def largest_share(model: keras.Model) -> float:
    """How much of the weights and the optimizer's state the fullest device holds."""
    held: collections.Counter[str] = collections.Counter()
    total = 0
    for variable in model.weights + model.optimizer.variables:
        total += variable.shape.num_elements()
        for shard in getattr(variable.value, "shards", [variable.value]):
            held[shard.device] += shard.shape.num_elements()
    return max(held.values()) / total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--preset", default="hf://distilbert/distilgpt2")
    parser.add_argument("--parallelism", choices=["tensor", "fsdp"], default="tensor")
    parser.add_argument("--length", type=int, default=24, help="tokens in a sequence")
    parser.add_argument("--steps", type=int, default=3)
    flags = parser.parse_args()
    dr.configure_cpu_devices(DEVICES)

    print("Unsharded:")
    model = load(flags.preset, flags.length)
    want_texts, want_losses = generate_and_tune(model, flags.length, flags.steps)
    del model
    gc.collect()

    print(f"Sharded over {DEVICES} devices ({flags.parallelism}):")
    model = load(flags.preset, flags.length)
    distribute(model, flags.parallelism)
    texts, losses = generate_and_tune(model, flags.length, flags.steps)
    print(f"  the fullest device holds {largest_share(model):.1%} of weights and optimizer state")

    np.testing.assert_equal(texts, want_texts)
    np.testing.assert_allclose(losses, want_losses, rtol=1e-3)
    print("The texts and the losses match.")


if __name__ == "__main__":
    main()

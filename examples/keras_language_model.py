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

PROMPTS = ["The capital of France is", "A matrix can be split"]
CORPUS = [
    "A mesh arranges devices along named axes, and a layout maps dimensions to those axes.",
    "Each device holds one block of every weight and of the optimizer's state.",
    "A product of two sharded matrices leaves partial sums, which the devices then add up.",
    "The sharded model gives the answers that the plain model gives on one device.",
]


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
    parser.add_argument("--tensor", type=int, default=2, help="devices of tensor parallelism")
    parser.add_argument("--fsdp", type=int, default=2, help="devices of FSDP")
    parser.add_argument("--length", type=int, default=24, help="tokens in a sequence")
    parser.add_argument("--steps", type=int, default=3)
    flags = parser.parse_args()
    dr.configure_cpu_devices(flags.fsdp * flags.tensor)

    print("Unsharded:")
    model = load(flags.preset, flags.length)
    want_texts, want_losses = generate_and_tune(model, flags.length, flags.steps)
    del model
    gc.collect()

    mesh = dr.Mesh({"data": flags.fsdp, "model": flags.tensor})
    print(f"Sharded over {mesh.size} devices:")
    model = load(flags.preset, flags.length)
    dr.keras.distribute(model, mesh, dr.keras.Parallel(tensor="model", fsdp="data"))
    print(*(f"  {path}: {specs}" for path, specs in dr.keras.layout_map(model).items()), sep="\n")
    texts, losses = generate_and_tune(model, flags.length, flags.steps)
    print(f"  the fullest device holds {largest_share(model):.1%} of weights and optimizer state")

    np.testing.assert_equal(texts, want_texts)
    np.testing.assert_allclose(losses, want_losses, rtol=1e-3)
    print("The texts and the losses match.")


if __name__ == "__main__":
    main()

"""Plans torchtitan's published Llama 3.1 set-ups in half of the memory that it measured.

The model is keras-hub's, unchanged. The mesh is abstract, so no weight is ever allocated.

    python examples/plan_llama.py [8b 8b_32k 8b_256k 70b] [--report=plan.html]
"""

import argparse
import dataclasses
import time
from pathlib import Path
from typing import Any

import keras
import keras_hub
import tensorflow as tf

import tf_dtensor_rewrite as dr

GIB = 2**30

LLAMA_8B = {"num_layers": 32, "hidden_dim": 4096, "intermediate_dim": 14336, "num_query_heads": 32}
LLAMA_70B = {"num_layers": 80, "hidden_dim": 8192, "intermediate_dim": 28672, "num_query_heads": 64}

FSDP_AND_TENSOR = dr.keras.Parallel(tensor="tensor", fsdp="data")


@dataclasses.dataclass(frozen=True)
class SetUp:
    """`published` is the GiB a GPU that torchtitan reports."""

    model: dict[str, int]
    axes: dict[str, int]
    batch: int
    length: int
    published: float
    layouts: Any = "fsdp"


SET_UPS = {
    "8b": SetUp(LLAMA_8B, {"data": 8}, 16, 8192, 77.0),
    "8b_32k": SetUp(LLAMA_8B, {"data": 8}, 8, 32768, 83.9),
    "8b_256k": SetUp(LLAMA_8B, {"sequence": 8}, 1, 262144, 84.5),
    "70b": SetUp(LLAMA_70B, {"data": 32, "tensor": 8}, 512, 8192, 67.6, FSDP_AND_TENSOR),
}


def plan(set_up: SetUp, config: dr.Config) -> dr.Program:
    keras.config.set_dtype_policy("mixed_bfloat16")
    with dr.keras.scope(
        dr.Mesh.abstract(set_up.axes),
        set_up.layouts,
        batch_axis="data" if "data" in set_up.axes else None,
        sequence_axis="sequence" if "sequence" in set_up.axes else None,
        config=config,
    ):
        backbone = keras_hub.models.Llama3Backbone(
            vocabulary_size=128256, num_key_value_heads=8, **set_up.model
        )
        model = keras_hub.models.Llama3CausalLM(backbone)
    model.compile(keras.optimizers.AdamW(), keras.losses.SparseCategoricalCrossentropy(True))
    tokens = tf.TensorSpec([set_up.batch, set_up.length], tf.int32)
    return dr.keras.lower(model, {"token_ids": tokens, "padding_mask": tokens}, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("set_ups", nargs="*", default=list(SET_UPS), help=" ".join(SET_UPS))
    parser.add_argument("--report", type=Path, help="writes the last plan there as a web page")
    flags = parser.parse_args()
    for name in flags.set_ups:
        set_up, start = SET_UPS[name], time.process_time()
        program = plan(set_up, dr.Config(memory_limit=set_up.published / 2 * GIB))
        seconds, flops = time.process_time() - start, program.flops_per_device
        needed = flops - sum(each.flops for each in program.recomputed)
        print(
            f"{name}: {program.peak_bytes_per_device / GIB:.1f} GiB a device (torchtitan measured "
            f"{set_up.published}), at {flops / needed:.2f} times the FLOPs of recomputing nothing. "
            f"It receives {program.bytes_per_device / GIB:.0f} GiB. Planning took {seconds:.0f} s."
        )
    if flags.report:
        flags.report.write_text(program.to_html(), encoding="utf-8")


if __name__ == "__main__":
    main()

"""Plans a training step of Llama 3.1 405B as a pipeline of 512 devices, on a machine with none.

The model is cut into 8 stages. Within each, its weights are sharded 8 ways for FSDP and 8 ways for
tensor parallelism, as in `plan_llama.py`.

    python examples/plan_llama_405b.py
"""

import time

from plan_llama import GIB, SetUp, plan

import tf_dtensor_rewrite as dr

LLAMA_405B = SetUp(
    {"num_layers": 126, "hidden_dim": 16384, "intermediate_dim": 53248, "num_query_heads": 128},
    {"stage": 8, "data": 8, "tensor": 8},
    batch=256,
    length=8192,
    published=72.7,
    layouts=dr.keras.Parallel(tensor="tensor", fsdp="data", stages="stage"),
)

if __name__ == "__main__":
    start = time.process_time()
    print(plan(LLAMA_405B, dr.Config(microbatches=32, memory_limit=LLAMA_405B.published * GIB)))
    print(f"Planning took {time.process_time() - start:.0f} s.")

"""TorchRec's side of `benchmarks.embeddings`, for an interpreter that need not have TensorFlow.

The tables are dealt out whole to the processes. TorchRec does not shard by row on CPUs, and this
moves the least. Its fused kernels update them in the backward pass, and gloo uses the loopback.
"""

import os

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

CPU = torch.device("cpu")


class Model(torch.nn.Module):
    def __init__(self, names, tables, head):
        super().__init__()
        configs = [
            torchrec.EmbeddingBagConfig(*table.shape, name=name, feature_names=[name])
            for name, table in zip(names, tables)
        ]
        self.bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.head = torch.nn.Parameter(torch.from_numpy(head))

    def forward(self, ids):
        return torch.tanh(self.bags(ids).values()) @ self.head


def engine(initial, batches, rate, task, processes, folder):
    """Returns a step, its batches, and what else there is to report."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(os.path.join(folder, "torch-store"), processes)
    dist.init_process_group("gloo", store=store, rank=task, world_size=processes)
    *tables, head = initial
    names = [f"table{index}" for index in range(len(tables))]
    plain, sharder = Model(names, tables, head), EmbeddingBagCollectionSharder()
    _apply_optimizer_in_backward(torch.optim.SGD, plain.bags.parameters(), {"lr": rate})
    # The bags come back in the order of their owners, so each process takes a run of tables.
    owners = {name: table_wise(i * processes // len(names)) for i, name in enumerate(names)}
    plan = construct_module_sharding_plan(plain.bags, owners, sharder, processes, processes, "cpu")
    model = DistributedModelParallel(
        plain, device=CPU, plan=ShardingPlan({"bags": plan}), sharders=[sharder]
    )
    held, state = head.nbytes, model.state_dict()
    for name, table in zip(names, tables):
        for shard in state[f"bags.embedding_bags.{name}.weight"].local_shards():
            shard.tensor.copy_(torch.from_numpy(table))
            held += table.nbytes
    optimizer = torch.optim.SGD([plain.head], rate)

    def step(ids, labels):
        # TorchRec averages the processes' gradients, so each takes the mean of its own examples.
        optimizer.zero_grad()
        loss = torch.square(model(jagged(names, ids)) - labels).mean()
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach() / processes)
        return total

    converted = [(torch.from_numpy(np.stack(ids)), torch.from_numpy(y)) for ids, y in batches]
    facts = {"held": held / sum(array.nbytes for array in initial), "layouts": ["whole tables"]}
    return step, converted, facts


def jagged(names, ids):
    """The ids of every table, given as one [tables, examples, bag] tensor."""
    lengths = torch.full([ids.shape[0] * ids.shape[1]], ids.shape[2], dtype=torch.int32)
    return torchrec.KeyedJaggedTensor(names, ids.view(-1), lengths=lengths)

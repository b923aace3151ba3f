"""The order of the passes. The decorator, Keras and the command line all come through here.

    simplify -> plan -> expand -> schedule -> lower for a target

Every pass takes and returns a `Graph`, so that it can be run alone and watched by `after_pass`. The
ShardingPlan is made and used within the pass "expand", and the Schedule within "schedule".
"""

import dataclasses
from collections.abc import Iterable

from tf_dtensor_rewrite import progress
from tf_dtensor_rewrite.collectives.backend import Backend
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.cost.model import CostModel, traffic_model
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.graph.collector import collector_paused
from tf_dtensor_rewrite.grappler_like.cluster_ops_by_policy import cluster_ops_by_policy
from tf_dtensor_rewrite.grappler_like.expand.compose_exchanges import compose_exchanges
from tf_dtensor_rewrite.grappler_like.expand.expand import expand
from tf_dtensor_rewrite.grappler_like.expand.keep_gathered_bits import keep_gathered_bits
from tf_dtensor_rewrite.grappler_like.expand.share_lookups import share_lookups
from tf_dtensor_rewrite.grappler_like.expand.spmd_program import SpmdProgram
from tf_dtensor_rewrite.grappler_like.handle_cross_cluster_dependencies import (
    handle_cross_cluster_dependencies,
)
from tf_dtensor_rewrite.grappler_like.in_time.fit import fit_by_microbatches, fit_memory
from tf_dtensor_rewrite.grappler_like.lower.lower_collectives import lower_collectives
from tf_dtensor_rewrite.grappler_like.lower.name_causes import name_causes
from tf_dtensor_rewrite.grappler_like.lower.open_lookups import open_lookups
from tf_dtensor_rewrite.grappler_like.lower.open_row_loops import open_row_loops
from tf_dtensor_rewrite.grappler_like.lower.order_collectives import order_collectives
from tf_dtensor_rewrite.grappler_like.lower.order_effects import order_effects
from tf_dtensor_rewrite.grappler_like.lower.overlap_stages import overlap_stages
from tf_dtensor_rewrite.grappler_like.lower.span_processes import span_processes
from tf_dtensor_rewrite.grappler_like.microbatch.choose_schedule import choose_schedule
from tf_dtensor_rewrite.grappler_like.microbatch.microbatch import microbatch
from tf_dtensor_rewrite.grappler_like.mixed_precision_reduce import mixed_precision_reduce
from tf_dtensor_rewrite.grappler_like.plan.assign_meshes import assign_meshes
from tf_dtensor_rewrite.grappler_like.plan.plan_sharding import plan_sharding
from tf_dtensor_rewrite.grappler_like.plan.propagate_layouts import propagate_layouts
from tf_dtensor_rewrite.grappler_like.plan.reorder_rows import reorder_rows
from tf_dtensor_rewrite.grappler_like.plan.sequence_parallel import sequence_parallel
from tf_dtensor_rewrite.grappler_like.schedule.regather_weights import regather_weights
from tf_dtensor_rewrite.grappler_like.schedule.schedule import schedule
from tf_dtensor_rewrite.grappler_like.simplify.count_bags import count_bags
from tf_dtensor_rewrite.grappler_like.simplify.find_batch_indices import find_batch_indices
from tf_dtensor_rewrite.grappler_like.simplify.find_lookups import find_lookups
from tf_dtensor_rewrite.grappler_like.simplify.find_row_loops import find_row_loops
from tf_dtensor_rewrite.grappler_like.simplify.fold_constants import fold_constants
from tf_dtensor_rewrite.grappler_like.simplify.forward_variables import forward_variables
from tf_dtensor_rewrite.grappler_like.simplify.hoist_invariants import hoist_invariants
from tf_dtensor_rewrite.grappler_like.simplify.inline_calls import inline_calls
from tf_dtensor_rewrite.grappler_like.simplify.keep_sampled_order import keep_sampled_order
from tf_dtensor_rewrite.grappler_like.simplify.match_sizes import match_sizes
from tf_dtensor_rewrite.grappler_like.simplify.prepare_per_device import prepare_per_device
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.grappler_like.simplify.simplify_arithmetic import simplify_arithmetic
from tf_dtensor_rewrite.grappler_like.simplify.unflatten_matmuls import unflatten_matmuls
from tf_dtensor_rewrite.grappler_like.simplify.xla_meaning import compile_marked
from tf_dtensor_rewrite.grappler_like.slices import slices
from tf_dtensor_rewrite.grappler_like.verify_collectives import verify_collectives
from tf_dtensor_rewrite.grappler_like.verify_layouts import verify_layouts
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.rules.random_blocks import open_random_blocks
from tf_dtensor_rewrite.targets import catalogue
from tf_dtensor_rewrite.targets.catalogue import target_for
from tf_dtensor_rewrite.targets.protocol import Job, Pass

PASSES: dict[str, Pass] = {
    "verify_layouts": lambda graph, job: verify_layouts(graph, job.config.uneven),
    "verify_collectives": lambda graph, job: verify_collectives(graph),
    "inline_calls": lambda graph, job: inline_calls(graph),
    "match_sizes": lambda graph, job: match_sizes(graph),
    "fold_constants": lambda graph, job: fold_constants(graph),
    "prepare_per_device": lambda graph, job: prepare_per_device(graph),
    "count_bags": lambda graph, job: count_bags(graph),
    "keep_sampled_order": lambda graph, job: keep_sampled_order(graph),
    "unflatten_matmuls": lambda graph, job: unflatten_matmuls(graph),
    "slices": lambda graph, job: slices(graph),
    "prune": lambda graph, job: prune(graph),
    "find_batch_indices": lambda graph, job: find_batch_indices(graph),
    "simplify_arithmetic": lambda graph, job: simplify_arithmetic(graph),
    "hoist_invariants": lambda graph, job: hoist_invariants(graph),
    "find_row_loops": lambda graph, job: find_row_loops(
        graph, lambda trial: propagate_layouts(assign_meshes(trial, job.mesh), _cost(job))
    ),
    "forward_variables": lambda graph, job: forward_variables(graph),
    "find_lookups": lambda graph, job: find_lookups(graph),
    "handle_cross_cluster_dependencies": lambda graph, job: handle_cross_cluster_dependencies(
        graph, job.mesh, whole_tensors=job.whole_tensors
    ),
    "sequence_parallel": lambda graph, job: sequence_parallel(
        graph, job.config, _cost(job), lambda trial: propagate_layouts(trial, _cost(job))
    ),
    "microbatch": lambda graph, job: microbatch(
        graph, job.config, lambda trial: propagate_layouts(trial, _cost(job))
    ),
    "propagate_layouts": lambda graph, job: propagate_layouts(graph, _cost(job)),
    "reorder_rows": lambda graph, job: reorder_rows(graph, _cost(job)),
    "expand": lambda graph, job: expand(plan_sharding(graph, _cost(job))).graph,
    "share_lookups": lambda graph, job: share_lookups(graph),
    "compose_exchanges": lambda graph, job: compose_exchanges(graph),
    "keep_gathered_bits": lambda graph, job: keep_gathered_bits(graph),
    "mixed_precision_reduce": lambda graph, job: mixed_precision_reduce(
        graph, job.config.bf16_max_group_size
    ),
    "fit_memory": lambda graph, job: fit_memory(
        graph, job.config.memory_limit, lambda trial: _schedule_unwatched(trial, job)
    ),
    "regather_weights": lambda graph, job: regather_weights(graph),
    "schedule": lambda graph, job: (
        schedule(SpmdProgram(graph), target_for(graph, job.config)).graph
    ),
    "choose_schedule": lambda graph, job: choose_schedule(graph, job.config),
    "name_causes": lambda graph, job: name_causes(graph),
    "overlap_stages": lambda graph, job: overlap_stages(graph),
    "span_processes": lambda graph, job: span_processes(graph),
    "lower_collectives": lambda graph, job: lower_collectives(
        open_random_blocks(graph), job.backend or backend_for(graph, job.config)
    ),
    "open_row_loops": lambda graph, job: open_row_loops(graph),
    "order_effects": lambda graph, job: order_effects(graph),
    "open_lookups": lambda graph, job: open_lookups(graph, compiles=job.config.fuse),
    "compile_marked": lambda graph, job: compile_marked(graph),
    "order_collectives": lambda graph, job: order_collectives(graph),
    "cluster_ops_by_policy": lambda graph, job: cluster_ops_by_policy(graph, job.config),
    **catalogue.PASSES,
}
"""Every pass by its name. A pass may change the graph that it is given."""

VERIFY = ("verify_layouts", "verify_collectives")
# These need no layouts, so that one simplified graph can be partitioned in many ways.
SIMPLIFY = (
    "inline_calls",
    "match_sizes",
    "fold_constants",
    "prepare_per_device",
    "count_bags",
    "keep_sampled_order",
    "unflatten_matmuls",
    "slices",
    "prune",
)
# These simplify further, knowing which variables are sharded, and put each op on a mesh.
PREPARE = (
    *VERIFY,
    "find_batch_indices",
    "simplify_arithmetic",
    "hoist_invariants",
    "find_row_loops",
    "forward_variables",
    "prune",
    "find_lookups",
    "handle_cross_cluster_dependencies",
)
PROPOSE = ("sequence_parallel", "microbatch", "propagate_layouts", "reorder_rows")
EXPAND = (
    "expand",
    "prune",
    "share_lookups",
    "compose_exchanges",
    "keep_gathered_bits",
    "prune",
    "mixed_precision_reduce",
)
SCHEDULE = ("regather_weights", "schedule")
PARTITION = (
    *PREPARE,
    *PROPOSE,
    *EXPAND,
    "fit_memory",
    *SCHEDULE,
    "choose_schedule",
    "check_tpu_kernels",
)


@collector_paused()
def run(graph: Graph, names: Iterable[str], job: Job) -> Graph:
    """Runs passes in turn, and shows the graph to `Config.after_pass` after each."""
    for name in names:
        graph = PASSES[name](graph, job)
        if job.config.after_pass:
            job.config.after_pass(name, graph)
    return graph


def simplify(graph: Graph, config: Config | None = None) -> Graph:
    """An imported graph as one flat list of ops, with every shape that can be known."""
    return run(graph, SIMPLIFY, Job(config or Config()))


def partition(graph: Graph, mesh: Mesh | None, config: Config) -> Graph:
    """The per-device program, with abstract collectives. Consumes the simplified graph."""
    if config.memory_limit is None or config.microbatches > 1:
        with progress.step("Planning"):
            return run(graph, PARTITION, Job(config, mesh))
    prepared = run(graph, PREPARE, Job(config, mesh))

    def in_microbatches(count: int) -> Graph:
        job = Job(dataclasses.replace(config, microbatches=count), mesh)
        return run(prepared.copy(), PARTITION[len(PREPARE) :], job)

    return fit_by_microbatches(in_microbatches, config.memory_limit)


def finish(program: Graph, backend: Backend, config: Config, *, portable: bool = True) -> Graph:
    """The graph that this process runs, in stock TensorFlow ops. Leaves the program as it is."""
    job = Job(config, backend=backend, portable=portable)
    return run(program.copy(), finishing_passes(program, job), job)


def finishing_passes(program: Graph, job: Job) -> list[str]:
    """The passes from a per-device program to stock ops, with its target's own among them."""
    own = target_for(program, job.config).passes(job)
    return [
        "overlap_stages",
        "span_processes",
        "name_causes",
        *own.per_device,
        "prune",
        "lower_collectives",
        "open_row_loops",
        "prune",
        *own.unrolled,
        "order_effects",
        "order_collectives",
        "open_lookups",
        "compile_marked",
        "cluster_ops_by_policy",
        *own.last,
    ]


def backend_for(program: Graph, config: Config) -> Backend:
    """A fresh back end of the kind that the config and the program's devices call for."""
    return target_for(program, config).backend()


def _schedule_unwatched(trial: Graph, job: Job) -> Graph:
    """Schedules a program that is only to be measured, and that `Config.after_pass` never sees."""
    for name in SCHEDULE:
        trial = PASSES[name](trial, job)
    return trial


def _cost(job: Job) -> CostModel:
    return traffic_model(job.config.bf16_max_group_size)

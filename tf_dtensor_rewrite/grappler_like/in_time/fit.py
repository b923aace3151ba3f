"""Splits a per-device program in time, and recomputes, until it fits `Config.memory_limit`.

Every program runs its largest chains in chunks. If that is not enough, ever more eager ways of
chunking are tried, each with everything recomputed that can be. For the first that fits, bisection
then finds how little has to be recomputed. A trial is measured as the plan will be: once scheduled.
If none fits, the step is partitioned again in micro-batches.
"""

import collections
import functools
import math
from collections.abc import Callable

from tf_dtensor_rewrite import progress
from tf_dtensor_rewrite.cost.memory import Timeline, timeline
from tf_dtensor_rewrite.cost.totals import Devices
from tf_dtensor_rewrite.cost.units import in_bytes
from tf_dtensor_rewrite.errors import MemoryLimitError, UnsupportedError
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.grappler_like.in_time.chunk_chains import Chunking, chunk_chains
from tf_dtensor_rewrite.grappler_like.in_time.recompute import recompute
from tf_dtensor_rewrite.grappler_like.in_time.shard_gradients import shard_gradients
from tf_dtensor_rewrite.rules.random_blocks import open_random_blocks
from tf_dtensor_rewrite.targets.traits import traits_of

_STEPS = 15
"""The share that is recomputed goes from none to all in this many steps."""

_LITTLE_GAIN = 0.99
_LARGEST_JUMP = 8
_LISTED_TENSORS = 5


def fit_memory(program: Graph, limit: float | None, schedule: Callable[[Graph], Graph]) -> Graph:
    """The program to be scheduled.

    Args:
        schedule: Runs the passes that follow this one, on a graph that it may change.

    Raises:
        MemoryLimitError: If nothing makes it fit.
    """
    usual = Chunking(max((traits_of(mesh).chunk_bytes for mesh in program.meshes()), default=1))
    if limit is None:
        return open_random_blocks(chunk_chains(program, usual))
    with progress.step(f"Fitting {in_bytes(limit)} a device"):
        return _fitted(program, usual, limit, schedule)


def _fitted(
    program: Graph, usual: Chunking, limit: float, schedule: Callable[[Graph], Graph]
) -> Graph:
    def measure(trial: Graph) -> Timeline:
        trial = schedule(trial)
        return timeline(trial, Devices(trial.meshes()))

    @functools.cache
    def chunked(chunking: Chunking) -> Graph:
        return open_random_blocks(chunk_chains(program.copy(), chunking))

    def thrifty(chunking: Chunking, share: float) -> Graph:
        return shard_gradients(recompute(chunked(chunking).copy(), share))

    def measure_thrifty(chunking: Chunking, share: float) -> Timeline:
        chunks = in_bytes(chunking.chunk_bytes)
        with progress.step(f"Trying chunks of {chunks} with {share:.0%} recomputed"):
            return measure(thrifty(chunking, share))

    least = measure(chunked(usual).copy())
    if least.bytes.max() <= limit:
        return chunked(usual)
    for chunking in _ever_more_eager(usual, int(least.bytes.max())):
        if (found := measure_thrifty(chunking, 1)).bytes.max() > limit:
            least = min(least, found, key=lambda each: each.bytes.max())
            continue
        too_little, enough = -1, _STEPS
        while enough - too_little > 1:
            middle = (too_little + enough) // 2
            fits = measure_thrifty(chunking, middle / _STEPS).bytes.max() <= limit
            too_little, enough = (too_little, middle) if fits else (middle, enough)
        return thrifty(chunking, enough / _STEPS)
    raise _refusal(limit, least)


def _ever_more_eager(usual: Chunking, peak: int) -> list[Chunking]:
    """These do not depend on the limit, so every limit chooses among the same chunkings."""
    small, smaller = (max(1, min(usual.chunk_bytes, peak // parts)) for parts in (64, 1024))
    return [Chunking(small), Chunking(smaller, ratio=1.5, rereads=8)]


def fit_by_microbatches(partition: Callable[[int], Graph], limit: float) -> Graph:
    """Partitions a step whole if it can be made to fit, and otherwise in ever more micro-batches.

    They come last because each gathers the sharded weights anew. The first counts tried are those
    that the limit suggests: 4 for a step that takes three times as much. If none of those fits, the
    counts 1, 8, 64, ... are tried. These are the same for every limit, and the refusal speaks of
    them alone, so the least memory that it gives is a limit that can be met.
    """

    @functools.cache
    def attempt(count: int) -> Graph | MemoryLimitError:
        how = f"in {count} micro-batches" if count > 1 else "with the batch whole"
        try:
            with progress.step(f"Planning {how}"):
                return partition(count)
        except MemoryLimitError as refusal:
            return refusal.with_traceback(None)  # Its frames hold the trials' graphs.
        except UnsupportedError:
            if count == 1:
                raise
            return attempt(1)  # The step has no batch to split.

    def climb(jump: Callable[[int], int]) -> Graph | MemoryLimitError:
        """Multiplies the count by `jump(bytes)`, until the step fits or gains little."""
        count, best = 1, attempt(1)
        while isinstance(best, MemoryLimitError):
            count *= jump(best.least_bytes)
            if not isinstance(found := attempt(count), MemoryLimitError):
                return found
            if found.least_bytes > _LITTLE_GAIN * best.least_bytes:
                return min(best, found, key=lambda each: each.least_bytes)
            best = found
        return best

    outcome = climb(lambda least: min(2 ** math.ceil(math.log2(least / limit)), _LARGEST_JUMP))
    if isinstance(outcome, MemoryLimitError):
        outcome = climb(lambda least: _LARGEST_JUMP)
    if isinstance(outcome, MemoryLimitError):
        raise outcome
    return outcome


def _refusal(limit: float, least: Timeline) -> MemoryLimitError:
    """Says what the smallest plan holds at its peak. Tensors of one type are counted together."""
    groups = collections.defaultdict(list)
    for buffer in least.at_peak():
        value = buffer.value
        groups[value.node is None, value.content or value.dtype, value.shape].append(buffer)
    sizes = {key: sum(buffer.bytes for buffer in group) for key, group in groups.items()}
    lines = []
    for key in sorted(groups, key=lambda key: -sizes[key])[:_LISTED_TENSORS]:
        (_, dtype, shape), first = key, groups[key][0].value
        source = str(first.node.origin) if first.node else repr(first.name)
        tensors = f"{len(groups[key])} x {dtype.name}{list(shape or ())}"
        lines.append(f"{in_bytes(sizes[key])} in {tensors}, such as {source}")
    peak = int(least.bytes.max())
    return MemoryLimitError(
        f"The function does not fit the memory limit of {limit:.0f} bytes ({in_bytes(limit)}) a "
        f"device. The least memory found is {peak} bytes ({in_bytes(peak)}). Raise the limit, "
        "shard over more devices, or use a smaller batch. The largest tensors on a device are "
        f"{'; '.join(lines)}.",
        peak,
    )

"""Makes one global batch of the batches that the processes of a cluster have read.

Each process runs an input pipeline. Processes that need the same examples run the same one, and a
global batch is one batch of each distinct pipeline, side by side. With the layout ["data", None] on
a mesh of data=2, model=2, in four processes of one device each:

    process    0    1    2    3
    pipeline   0    0    1    1      ->      global batch = [batch of 0; batch of 1]

Processes of one pipeline compare fingerprints of each batch. If those differ, the first process's
batch counts, but only if they provably read one source. Otherwise examples would be lost.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.collectives.routing import everything
from tf_dtensor_rewrite.errors import LayoutError, MeshError
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.layouts.devices import cluster_hosts, own_host, spans_processes
from tf_dtensor_rewrite.runtime.cluster.fingerprints import fingerprint_tensors
from tf_dtensor_rewrite.runtime.cluster.parts import blocks_held, join_parts
from tf_dtensor_rewrite.runtime.cluster.roll_call import OWN_DATA_ADVICE, cluster, process_name
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec


@dataclasses.dataclass(frozen=True)
class Pipelines:
    """Which processes run which input pipeline.

    Attributes:
        members: For each pipeline, the hosts of its processes.
    """

    members: tuple[tuple[str, ...], ...]

    @staticmethod
    def single() -> "Pipelines":
        """Every process reads whole batches."""
        return Pipelines((cluster_hosts() or (own_host(),),))

    @staticmethod
    def for_layouts(layouts: Sequence[Layout]) -> "Pipelines":
        """One pipeline for each group of processes that hold the same blocks of the batch."""
        if not spans_processes(device for layout in layouts for device in layout.mesh.devices):
            return Pipelines.single()
        sharded = [layout for layout in layouts if layout.axes]
        groups: dict[Any, list[str]] = {}
        for host in cluster_hosts():
            held = tuple(blocks_held(layout, batch_dim(layout), host) for layout in sharded)
            groups.setdefault(held, []).append(host)
        # A process that holds no block needs no examples, so it gets no pipeline of its own.
        idle = groups.pop(((),) * len(sharded), [])
        members = [groups[held] for held in sorted(groups)] or [[]]
        members[0] += idle
        return Pipelines(tuple(map(tuple, members)))

    @property
    def count(self) -> int:
        return len(self.members)

    @property
    def own(self) -> int:
        """The number of this process's pipeline."""
        return next(index for index, hosts in enumerate(self.members) if own_host() in hosts)


def batch_dim(layout: Layout) -> int:
    """The dimension along which pipelines' batches stand side by side: the first sharded one."""
    return next((dim for dim, axes in enumerate(layout.dims) if axes), 0)


class _Note(NamedTuple):
    """What a process tells the others of its batch."""

    shapes: list[list[int]]
    dtypes: list[str]
    fingerprint: str
    fingerprint_of_scalars: str


def global_batch(
    read: Callable[[], Sequence[tf.Tensor] | None],
    pipelines: Pipelines,
    layout_of: Callable[[int, Shape], Layout],
    source: Callable[[], str | None],
    doing: str,
) -> list[ShardedTensor] | None:
    """The tensors of the next global batch, or None once all pipelines have run out.

    Args:
        read: Gives the tensors of this process's next batch, or None if it has run out.
        layout_of: Gives the layout of a tensor from its place in the batch and its shape.
        source: Gives a fingerprint of all that this process's pipeline reads, or None if there
            cannot be one. It is called only if batches differ that should be equal.
    """
    own: Sequence[tf.Tensor] | None = None

    def read_and_describe() -> _Note | None:
        nonlocal own
        if (own := read()) is None:
            return None
        is_shared = len(pipelines.members[pipelines.own]) > 1
        return _Note(
            [tensor.shape.as_list() for tensor in own],
            [tensor.dtype.name for tensor in own],
            fingerprint_tensors(own) if is_shared else "",
            fingerprint_tensors([tensor for tensor in own if not tensor.shape.rank]),
        )

    with cluster().lock:
        found = cluster().collect(doing, read_and_describe)
        notes = {host: note and _Note(*note) for host, note in zip(cluster().hosts, found)}
        _check_sources(pipelines, notes, source)
        # For each pipeline that has a batch: its note, and the processes that have read just that.
        batches = [
            (notes[hosts[0]], [host for host in hosts if notes[host] == notes[hosts[0]]])
            for hosts in pipelines.members
            if notes[hosts[0]]
        ]
        if not batches:
            return None
        _check_alike([note for note, _ in batches])
        places = range(len(batches[0][0].shapes))
        return [_joined(own[i] if own else None, i, batches, layout_of) for i in places]


def _joined(
    part: tf.Tensor | None,
    place: int,
    batches: Sequence[tuple[_Note, list[str]]],
    layout_of: Callable[[int, Shape], Layout],
) -> ShardedTensor:
    """One tensor of the global batch."""
    shapes = [tuple(note.shapes[place]) for note, _ in batches]
    shape = max(shapes, key=math.prod)  # A batch without examples may have any other sizes.
    dtype, layout = batches[0][0].dtypes[place], layout_of(place, shape)
    layout.check_rank(shape, "a tensor of the batch")
    if not shape:
        boxes = {host: () for _, hosts in batches for host in hosts}
        return join_parts(part, boxes, TensorSpec(shape, dtype, layout))
    dim, start, boxes = batch_dim(layout), 0, {}
    for own_shape, (_, hosts) in zip(shapes, batches):
        if own_shape[dim] and _replaced(own_shape, dim, 0) != _replaced(shape, dim, 0):
            raise LayoutError(
                f"The processes' batches have the shapes {list(map(list, shapes))}, which cannot "
                f"stand side by side along dimension {dim}. Pad the other dimensions to sizes that "
                "are the same in every process, as with padded_batch(padded_shapes=...)."
            )
        box = _replaced(everything(shape), dim, range(start, start + own_shape[dim]))
        boxes |= dict.fromkeys(hosts, box)
        start += own_shape[dim]
    return join_parts(part, boxes, TensorSpec(_replaced(shape, dim, start), dtype, layout))


def _replaced(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])


def _check_sources(
    pipelines: Pipelines, notes: dict[str, Any], source: Callable[[], str | None]
) -> None:
    """Refuses different batches in one pipeline, unless its processes provably read one source."""
    pairs = [(hosts[0], host) for hosts in pipelines.members for host in hosts]
    differing = [(first, other) for first, other in pairs if notes[first] != notes[other]]
    if not differing:
        return
    sources = dict(zip(cluster().hosts, cluster().collect("comparing sources of data", source)))
    for first, other in differing:
        if sources[first] is None or sources[first] != sources[other]:
            raise MeshError(
                f"{process_name(first)} and {process_name(other)} read different batches where "
                "they should read the same, and not provably from one source, so examples would "
                f"be lost. {OWN_DATA_ADVICE} There, choose the data by the context's "
                "input_pipeline_id. If the processes do read the same data, seed whatever is "
                "random in it alike in all, as keras.utils.set_random_seed does."
            )


def _check_alike(notes: Sequence[_Note]) -> None:
    kinds = [[(dtype, len(shape)) for dtype, shape in zip(n.dtypes, n.shapes)] for n in notes]
    if any(kind != kinds[0] for kind in kinds):
        raise LayoutError(f"The processes' batches have different dtypes or ranks: {kinds}.")
    if len({note.fingerprint_of_scalars for note in notes}) > 1:
        raise LayoutError(
            "The processes' batches hold different scalars, which cannot stand side by side. Give "
            "each a dimension of size 1."
        )

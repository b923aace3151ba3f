"""Makes a sharded tensor of parts that lie in different processes, without joining them on any.

The parts stand side by side in the whole tensor. Usually each is just what its process's devices
hold, and nothing is sent. Otherwise one exchange moves the items that are in the wrong process.
With two processes of one device each, and parts of 3 rows and 1:

    parts  [a b c] [d]      ->      blocks  [a b] [c d]      only c is sent
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.collectives.routing import Box, Piece, everything
from tf_dtensor_rewrite.errors import LayoutError, UnsupportedError
from tf_dtensor_rewrite.layouts import Layout, Mesh, Shape
from tf_dtensor_rewrite.layouts.devices import host_of, own_host, spans_processes
from tf_dtensor_rewrite.runtime import blocks
from tf_dtensor_rewrite.runtime.cluster.executable import send_pieces
from tf_dtensor_rewrite.runtime.cluster.fingerprints import fingerprint_tensors
from tf_dtensor_rewrite.runtime.cluster.roll_call import cluster, process_name
from tf_dtensor_rewrite.runtime.resharding import shard
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec

BlockIndices = tuple[int, ...]
"""The blocks along one dimension that a process holds, in ascending order."""


def from_local(value: Any, layout: Layout) -> ShardedTensor:
    """Makes a ShardedTensor from this process's own part of it. Every process must call it.

    The whole tensor is the parts side by side, in the order of the blocks that their processes
    hold. Parts may differ in size, and be empty. Processes that hold the same blocks pass the same
    part. In a single process, the part is the whole.
    """
    layout = Layout.convert(layout)
    if not spans_processes(layout.mesh.devices):
        return shard(value, layout)
    if not tf.executing_eagerly():
        raise UnsupportedError("Call dr.from_local outside the function, and pass its result in.")
    layout.mesh.check_runnable()
    held = {
        host: tuple(blocks_held(layout, dim, host) for dim in range(layout.rank))
        for host in dict.fromkeys(map(host_of, layout.mesh.devices))
    }
    part = None

    def describe_part() -> list[Any] | None:
        nonlocal part
        if own_host() not in held:
            return None
        with blocks.on_host():
            part = tf.convert_to_tensor(value)
        layout.check_rank(tuple(part.shape), "this process's part")
        has_replica = list(held.values()).count(held[own_host()]) > 1
        return [part.shape.as_list(), part.dtype.name, has_replica and fingerprint_tensors([part])]

    notes = dict(
        zip(cluster().hosts, cluster().collect(f"joining parts in {layout}", describe_part))
    )
    _check_parts(held, notes)
    shapes = {host: notes[host][0] for host in held}
    ranges = [_side_by_side(held, shapes, dim) for dim in range(layout.rank)]
    shape = tuple(max(span.stop for span in along.values()) for along in ranges)
    spec = TensorSpec(shape, notes[next(iter(held))][1], layout)
    if all(tuple(shapes[host]) == _shape_of_blocks(spec, held[host]) for host in held):
        return _from_own_blocks(part, spec, held.get(own_host(), ()))
    return join_parts(part, {host: tuple(along[host] for along in ranges) for host in held}, spec)


def blocks_held(layout: Layout, dim: int, host: str) -> BlockIndices:
    """Which blocks along a dimension the devices of one process hold."""
    indices = layout.mesh.index(layout.dims[dim]).tolist()
    return tuple(sorted({i for i, d in zip(indices, layout.mesh.devices) if host_of(d) == host}))


def join_parts(part: tf.Tensor | None, boxes: dict[str, Box], spec: TensorSpec) -> ShardedTensor:
    """Shards the tensor of which some processes each have a part. Every process must call it.

    Args:
        part: This process's part, if it has one.
        boxes: For the host of each process that has a part, where that lies in the whole.
    """
    layout, shape = spec.layout, tuple(spec.shape)
    extents = zip(layout.mesh.devices, blocks.extents(layout, shape))
    if not all(_contains(boxes.get(host_of(device)), extent) for device, extent in extents):
        return _exchange_parts(part, boxes, spec)

    def cut(extent: blocks.Extent) -> tf.Tensor:
        if 0 in extent.sizes:
            return tf.zeros(extent.sizes, spec.dtype)
        begin = [start - span.start for start, span in zip(extent.begin, boxes[own_host()])]
        return _slice(part, begin, extent.sizes)

    return ShardedTensor(spec, blocks.place(layout, shape, cut))


def _contains(box: Box | None, extent: blocks.Extent) -> bool:
    if 0 in extent.sizes:
        return True
    return box is not None and all(
        span.start <= start and start + size <= span.stop for span, start, size in zip(box, *extent)
    )


def _slice(part: Any, begin: Sequence[int], sizes: Sequence[int]) -> tf.Tensor:
    if part.shape == sizes:
        return part
    with blocks.on_host():
        return tf.slice(part, begin, sizes)


def _exchange_parts(part: Any, boxes: dict[str, Box], spec: TensorSpec) -> ShardedTensor:
    """Pads the parts to one shape, which makes them a tensor's blocks, and sends its pieces."""
    senders: dict[Box, str] = {}
    for host, box in boxes.items():
        if all(map(len, box)):
            senders.setdefault(box, host)
    mesh = Mesh({"part": len(senders)}, list(senders.values()))
    padded = tuple(max(map(len, spans)) for spans in zip(*senders))
    layout, shape = Layout.replicated(mesh, len(padded)), padded
    if len(senders) > 1:
        layout, shape = layout.with_dim(0, ("part",)), (padded[0] * len(senders), *padded[1:])
    pieces = []
    for index, box in enumerate(senders):
        source = everything(tuple(map(len, box)))
        if index:
            source = (range(index * padded[0], index * padded[0] + len(box[0])), *source[1:])
        pieces.append(Piece(0, source, box))
    with blocks.on_host():
        own = [blocks.pad(part, tuple(part.shape), padded)] if mesh.local else []
    return send_pieces(ShardedTensor(TensorSpec(shape, spec.dtype, layout), own), pieces, spec)


def _check_parts(held: dict[str, tuple[BlockIndices, ...]], notes: dict[str, Any]) -> None:
    """Refuses parts that do not make one tensor."""
    if len(dtypes := {notes[host][1] for host in held}) > 1:
        raise LayoutError(f"The processes' parts have different dtypes: {sorted(dtypes)}.")
    first_holder: dict[tuple[BlockIndices, ...], str] = {}
    for host, indices in held.items():
        if notes[first := first_holder.setdefault(indices, host)] != notes[host]:
            raise LayoutError(
                f"{process_name(first)} and {process_name(host)} hold the same blocks, but passed "
                "different parts to dr.from_local. Pass the same, or shard over an axis that "
                "tells the two apart."
            )
    if set(first_holder) != set(itertools.product(*map(set, zip(*first_holder)))):
        raise LayoutError(
            "The blocks that the processes hold do not form a grid, so their parts cannot stand "
            "side by side. Use dr.from_local with one sharded dimension, and then dr.relayout."
        )


def _side_by_side(
    held: dict[str, tuple[BlockIndices, ...]], shapes: dict[str, list[int]], dim: int
) -> dict[str, range]:
    """The range of each process's part along one dimension of the whole."""
    sizes: dict[BlockIndices, int] = {}
    for host in sorted(held, key=lambda host: held[host][dim]):
        if sizes.setdefault(held[host][dim], shapes[host][dim]) != shapes[host][dim]:
            raise LayoutError(
                f"The processes' parts have the shapes {list(shapes.values())}, but those that "
                f"hold the same blocks of dimension {dim} must agree in its size."
            )
    starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0)))
    own = {host: indices[dim] for host, indices in held.items()}
    return {host: range(starts[key], starts[key] + sizes[key]) for host, key in own.items()}


def _block_sizes(spec: TensorSpec, dim: int, indices: BlockIndices) -> list[int]:
    """The sizes of some blocks along a dimension, without padding."""
    step = spec.layout.local_shape(tuple(spec.shape))[dim]
    return [int(np.clip(spec.shape[dim] - index * step, 0, step)) for index in indices]


def _shape_of_blocks(spec: TensorSpec, held: tuple[BlockIndices, ...]) -> Shape:
    return tuple(sum(_block_sizes(spec, dim, indices)) for dim, indices in enumerate(held))


def _from_own_blocks(part: Any, spec: TensorSpec, held: tuple[BlockIndices, ...]) -> ShardedTensor:
    """For a part that is exactly this process's blocks. They need not adjoin in the whole."""
    shape = tuple(spec.shape)
    steps = spec.layout.local_shape(shape)

    def cut(extent: blocks.Extent) -> tf.Tensor:
        if 0 in extent.sizes:
            return tf.zeros(extent.sizes, spec.dtype)
        begin = [own.index(at // step) * step for own, at, step in zip(held, extent.begin, steps)]
        return _slice(part, begin, extent.sizes)

    return ShardedTensor(spec, blocks.place(spec.layout, shape, cut))

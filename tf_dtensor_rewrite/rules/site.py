"""One op at the moment of its expansion: what a rule's `lower` has to work with."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives import block as blocks
from tf_dtensor_rewrite.collectives.block import Block
from tf_dtensor_rewrite.collectives.exchange import exchange
from tf_dtensor_rewrite.collectives.routing import Piece, everything
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape
from tf_dtensor_rewrite.layouts.layout import block_size
from tf_dtensor_rewrite.rules.notation import Factors, Term
from tf_dtensor_rewrite.rules.rule import Rule


@dataclasses.dataclass
class Site:
    """An op whose factors have been given their axes.

    Attributes:
        b: Builds the per-device program.
        node: The op, on whole tensors.
        blocks: The operands, in the layouts that the factors call for.
        layouts: Those in which the results are expected.
        axes: The axes of each sharded factor.
        shapes: Those of the whole results, where they are not the node's.
    """

    b: Builder
    node: Node
    rule: Rule
    factors: Factors
    blocks: list[Block]
    layouts: Sequence[Layout]
    axes: Mapping[str, Axes]
    shapes: Sequence[Shape] = ()

    @property
    def mesh(self) -> Mesh:
        assert self.node.mesh is not None
        return self.node.mesh

    @property
    def inputs(self) -> list[Value]:
        """The local operands."""
        return [block.value for block in self.blocks]

    def local_shape(self, result: int = 0) -> Shape:
        shape = self.shapes[result] if self.shapes else self.node.outputs[result].sizes
        return self.layouts[result].local_shape(shape)

    def offset(self, factor: str, dtype: tf.DType = tf.int32) -> Value:
        """The global index at which this device's part of a factor starts."""
        layout = Layout.of(self.mesh, [self.axes.get(factor, ())])
        return blocks.offset(self.b, layout, (self.factors.sizes.get(factor, 0),), 0, dtype)

    def masked(self, operand: int, fill: Any, factors: str | None = None) -> Value:
        """An operand with `fill` in its padding along some factors, by default along all."""
        term = self.factors.operands[operand]
        dims = [d for d, dim in enumerate(term) if factors is None or set(dim) & set(factors)]
        return blocks.mask_padding(self.b, self.blocks[operand], fill, dims)

    def shape_vector(self, whole: Value, result: int = 0) -> Value:
        """Turns a vector that holds a result's shape into one that holds its block's."""
        b, local, layout = self.b, self.local_shape(result), self.layouts[result]
        if None not in local:
            return b.const(local, whole.dtype)
        sizes = list(b.Unpack(whole, num=len(local)))
        for dim in (dim for dim, axes in enumerate(layout.dims) if axes):
            length = self.local_length(dim, result)
            sizes[dim] = self.b.cast(length, whole.dtype) if isinstance(length, Value) else length
        return b.Pack(sizes, T=whole.dtype)

    def local_length(self, dim: int, result: int = 0) -> int | Value:
        """The length of a result's block along a sharded dimension, whose size may vary."""
        if (length := self.local_shape(result)[dim]) is not None:
            return int(length)
        size, count = self.node.outputs[result].dims[dim], self.layouts[result].counts[dim]
        return blocks.block_length(self.b, size, count)

    def apply(self, changes: Mapping[int, Value] | None = None, **attrs: Any) -> list[Value]:
        """Runs the op itself on the blocks, with some operands or attributes changed."""
        inputs = [(changes or {}).get(i, value) for i, value in enumerate(self.inputs)]
        return self.b.emit(
            self.node.op, inputs, self.node.attrs | attrs if attrs else self.node.attrs
        )


def run_on_blocks(site: Site, run: Callable[[Site], Sequence[Value]] | None = None) -> list[Value]:
    """The lowering of a rule that brings none: the op itself, with its padding made harmless.

    Args:
        run: Takes the place of the op itself, and gets a site with the prepared blocks.
    """
    terms = site.factors.results
    ready = dataclasses.replace(
        site,
        blocks=[_prepared(site, index) for index in range(len(site.blocks))],
        shapes=[_aligned(site, term, v.sizes) for term, v in zip(terms, site.node.outputs)],
    )
    outputs = (run or _run)(ready)
    return [
        _resized(site.b, Block(local, layout, shape), value.sizes, value.sizes).value
        for local, layout, shape, value in zip(
            outputs, site.layouts, ready.shapes, site.node.outputs, strict=True
        )
    ]


def _run(site: Site) -> list[Value]:
    if (index := site.rule.shape_operand) is None:
        return site.apply()
    return site.apply({index: site.shape_vector(site.inputs[index])})


def _prepared(site: Site, index: int) -> Block:
    """An operand whose padding can neither raise an error nor change a reduction."""
    rule, block, fill = site.rule, site.blocks[index], None
    if not block.layout.axes or block.value.is_handle:
        return block
    reduced = "".join(f for f in "".join(site.factors.reduced) if f in site.axes)
    if index in rule.padding:
        fill = rule.padding[index]
        harmless = fill(site.b, block.value) if callable(fill) else fill
        block = block._replace(value=site.masked(index, harmless))
    elif reduced and rule.reduction:
        fill = blocks.identity(rule.reduction, block.value.dtype)
        block = block._replace(value=site.masked(index, fill, reduced))
    shape = _aligned(site, site.factors.operands[index], block.shape)
    return _resized(site.b, block, shape, block.shape, fill)


def _aligned(site: Site, term: Term, shape: Shape) -> Shape:
    """The shape, grown so that no block ends inside an item of a dimension's major factor.

    Three groups of four channels lie on two devices as 6 + 6, but an op needs them as 8 + 4.
    """
    sizes = list(shape)
    for dim, factors in enumerate(term):
        if len(factors) > 1 and factors[0] in site.axes and shape[dim]:
            major, count = site.factors.sizes[factors[0]], site.mesh.count(site.axes[factors[0]])
            if shape[dim] != major:
                sizes[dim] = shape[dim] // major * block_size(major, count) * count
    return tuple(sizes)


def _resized(b: Builder, block: Block, shape: Shape, kept: Shape, fill: Any = None) -> Block:
    """The block of a tensor that has another shape, and the same items within `kept`."""
    if shape == block.shape:
        return block
    box = everything(kept)
    return exchange(b, [block], [Piece(0, box, box)], block.layout, shape, fill)

"""One op at the moment of its expansion: what a rule's `lower` has to work with."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives import block as blocks
from tf_dtensor_rewrite.collectives.block import Block
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape
from tf_dtensor_rewrite.rules.notation import Factors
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
    """

    b: Builder
    node: Node
    rule: Rule
    factors: Factors
    blocks: list[Block]
    layouts: Sequence[Layout]
    axes: Mapping[str, Axes]

    @property
    def mesh(self) -> Mesh:
        assert self.node.mesh is not None
        return self.node.mesh

    @property
    def inputs(self) -> list[Value]:
        """The local operands."""
        return [block.value for block in self.blocks]

    def local_shape(self, result: int = 0) -> Shape:
        return self.layouts[result].local_shape(self.node.outputs[result].sizes)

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
        b, local, dims = self.b, self.local_shape(result), self.layouts[result].dims
        if None not in local:
            return b.const(local, whole.dtype)
        sizes = b.Unpack(whole, num=len(local))
        return b.Pack([n if axes else size for n, axes, size in zip(local, dims, sizes)])

    def apply(self, changes: Mapping[int, Value] | None = None, **attrs: Any) -> list[Value]:
        """Runs the op itself on the blocks, with some operands or attributes changed."""
        inputs = [(changes or {}).get(i, value) for i, value in enumerate(self.inputs)]
        return self.b.emit(
            self.node.op, inputs, self.node.attrs | attrs if attrs else self.node.attrs
        )


def run_on_blocks(site: Site) -> list[Value]:
    """The lowering of a rule that brings none: the op itself, with its padding made harmless."""
    rule, changes = site.rule, {}
    reduced = "".join(f for f in "".join(site.factors.reduced) if f in site.axes)
    for index, (value, layout, shape) in enumerate(site.blocks):
        if not layout.axes or value.is_handle or not layout.uneven_dims(shape):
            continue
        if index in rule.padding:
            changes[index] = site.masked(index, rule.padding[index])
        elif reduced and rule.reduction:
            changes[index] = site.masked(
                index, blocks.identity(rule.reduction, value.dtype), reduced
            )
    if rule.shape_operand is not None:
        changes[rule.shape_operand] = site.shape_vector(site.blocks[rule.shape_operand].value)
    return site.apply(changes)

"""Reads a loop as a function of one row, if no iteration depends on another.

That is so if the number of iterations is known, and each value that the loop carries is one of:

    a counter            i + 1
    an invariant         w, or a variable that is only read
    a list of rows       read, written or added to at this iteration's row, and nowhere else
    a stack of rows      pushed or popped once, which is how a gradient gets its saved values
    a sum                total + f(row), where nothing else looks at the total

For example, take `for i in range(3): ys[i] = tanh(xs[i] * w)`. The body is read once, node by
node. The counter is followed as the array [0, 1, 2] of its values, which shows that both lists are
used at row i only. So `xs[i]` becomes a parameter, `ys[i]` a result, and the arithmetic in between
is copied. In the gradient's loop the index comes off a stack, and is the array [2, 1, 0].
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS
from tf_dtensor_rewrite.graph.ops import MAP_ROWS, PER_DEVICE, effect
from tf_dtensor_rewrite.graph.selection import select
from tf_dtensor_rewrite.grappler_like.simplify.find_batch_indices import counted
from tf_dtensor_rewrite.grappler_like.simplify.inline_calls import inline
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.rules.row_loops import ROW_FUNCTION, RowFunction

_ON_INDICES = {"AddV2": np.add, "Sub": np.subtract, "Cast": np.asarray}
_DRAWS = ("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal")


class DependentRowsError(Exception):
    """The iterations are not known to be independent."""


def _require(condition: object) -> None:
    if not condition:
        raise DependentRowsError


class _List(NamedTuple):
    """A tensor list, as one iteration sees it.

    Attributes:
        start: The loop's operand that it began as. None for a list of zeros that the body made.
        item: What the iteration has put in its own row, if anything.
        is_popped: Whether the iteration has taken its row off the end.
    """

    start: Value | None
    item: Value | None = None
    is_popped: bool = False


class RowLoop:
    """A loop with independent iterations. Reading it changes nothing in its graph.

    Args:
        is_used: For each output of the loop, whether anything reads it.

    Attributes:
        mapped: The tensors of which each iteration reads one row, and their parameters.
        shared: The tensors that all iterations read whole, and their parameters.
        sources: The loop's own operands behind those: a variable's handle in place of its value.

    Raises:
        DependentRowsError: If it is any other loop.
    """

    def __init__(self, loop: Node, is_used: Sequence[bool]) -> None:
        self._loop, body = loop, loop.regions[1]
        self.is_used = is_used
        _require(not any(map(effect, loop.regions[0].nodes)))
        self._before, self._row = Builder().at(loop), Builder()
        self.mapped: dict[Value, Value] = {}
        self.shared: dict[Value, Value] = {}
        self.sources: list[Value] = []
        self._copies: dict[Value, Value] = {}  # From the loop's body to the row's function.
        self._order: np.ndarray | None = None  # The row of each iteration.
        self._index_params: dict[Value, Value] = {}

        ports = list(zip(body.params, body.results, loop.inputs))
        self._invariants = {param: start for param, result, start in ports if param is result}
        self._counters = {p: (v.tolist(), n) for p, r, v in ports if (n := _step(p, r, v))}
        self._count = self._iterations(loop.regions[0].results[0])
        _require(self._count > 1)
        self._indices = {  # Integers whose value in each iteration is known.
            param: first + step * np.arange(self._count)
            for param, (first, step) in self._counters.items()
        }
        self._lists = {p: _List(v) for p, _, v in ports if p.dtype is tf.variant}
        uses = body.uses()
        self._additions = {  # The ops that add to a sum, and the sum.
            result.node: param
            for param, result, _ in ports
            if param not in self._counters and _adds_to(param, result)
            if uses[param] == uses[result] == 1
        }
        for node in body.nodes:
            self._read(node)
        self._finish(is_used)

    def build(self, b: Builder) -> list[Value]:
        """Adds the `MapRows`, and returns what stands for the loop's outputs."""
        items, terms = list(self._items.values()), list(self._terms.values())
        body = prune(Graph([], self._row.nodes, items + terms))
        uses = body.uses()
        mapped = self.mapped
        shared = {value: param for value, param in self.shared.items() if uses[param]}
        body.params = [*mapped.values(), *shared.values()]
        inline(b, Graph(nodes=self._before.nodes), [])
        inputs = [b.const(self._count), *mapped, *shared]
        made = [Value(v.dtype, (self._count, *v.sizes)) for v in items] + [v.like() for v in terms]
        attrs = {
            "Tin": tuple(value.dtype for value in inputs),
            "Tout": tuple(value.dtype for value in made),
            ROW_FUNCTION: RowFunction(body, len(mapped), len(items)),
        }
        b.add(MAP_ROWS, inputs, attrs, made)

        outputs = list(self._outputs)
        for port, stack in zip(self._items, made):
            outputs[port] = _as_list(b, stack)
        for port, total in zip(self._terms, made[len(items) :]):
            outputs[port] = b.AddV2(outputs[port], total)
        return outputs

    def _iterations(self, condition: Value) -> int:
        """How often the body runs, if the condition only compares counters with constants."""
        test, (cond, body) = condition.node, self._loop.regions
        if test and test.op == "LogicalAnd":
            return min(map(self._iterations, test.inputs))
        if test is None or test.op != "Less":
            raise DependentRowsError
        in_body = dict(zip(cond.params, body.params))
        counter, limit = (in_body.get(value, value) for value in test.inputs)
        bound = self._invariants.get(limit, limit).tolist()
        _require(counter in self._counters and isinstance(bound, int))
        first, step = self._counters[counter]
        return len(range(first, bound, step))

    def _finish(self, is_used: Sequence[bool]) -> None:
        """Sorts the loop's outputs into stacked items, sums, and values that are known already."""
        self._items: dict[int, Value] = {}
        self._terms: dict[int, Value] = {}
        self._outputs = list(self._loop.inputs)
        body, before = self._loop.regions[1], self._before
        for port, (param, result) in enumerate(zip(body.params, body.results)):
            if param in self._counters:
                first, step = self._counters[param]
                self._outputs[port] = before.const(first + step * self._count, param.dtype)
            elif param in self._lists:
                _require(result in self._lists)
                start, item, is_popped = self._lists[result]
                _require(start is self._loop.inputs[port] and not (is_popped and is_used[port]))
                if item in self._indices and is_used[port]:
                    self._outputs[port] = _as_list(before, self._by_row(item))
                elif item and is_used[port]:
                    self._items[port] = self._copy(item)
            elif result.node and self._additions.get(result.node) is param:
                terms = [self._copy(value) for value in result.node.inputs if value is not param]
                self._terms[port] = self._row.AddN(terms) if len(terms) > 1 else terms[0]
            else:
                _require(param is result)
        results = [*self._items.values(), *self._terms.values()]
        _require(results and all(v.is_static and not v.is_handle for v in results) and self.mapped)
        self.mapped |= {self._by_row(index): param for index, param in self._index_params.items()}

    def _by_row(self, index: Value) -> Value:
        """A constant that has, in each row, the value of an index in that row's iteration."""
        _require(self._order is not None)
        return self._before.const(self._indices[index][self._order], index.dtype)

    def _copy(self, value: Value) -> Value:
        """The value in the row's function that stands for one of the loop's body."""
        if value not in self._copies:
            if value.const is not None:
                self._copies[value] = self._row.const(value.const, value.dtype)
            elif value in self._indices:
                self._copies[value] = self._index_params[value] = value.like()
            else:
                _require(value in self._invariants and not value.is_handle)
                operand = self._invariants[value]
                self.sources.append(operand)
                self._copies[value] = self.shared.setdefault(operand, operand.like())
        return self._copies[value]

    def _at_own_row(self, indices: np.ndarray | None) -> None:
        """Requires an index to go through the rows, and in the same direction as all others."""
        if indices is None:
            raise DependentRowsError
        rows = np.arange(self._count)
        orders = [rows, rows[::-1]] if self._order is None else [self._order]
        _require(any(np.array_equal(indices, order) for order in orders))
        self._order = indices

    def _take_row(self, tensor: Value, item: Value) -> None:
        """Makes a value of the body stand for this iteration's row of a tensor."""
        _require(tensor.sizes[:1] == (self._count,))
        if tensor.rank == 1 and tensor.dtype.is_integer and (known := counted(tensor)) is not None:
            self._indices[item] = known[self._order]
        else:
            row = Value(tensor.dtype, tensor.sizes[1:])
            self._copies[item] = self.mapped.setdefault(tensor, row)

    def _read(self, node: Node) -> None:
        self._row.at(node)
        if node in self._additions or _is_constant(node):
            return
        is_read = self._read_index(node) or self._read_list_op(node) or self._read_invariant(node)
        if is_read or self._read_draw(node):
            return
        inside = [node, *(each for region in node.regions for each in region.walk())]
        _require(not any(map(_must_stay_in_loop, inside)))
        inputs = [self._copy(value) for value in node.inputs]
        outputs = [dataclasses.replace(value) for value in node.outputs]
        self._row.add(node.op, inputs, node.attrs, outputs, tuple(r.copy() for r in node.regions))
        self._copies.update(zip(node.outputs, outputs))
        if node.op == "TensorListReserve":
            self._lists[node.output] = _List(None)

    def _read_index(self, node: Node) -> bool:
        """Follows arithmetic on counters."""
        if node.op not in _ON_INDICES or node.output.shape != ():
            return False
        operands = [self._indices.get(value, value.const) for value in node.inputs]
        if node.output.dtype not in (tf.int32, tf.int64) or any(v is None for v in operands):
            return False
        result = _ON_INDICES[node.op](*operands)  # type: ignore[operator]
        self._indices[node.output] = result.astype(node.output.dtype.as_numpy_dtype)
        return True

    def _read_invariant(self, node: Node) -> bool:
        """Finds the read of a variable, and the slice or the gather of one row of a tensor."""
        if not node.inputs or (operand := self._invariants.get(node.inputs[0])) is None:
            return False
        if node.op == "ReadVariableOp":
            (whole,) = self._before.add(
                node.op, [operand], node.attrs, [node.output.like()]
            ).outputs
            self._copies[node.output] = self.shared[whole] = whole.like()
            self.sources.append(operand)
            return True
        index = _row_index(node)
        if index not in self._indices or operand.sizes[:1] != (self._count,):
            return False
        self._at_own_row(self._indices[index])
        self._take_row(operand, node.output)
        return True

    def _read_draw(self, node: Node) -> bool:
        """Draws for all rows before the loop. With a seed, that would give other numbers."""
        if node.op not in _DRAWS or node.attrs["seed"] or node.attrs["seed2"]:
            return False
        _require(all(value.const is not None for value in node.inputs))
        b, (shape, *limits) = self._before, node.inputs
        operands = [b.const([self._count, *shape.tolist()], shape.dtype)]
        operands += [b.const(limit.const, limit.dtype) for limit in limits]
        self._take_row(b.emit(node.op, operands, node.attrs)[0], node.output)
        return True

    def _read_list_op(self, node: Node) -> bool:
        """Follows an op on a list that the loop carries, or that is added to one."""
        if not node.inputs or (held := self._lists.get(node.inputs[0])) is None:
            return False
        is_write = node.op == "TensorListSetItem"
        if held == _List(None) and not (is_write and node.inputs[1] in self._indices):
            return False  # The body uses this list for its own purposes.
        _require(not held.is_popped)
        if node.op == "TensorListElementShape":
            _require(node.inputs[0].shape is not None and None not in node.inputs[0].sizes)
            self._copies[node.output] = self._row.const(node.inputs[0].sizes, node.output.dtype)
        elif node.op == "TensorListGetItem":
            self._at_own_row(self._indices.get(node.inputs[1]))
            if held.item:
                self._copies[node.output] = self._copy(held.item)
            else:
                self._take_row(_stacked(held.start), node.output)
        elif is_write:
            self._at_own_row(self._indices.get(node.inputs[1]))
            _require(held.start is None or _length(held.start) == self._count)
            self._lists[node.output] = _List(held.start, node.inputs[2])
        elif node.op == "TensorListPushBack":
            self._at_own_row(np.arange(self._count))
            _require(held.item is None and _maker(held.start) == "EmptyTensorList")
            self._lists[node.output] = _List(held.start, node.inputs[1])
        elif node.op == "TensorListPopBack":
            self._at_own_row(np.arange(self._count)[::-1])
            _require(held.item is None)
            self._take_row(_stacked(held.start), node.outputs[1])
            self._lists[node.output] = _List(held.start, is_popped=True)
        else:
            _require(node.op == "AddN" and all(value in self._lists for value in node.inputs))
            self._lists[node.output] = self._add_lists([self._lists[v] for v in node.inputs])
        return True

    def _add_lists(self, lists: Sequence[_List]) -> _List:
        """A gradient adds lists that are zero but for this row to one that began as zeros."""
        starts = [each.start for each in lists if each.start]
        _require(len(starts) <= 1 and not any(each.is_popped for each in lists))
        _require(all(_maker(v) == "ZerosLike" and _length(v) == self._count for v in starts))
        items = [self._copy(each.item) for each in lists if each.item]
        _require(items)
        total = self._row.AddN(items) if len(items) > 1 else items[0]
        self._copies[total] = total
        return _List(next(iter(starts), None), total)


def _step(param: Value, result: Value, start: Value) -> int:
    """By how much a counter grows in each iteration. 0 if the carry is no counter."""
    update = result.node
    if not isinstance(start.tolist(), int) or not update or update.op != "AddV2":
        return 0
    step = update.inputs[1].tolist()
    return max(step, 0) if update.inputs[0] is param and isinstance(step, int) else 0


def _adds_to(param: Value, result: Value) -> bool:
    update = result.node
    if not update or update.op not in ("AddV2", "AddN") or not param.dtype.is_numeric:
        return False
    return param in update.inputs and all(value.shape == param.shape for value in update.inputs)


def _is_constant(node: Node) -> bool:
    return bool(node.outputs) and all(value.const is not None for value in node.outputs)


def _must_stay_in_loop(node: Node) -> bool:
    """An annotation needs the partitioner, and an effect its order. A check may run anywhere."""
    has_effect = not node.regions and node.op != "Assert" and effect(node)
    return bool(has_effect) or node.op in (*ANNOTATIONS, MAP_ROWS, PER_DEVICE)


def _row_index(node: Node) -> Value | None:
    """The i of `x[i]`, written as a slice or as a gather."""
    if node.op == "GatherV2":
        return node.inputs[1] if node.inputs[2].tolist() == 0 else None
    taken = select(node.op, node.inputs, node.attrs) if node.op == "StridedSlice" else None
    if not taken or taken.cuts or taken.added or not [*taken.late] == [*taken.dropped] == [0]:
        return None
    begin = node.inputs[1].node
    return begin.inputs[taken.entries[0]] if begin and begin.op == "Pack" else None


def _maker(value: Value | None) -> str:
    return value.node.op if value and value.node else ""


def _length(items: Value) -> int | None:
    return items.partial[0] if items.partial else None


def _stacked(items: Value | None) -> Value:
    """The tensor whose rows a list was made from."""
    if not (items and items.node and items.node.op == "TensorListFromTensor"):
        raise DependentRowsError
    return items.node.inputs[0]


def _as_list(b: Builder, tensor: Value) -> Value:
    items: Value = b.TensorListFromTensor(tensor, b.const(tensor.sizes[1:], tf.int32))
    return items

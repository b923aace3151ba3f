"""Gives every op a mesh, and makes each value that crosses from one mesh to another a transfer.

    c = Const on A; y = CopyToMesh(c, B)      ->      y = Const on B
    h = Tanh(x) on A; y = CopyToMesh(h, B)    ->      Send(h) on A; y = Recv() on B

The ops of one mesh are its cluster. Afterwards, only copies read across clusters. When the graph
goes on to be partitioned, each copy becomes an exchange, with a Send and a Recv for each block that
changes device. When it stays on whole tensors, each copy becomes one pair here.
"""

import dataclasses
from collections.abc import Sequence

from tf_dtensor_rewrite.collectives.local import LocalBackend
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, LIKES, NATIVE, pinned_layout
from tf_dtensor_rewrite.graph.ops import effect
from tf_dtensor_rewrite.grappler_like.plan.assign_meshes import assign_meshes, is_handover
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape


def handle_cross_cluster_dependencies(
    graph: Graph, default: Mesh | None = None, *, whole_tensors: bool = False
) -> Graph:
    """Assigns meshes, clones the constants that cross, and checks that the rest can be sent."""
    graph = assign_meshes(graph, default)
    for node in graph.walk():
        if node.op in ANNOTATIONS and NATIVE in node.attrs:  # DTensor's own have no kernels.
            node.attrs, node.device = {k: v for k, v in node.attrs.items() if k != NATIVE}, ""
    if len(graph.meshes()) == 1:
        return graph
    graph = _separate(graph, whole_tensors)
    return _send_whole_tensors(graph) if whole_tensors else graph


def _send_whole_tensors(graph: Graph) -> Graph:
    """Replaces each copy by a Send and a Recv between the first devices of its two meshes."""
    backend = LocalBackend()
    taken = {node.attrs["tensor_name"] for node in graph.walk() if node.op == "Send"}

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.regions and effect(node):
            node.op = node.op.removeprefix("Stateless")
            node.op = "StatefulPartitionedCall" if node.op == "PartitionedCall" else node.op
        if not _is_copy(node) or not (source := _mesh_of(node.inputs[0])) or not node.mesh:
            return None
        sender, receiver = (next(iter(mesh.devices), "") for mesh in (source, node.mesh))
        received = backend.send(b, node.inputs[0], sender, receiver)
        send, recv = b.nodes[-2:]
        while (key := send.attrs["tensor_name"]) in taken:  # By a pair that the graph came with.
            send.attrs["tensor_name"] = recv.attrs["tensor_name"] = f"{key}_"
        send.mesh, recv.name, received.layout = source, node.name, _target_layout(node)
        return [received]

    return rewrite_nodes(graph, visit)


def _separate(graph: Graph, whole_tensors: bool) -> Graph:
    courier = _Courier()

    def visit(b: Builder, node: Node) -> Sequence[Value] | None:
        assert node.mesh is not None
        for region in node.regions:
            _separate(region, whole_tensors)
        if node.op == "IdentityN" and len(set(map(_mesh_of, node.inputs))) > 1:
            ports = [_port_apart(b, value) for value in node.inputs]  # As tf.custom_gradient makes.
            courier.maybe_unused.update(b.nodes[-len(ports) :])
            return ports
        if _is_copy(node) and _constant_behind(node.inputs[0]):
            node.inputs[0] = courier.bring(b, node.inputs[0], _target_layout(node))
            if whole_tensors:  # Otherwise the annotation stays, to pin the layout.
                b.nodes[-1].name = node.name
                return node.inputs[:1]
        elif _is_copy(node):
            _check_shape_is_known(b, node.inputs[0])
        elif node.op not in ANNOTATIONS and not node.regions:
            for index, value in enumerate(node.inputs):  # A free or small value may cross.
                if _mesh_of(value) not in (None, node.mesh) and not value.is_handle:
                    node.inputs[index] = courier.fetch(b, value, node.mesh)
        courier.note(node)
        return None

    return _remove_unused(rewrite_nodes(graph, visit, regions=False), courier.maybe_unused)


class _Courier:
    """Gets values to the meshes that read them without a copy, each to each mesh once.

    Attributes:
        maybe_unused: Constants that have been cloned.
    """

    def __init__(self) -> None:
        self.maybe_unused: set[Node] = set()
        self._fetched: dict[tuple[Value, Mesh], Value] = {}
        self._from_constants: set[Value] = set()
        self._batch_axes: dict[tuple[Mesh | None, Shape], Axes] = {}

    def note(self, node: Node) -> None:
        """Is shown each op in turn."""
        if is_handover(node):
            self._batch_axes[node.mesh, node.output.sizes[:1]] = _target_layout(node).dims[0]
        is_plain = not (node.regions or node.controls or node.op in ANNOTATIONS or effect(node))
        if is_plain and all(v in self._from_constants and not v.is_handle for v in node.inputs):
            self._from_constants.update(node.outputs)

    def bring(self, b: Builder, value: Value, layout: Layout) -> Value:
        if constant := _constant_behind(value):
            self.maybe_unused.update(constant)
            return _clone(b, constant, layout)
        _check_shape_is_known(b, value)
        copy = dataclasses.replace(value, layout=layout, const=None)
        return b.add("Relayout", [value], {"T": value.dtype, "layout": layout}, [copy]).output

    def fetch(self, b: Builder, value: Value, mesh: Mesh) -> Value:
        """What follows from constants alone, such as a causal mask, is made again, not sent."""
        fetched, stack = self._fetched, [value]
        while stack:
            maker = (wanted := stack.pop()).node
            if (wanted, mesh) in fetched:
                continue
            if maker is None or not maker.inputs or wanted not in self._from_constants:
                fetched[wanted, mesh] = self.bring(b, wanted, self._layout(wanted, mesh))
            elif missing := [v for v in maker.inputs if (v, mesh) not in fetched]:
                stack += [wanted, *missing]
            else:
                made = [dataclasses.replace(v, layout=self._layout(v, mesh)) for v in maker.outputs]
                b.add(maker.op, [fetched[v, mesh] for v in maker.inputs], maker.attrs, made)
                fetched.update(((old, mesh), new) for old, new in zip(maker.outputs, made))
        return fetched[value, mesh]

    def _layout(self, value: Value, mesh: Mesh) -> Layout:
        """Replicated, unless the value has the rows of a batch that was handed over in blocks."""
        layout = Layout.replicated(mesh, value.rank)
        axes = self._batch_axes.get((mesh, value.sizes[:1]))
        return layout.with_dim(0, axes) if axes and value not in self._from_constants else layout


def _port_apart(b: Builder, value: Value) -> Value:
    b.mesh = _mesh_of(value) or b.mesh
    return b.add("Identity", [value], {"T": value.dtype}, [dataclasses.replace(value)]).output


def _mesh_of(value: Value) -> Mesh | None:
    return value.layout.mesh if value.layout else None


def _is_copy(node: Node) -> bool:
    return node.op in ANNOTATIONS and _mesh_of(node.inputs[0]) not in (None, node.mesh)


def _target_layout(copy: Node) -> Layout:
    assert copy.mesh is not None
    layout = copy.inputs[1].layout if copy.op in LIKES else pinned_layout(copy)
    fits = layout and layout.mesh == copy.mesh and layout.rank == copy.output.rank
    return layout if layout and fits else Layout.replicated(copy.mesh, copy.output.rank)


def _check_shape_is_known(b: Builder, value: Value) -> None:
    if value.is_handle or not value.is_static:
        what = "a handle" if value.is_handle else f"a value of unknown shape {value.shape}"
        raise UnsupportedError(
            f"{b.origin} copies {what} to another mesh, whose devices must know what to expect. "
            "Copy a tensor with a static shape; tf.ensure_shape can give it one."
        )


def _constant_behind(value: Value) -> list[Node]:
    """The ops that make a constant, through annotations, from the last to the first; or none."""
    path = []
    while (node := value.node) and (node.op in ANNOTATIONS or node.op in ("Identity", "IdentityN")):
        path.append(node)
        value = node.inputs[value.index]
    if node is None or node.op not in ("Const", "Fill"):  # tf.zeros and tf.ones may be a Fill.
        return []
    operands = [v.node for v in node.inputs if v.node and v.node.op == "Const"]
    return [*path, node, *operands] if len(operands) == len(node.inputs) else []


def _clone(b: Builder, constant: Sequence[Node], layout: Layout) -> Value:
    def clone(node: Node, layout: Layout) -> Value:
        inputs = [
            clone(v.node, Layout.replicated(layout.mesh, v.rank)) for v in node.inputs if v.node
        ]
        attrs = {name: value for name, value in node.attrs.items() if name[0] != "_"}
        new = b.add(node.op, inputs, attrs, [dataclasses.replace(node.output, layout=layout)])
        new.controls = controls
        return new.output

    controls = tuple(dict.fromkeys(control for node in constant for control in node.controls))
    return clone(next(node for node in constant if node.op in ("Const", "Fill")), layout)


def _remove_unused(graph: Graph, candidates: set[Node]) -> Graph:
    needed = {value.node for value in graph.results} | set(graph.targets)
    kept = []
    for node in reversed(graph.nodes):
        if node in needed or node not in candidates:
            kept.append(node)
            needed.update(node.needs)
    graph.nodes = kept[::-1]
    return graph

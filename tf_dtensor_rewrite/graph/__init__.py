"""A small typed graph, with import from and export to GraphDef."""

from tf_dtensor_rewrite.graph.builder import Builder, Visitor, rewrite_nodes
from tf_dtensor_rewrite.graph.ir import Graph, Node, Origin, Value

__all__ = ["Builder", "Graph", "Node", "Origin", "Value", "Visitor", "rewrite_nodes"]

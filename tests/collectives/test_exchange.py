"""A routing's transfers, carried out in NumPy, give each device its block at the stated cost."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_dtensor_rewrite as dr
from tests.oracle import layout
from tf_dtensor_rewrite.collectives.routing import Piece, Routing, everything
from tf_dtensor_rewrite.graph import Node

MESH = dr.Mesh.abstract({"x": 3, "y": 2})
layouts = st.sampled_from(["x-", "xy", "yx", "(xy)-", "-(yx)", "--"]).map(lambda s: layout(s, MESH))


@settings(max_examples=200)
@given(layouts, layouts, st.slices(11), st.slices(5))
def test_each_device_receives_exactly_what_it_lacks(source, target, rows, columns):
    whole = np.arange(55).reshape(11, 5)
    wanted = whole[rows, columns]
    piece = Piece(0, (range(11)[rows], range(5)[columns]), everything(wanted.shape))
    pieces = (piece,) if wanted.size else ()
    routing = Routing(((source, whole.shape),), target, wanted.shape, pieces)
    held = [whole[box] for box in source.blocks(whole.shape)]
    for device, box in enumerate(target.blocks(wanted.shape)):
        block, foreign = np.full(wanted[box].shape, -1), 0
        for sender, (_, taken, placed) in routing.transfers(device):
            block[np.ix_(*placed)] = held[sender][np.ix_(*taken)]
            foreign += math.prod(map(len, placed)) * (sender != device)
        np.testing.assert_array_equal(block, wanted[box])
        assert foreign == routing.received()[device] == np.setdiff1d(block, held[device]).size


@pytest.mark.parametrize("fill", [None, 3, True, -np.inf, 1 - 2j, b"pad"])
def test_a_routing_survives_its_string_form(fill):
    rows = layout("x-", MESH)
    piece = Piece(0, (range(6, -1, -2), None), (range(1, 5), None))
    routing = Routing(((rows, (7, None)),), rows, (6, None), (piece,), fill)
    assert Routing.of(Node("MeshExchange", [], {"_routing": routing.to_string()}, [])) == routing

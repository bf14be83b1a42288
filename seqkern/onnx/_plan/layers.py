"""Writes products and recurrences as steps on the engine's own layers."""

from typing import Any

import numpy as np

from seqkern._adapter_api import Array, BoundDense, Precision, bound_directions, lane_layout
from seqkern.convert._onnx_graph import name_of
from seqkern.onnx._accuracy import finer_of
from seqkern.onnx._plan.gathers import gather_rows
from seqkern.onnx._plan.operations import Product, Recurrence, digest_of
from seqkern.onnx._plan.ports import Addresses
from seqkern.onnx._plan.program import BLOCK, Binder, Program

# From this many weights up, a product may go to integers or BLAS, which need contiguous rows.
# Copying them is then a small part of its work.
_LEAST_FOR_PLAIN_ROWS = 6144
# Rough costs in cycles. A multiply-add of vectors takes about half a cycle, unless it must wait
# _LATENCY for the one before. _PER_GATE is for each vector of a cell's gates.
_PER_PRODUCT, _PER_MULTIPLY_ADD, _LATENCY, _PER_GATE = 60, 0.6, 4, 12


def _strides_of(addresses: Array, must_be_plain: bool) -> tuple[int, int] | None:
    """Give the strides along the rows and the depth, if a product can read the matrix in place."""
    (rows, depth), first = addresses.shape, int(addresses[0, 0])
    row_stride = int(addresses[1, 0]) - first if rows > 1 else depth
    depth_stride = int(addresses[0, 1]) - first if depth > 1 else 1
    if (
        first < 0
        or first // BLOCK != addresses[-1, -1] // BLOCK
        or row_stride < 0
        or depth_stride < 1
    ):
        return None
    if must_be_plain and (depth_stride > 1 or row_stride < depth):
        return None
    strided = first + row_stride * np.arange(rows)[:, None] + depth_stride * np.arange(depth)
    return (row_stride, depth_stride) if (addresses == strided).all() else None


class LayerWriter:
    """Adds the steps of products and recurrences to a program."""

    def __init__(self, program: Program, addresses: Addresses) -> None:
        self._program, self._addresses = program, addresses

    def _cycles(self, rows: int, depth: int, outputs: int) -> float:
        vectors = rows * self._program.padded(outputs) // self._program.vlen
        return _PER_PRODUCT + depth * max(_LATENCY, _PER_MULTIPLY_ADD * vectors)

    def write_product(self, product: Product) -> None:
        block, order = self._multiply(product, name_of(product.node), may_reorder=True)
        rows, outputs = product.result.shape
        starts = block + self._program.padded(outputs) * np.arange(rows)
        self._addresses.set(product.result[order], starts[:, None] + np.arange(outputs))

    def _multiply(self, product: Product, name: str, may_reorder: bool) -> tuple[int, Array]:
        """Add a product's step. Returns the address of its rows, and their order there."""
        program, left = self._program, self._addresses.of(product.left)
        (rows, depth), weight, bias = left.shape, product.weight, product.bias
        # The inputs are summed in their order in memory, which leaves fewer runs to gather.
        inputs = np.argsort(left[rows // 2], kind="stable")
        left, order = left[:, inputs], np.arange(rows)
        must_be_plain = weight.size >= _LEAST_FOR_PLAIN_ROWS
        strides = _strides_of(left, must_be_plain)
        if not strides and may_reorder:
            by_address = np.argsort(left[:, 0], kind="stable")
            if strides := _strides_of(left[by_address], must_be_plain):
                order = by_address
        first = int(left[order[0], 0])
        if not strides:
            strides = program.padded(depth), 1
            first = program.new_block(rows * strides[0])
            gather_rows(program, left, first + strides[0] * np.arange(rows))

        def bind(asked: Precision) -> Any:
            precision = finer_of(asked, product.coarsest)
            own_bias = None if bias is None else bias.copy()
            return BoundDense(weight.take(inputs, 1), own_bias, "identity", precision, True)

        key = digest_of(weight, bias, inputs), product.coarsest
        block = program.new_block(rows * program.padded(len(weight)))
        program.add_step(
            "product",
            (rows, first, *strides, block, product.has_blocks),
            cycles=self._cycles(rows, depth, len(weight)),
            binder=Binder(key, name, weight.size, product.coarsest, bind),
        )
        return block, order

    def write_recurrence(self, recurrence: Recurrence) -> None:
        """Add a product for all the inputs, a gather of the first states, and the recurrence."""
        program, (length, sequences, width) = self._program, recurrence.x.shape
        weights: list[Any] = recurrence.weights
        name = name_of(recurrence.node)
        x, hidden = recurrence.x.reshape(-1, width), recurrence.result.shape[2]
        projection = Product(
            np.empty(0),
            x,
            weights[0],
            weights[2],
            recurrence.node,
            recurrence.coarsest,
            recurrence.has_blocks,
        )
        inputs, _ = self._multiply(projection, f"{name}.weight_ih", may_reorder=False)

        def bind(asked: Precision) -> Any:
            precision = finer_of(asked, recurrence.coarsest)
            # The layer has no inputs, since their product and its bias are a step of their own.
            own = [weights[0][:, :0], weights[1], None, *weights[3:]]
            layer = recurrence.cell(*own, **recurrence.options | {"precision": precision})
            return bound_directions(layer)[0]

        key = (
            digest_of(weights[1], *weights[3:]),
            recurrence.cell,
            *recurrence.options.items(),
            recurrence.coarsest,
        )
        binder = Binder(key, name, weights[1].size, recurrence.coarsest, bind)
        lane_width, places = lane_layout(bind("full"))
        lanes = program.new_block(sequences * lane_width)
        states = lanes + np.array(places)[:, None] + lane_width * np.arange(sequences)
        first_states = self._addresses.of(recurrence.first_states).reshape(-1, hidden)
        gather_rows(program, first_states, states.ravel())
        out, starts, padded = lanes, states, program.padded(hidden)
        if length > 1:
            out = program.new_block(length * sequences * padded)
            outputs = out + padded * np.arange(length * sequences).reshape(length, sequences)
            starts = np.vstack([outputs, states[1:]])
        self._addresses.set(recurrence.result, starts[..., None] + np.arange(hidden))
        columns = len(weights[1]) // hidden * padded
        gates = _PER_PRODUCT + _PER_GATE * sequences * columns / program.vlen
        program.add_step(
            "recurrence",
            (length, sequences, inputs, lanes, out, recurrence.saturates_nan),
            not recurrence.first_states[0].any(),
            cycles=length * (self._cycles(sequences, hidden, columns) + gates),
            binder=binder,
        )

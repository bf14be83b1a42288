"""Finds the dense layers of a graph: a constant matrix product, then any bias and activation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from seqkern._types import Activation, Array, Precision
from seqkern.convert._onnx_graph import Node, Value, ancestry

_ACTIVATIONS: dict[str, Activation] = {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh"}
# Below this many weights, integers save less than the 0.15 µs that a custom operator adds to a row.
_LEAST_FOR_INTEGERS = 128 * 128


class Product(NamedTuple):
    """A dense layer. Its input is the first node's first, and its output the last node's."""

    nodes: list[Node]
    stored: list[Value | None]  # where the weight and the bias come from
    weight: Array  # (out, in)
    bias: Array | None
    activation: Activation


def find_product(node: Node, only_reader: Callable[[Node], Node | None]) -> Product | None:
    """The layer that begins at a MatMul or Gemm node, if seqkern can run it exactly."""
    try:
        product = _read_gemm(node) if node.operator == "Gemm" else _read_matmul(node)
    except ValueError:  # its weights are not stored
        return None
    if product is None or _is_quantised(product):
        return None
    if product.bias is None and (add := only_reader(node)) and add.operator == "Add":
        product = _with_bias(product, add)
    if (last := only_reader(product.nodes[-1])) and last.operator in _ACTIVATIONS:
        return product._replace(
            nodes=[*product.nodes, last], activation=_ACTIVATIONS[last.operator]
        )
    return product


def _is_quantised(product: Product) -> bool:
    """ONNX Runtime has integer kernels of its own for such a graph."""
    makers = (value.source for value in ancestry(product.stored))
    return any(isinstance(node, Node) and node.operator == "DequantizeLinear" for node in makers)


def saves_passes(product: Product, rank: int | None) -> bool:
    """In float32 both libraries multiply at the machine's peak, so only fusing can gain.

    ONNX Runtime itself fuses the bias and the activation, but only where the input is a matrix.
    """
    return len(product.nodes) > 1 and rank is not None and rank > 2


def may_gain_by_integers(product: Product, precision: Precision) -> bool:
    return precision != "full" and product.weight.size >= _LEAST_FOR_INTEGERS


def _read_matmul(node: Node) -> Product | None:
    matrix = node.stored_input(1, "B")
    if matrix is None or matrix.ndim != 2 or matrix.dtype != np.float32 or not node.input(0):
        return None
    return Product([node], [node.input(1)], matrix.T, None, "identity")


def _read_gemm(node: Node) -> Product | None:
    """alpha A B + beta C, in which B may be transposed."""
    attributes, product = node.attributes(), _read_matmul(node)
    if product is None or attributes.get("transA"):
        return None
    weight = product.weight.T if attributes.get("transB") else product.weight
    bias, beta = node.stored_input(2, "C"), attributes.get("beta", 1)
    if bias is not None and not _is_bias(bias, len(weight), most_axes=2):
        return None
    return product._replace(
        stored=node.inputs[1:],
        weight=weight * np.float32(attributes.get("alpha", 1)),
        bias=None if bias is None or not beta else np.resize(bias * np.float32(beta), len(weight)),
    )


def _with_bias(product: Product, add: Node) -> Product:
    position = int(add.proto.input[0] == product.nodes[0].proto.output[0])
    try:
        bias = add.stored_input(position, "the bias")
    except ValueError:
        return product
    # More axes than one could add some to the result.
    if bias is None or not _is_bias(bias, len(product.weight), most_axes=1):
        return product
    return product._replace(
        nodes=[*product.nodes, add],
        stored=[*product.stored, add.input(position)],
        bias=np.resize(bias, len(product.weight)),
    )


def _is_bias(array: Array, outputs: int, most_axes: int) -> bool:
    shapes = [(), (1,), (outputs,), (1, 1), (1, outputs)]
    return array.dtype == np.float32 and array.shape in shapes and array.ndim <= most_axes

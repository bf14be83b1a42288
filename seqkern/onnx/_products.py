"""Finds dense layers and convolutions: a constant product, then any bias and activation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from seqkern._types import Activation, Array, Precision
from seqkern.convert._onnx_graph import Node, Value, ancestry

_ACTIVATIONS: dict[str, Activation] = {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh"}
# Below this many weights, integers save less than the 0.15 µs that a custom operator costs.
_LEAST_FOR_INTEGERS = 128 * 128


class Windows(NamedTuple):
    steps: int
    hop: int
    padding: tuple[int, int]  # before and after the signal


class Product(NamedTuple):
    """A dense layer. Its input is the first node's first, and its output the last node's."""

    nodes: list[Node]
    stored: list[Value | None]  # where the weight and the bias come from
    weight: Array  # (out, in)
    bias: Array | None
    activation: Activation
    windows: Windows | None = None  # of a convolution, whose input row is a window


def find_product(node: Node, only_reader: Callable[[Node], Node | None]) -> Product | None:
    """The layer that begins at one of the READERS, if seqkern can run it exactly."""
    try:
        product = READERS[node.operator](node)
    except ValueError:  # its weights are not stored
        return None
    if product is None or product.weight.size == 0 or _is_quantised(product):
        return None
    reader = only_reader(node)
    if reader and reader.operator == "BatchNormalization":  # ONNX Runtime folds it into the weights
        return None
    if reader and reader.operator == "Add" and product.bias is None and not product.windows:
        product = _with_bias(product, reader)
    if (last := only_reader(product.nodes[-1])) and last.operator in _ACTIVATIONS:
        return product._replace(
            nodes=[*product.nodes, last], activation=_ACTIVATIONS[last.operator]
        )
    return product


def _is_quantised(product: Product) -> bool:
    """ONNX Runtime has integer kernels of its own for such a graph."""
    makers = (value.source for value in ancestry(product.stored))
    return any(isinstance(node, Node) and node.operator == "DequantizeLinear" for node in makers)


def gains_in_float32(product: Product, rank: int | None) -> bool:
    """Both libraries multiply at the machine's peak, so only the work around that can shrink."""
    if product.windows is None:
        # ONNX Runtime too fuses the bias and the activation, but only if the input is a matrix.
        return len(product.nodes) > 1 and rank is not None and rank > 2
    # It copies out every window, slowly if they hop, where seqkern transposes every result and
    # fills whole vectors. These bounds are measured on long signals; short ones gain up to 5x.
    outputs, depth = map(int, product.weight.shape)
    if product.windows.steps == 1 or outputs < 8 or depth < 48:
        return False
    if product.windows.hop > 1:
        return 4 * depth >= 3 * outputs
    return depth >= 2 * outputs and -outputs % 16 <= 8


def precision_for(product: Product, asked: Precision) -> Precision:
    # A filter bank on a raw signal has bands far quieter than the rounding of its loudest, and
    # models go on to normalise each band.
    is_filter_bank = product.windows and product.windows.steps == product.weight.shape[1]
    return "full" if is_filter_bank or product.weight.size < _LEAST_FOR_INTEGERS else asked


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


def _read_conv(node: Node) -> Product | None:
    """Along one axis, with every channel in every result and no step left out."""
    attributes, filters, bias = (
        node.attributes(),
        node.stored_input(1, "W"),
        node.stored_input(2, "B"),
    )
    if filters is None or filters.ndim != 3 or filters.dtype != np.float32 or not node.input(0):
        return None
    outputs, channels, steps = filters.shape
    (hop,), (before, after) = attributes.pop("strides", [1]), attributes.pop("pads", [0, 0])
    plain = {"group": 1, "dilations": [1], "kernel_shape": [steps], "auto_pad": b"NOTSET"}
    if plain | attributes != plain or not 0 < hop <= steps:
        return None
    if not (0 <= before < steps and 0 <= after < steps):
        return None
    if bias is not None and (bias.shape != (outputs,) or bias.dtype != np.float32):
        return None
    weight = filters.swapaxes(1, 2).reshape(outputs, steps * channels)
    windows = Windows(steps, hop, (before, after))
    return Product([node], node.inputs[1:], weight, bias, "identity", windows)


READERS = {"MatMul": _read_matmul, "Gemm": _read_gemm, "Conv": _read_conv}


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

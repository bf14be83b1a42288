"""Finds dense layers and convolutions: a stored product, then any bias and activation."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from seqkern._adapter_api import Activation, Array, Precision, integers_repay, served_precision
from seqkern.convert._onnx_constants import Constants
from seqkern.convert._onnx_graph import attributes_of, input_of, operator_of
from seqkern.onnx._contractions import Contraction, read_einsum, read_matmul
from seqkern.onnx._editing import only_reader, rank_of, size_of

ACTIVATIONS: dict[str, Activation] = {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh"}
# Below this many weights, integers save less than the 0.15 µs that a custom operator costs.
_LEAST_FOR_INTEGERS = 128 * 128
# A windowed sinusoid has nine tenths of its power in _PEAK_BINS bins. A sample of a matrix's rows
# or columns is enough to show that.
_PEAK_BINS, _SAMPLED_LINES = 4, 16


class Windows(NamedTuple):
    """The windows of a 1-D convolution: `steps` is its kernel's size, and `hop` its stride."""

    steps: int
    hop: int
    padding: tuple[int, int]  # before and after the signal


class Product(NamedTuple):
    """A dense layer. Its output is that of its last node."""

    nodes: list[ir.Node]
    contraction: Contraction
    bias: Array | None = None
    stored_bias: ir.Value | None = None
    activation: Activation = "identity"
    windows: Windows | None = None  # of a convolution, whose input row is a window


def find_product(node: ir.Node, constants: Constants) -> Product | None:
    """Find the layer that begins at one of the READERS, if seqkern can run it exactly."""
    try:
        product = READERS[operator_of(node)](node, constants) if len(node.outputs) == 1 else None
    except ValueError:  # an attribute of the wrong type
        return None
    # ONNX Runtime has integer kernels of its own for a quantised graph.
    if product is None or constants.origin(product.contraction.stored) in constants.dequantised:
        return None
    reader = only_reader(node.outputs[0])
    if reader and reader.op_type == "BatchNormalization":  # ONNX Runtime folds it into the weights
        return None
    if product.contraction.y_order or product.activation != "identity":
        return product
    if reader and operator_of(reader) == "Add" and product.bias is None and not product.windows:
        product = _with_bias(product, reader, constants)
    last = only_reader(product.nodes[-1].outputs[0])
    if last and (activation := ACTIVATIONS.get(operator_of(last))):
        return product._replace(nodes=[*product.nodes, last], activation=activation)
    return product


def gains_in_float32(product: Product) -> bool:
    """True if seqkern would beat ONNX Runtime on a product in float32.

    Both multiply at the machine's peak, so only the work around that can shrink.
    """
    first, contraction = product.nodes[0], product.contraction
    groups, outputs, depth = map(int, contraction.weight.shape)
    if product.windows is not None:
        # ONNX Runtime copies out every window, slowly if they hop. seqkern transposes every result
        # and fills whole vectors. These bounds are measured on long signals; short ones gain
        # up to 5x.
        if product.windows.steps == 1 or outputs < 8 or depth < 48:
            return False
        if product.windows.hop > 1:
            return 4 * depth >= 3 * outputs
        return depth >= 2 * outputs and -outputs % 16 <= 8
    if first.op_type == "Einsum":  # ONNX Runtime arranges the weights anew in every run
        return True
    if groups > 1 or len(contraction.outer) > 1:
        # ONNX Runtime takes one unprepared matrix of weights at a time, which many rows repay.
        rows = 1 if rank_of(contraction.x) == 1 else size_of(contraction.x, -2)
        return rows == 1 and first.inputs[0] is contraction.x
    # ONNX Runtime too fuses the bias and the activation, but only if the input is a matrix.
    return len(product.nodes) > 1 and (rank_of(product.nodes[-1].outputs[0]) or 0) > 2


def precision_for(product: Product, asked: Precision) -> Precision:
    """Give the precision that a product takes: the one asked for, or a finer one."""
    weight = product.contraction.weight
    # A filter bank on a raw signal has bands far quieter than the rounding of its loudest, and
    # models go on to normalise each band.
    is_filter_bank = product.windows and product.windows.steps == weight.shape[2]
    return "full" if is_filter_bank else precision_for_weights(weight, asked)


def precision_for_weights(weight: Array, asked: Precision) -> Precision:
    """Choose the precision of a product by weights of shape (groups, out, in)."""
    if weight.size < _LEAST_FOR_INTEGERS or not integers_repay(*weight.shape[:0:-1]):
        return "full"
    is_too_coarse = asked == "int8" and _is_fourier_transform(weight[0])
    return served_precision("int16" if is_too_coarse else asked)


def _is_fourier_transform(matrix: Array) -> bool:
    """True if the rows or the columns are sinusoids. In int8, a spectrum loses its quiet bands."""
    for lines in matrix, matrix.T:
        some = np.nan_to_num(lines[:: len(lines) // _SAMPLED_LINES + 1], posinf=0, neginf=0)
        power = np.sort(np.abs(np.fft.rfft(some.astype(float))) ** 2)
        if power.shape[1] > 8 * _PEAK_BINS and power[:, -_PEAK_BINS:].sum() > 0.9 * power.sum():
            return True
    return False


def _read_matmul(node: ir.Node, constants: Constants) -> Product | None:
    read = read_einsum if node.op_type == "Einsum" else read_matmul
    contraction = read(node, constants)
    return contraction and Product([node], contraction)


def _read_gemm(node: ir.Node, constants: Constants) -> Product | None:
    """Read alpha A B + beta C, where C must be a stored bias, and a FusedGemm's activation."""
    attributes, product = attributes_of(node), _read_matmul(node, constants)
    activation = ACTIVATIONS.get(attributes["activation"]) if node.domain else "identity"
    if product is None or activation is None:
        return None
    product, stored = product._replace(activation=activation), input_of(node, 2)
    if stored is None:
        return product
    contraction, bias, beta = product.contraction, constants.find(stored), attributes.get("beta", 1)
    most_axes = 2 if contraction.rank == 2 or (rank_of(contraction.x) or 0) > 1 else 1
    if bias is None or not _is_bias(bias, contraction.outer[0], most_axes):
        return None
    bias = np.resize(bias * np.float32(beta), contraction.outer) if beta else None
    return product._replace(bias=bias, stored_bias=stored)


def _read_conv(node: ir.Node, constants: Constants) -> Product | None:
    """Read a 1-D convolution with one group, no dilation, and windows that overlap or meet."""
    attributes, (x, stored, stored_bias) = (
        attributes_of(node),
        (input_of(node, i) for i in range(3)),
    )
    if not (x and stored and constants.varies(x)):
        return None
    filters, bias = constants.find(stored), constants.find(stored_bias)
    if filters is None or filters.ndim != 3 or filters.dtype != np.float32 or filters.size == 0:
        return None
    outputs, channels, steps = filters.shape
    (hop,), (before, after) = attributes.pop("strides", [1]), attributes.pop("pads", [0, 0])
    plain = {"group": 1, "dilations": [1], "kernel_shape": [steps], "auto_pad": "NOTSET"}
    if plain | attributes != plain or not 0 < hop <= steps:
        return None
    if not (0 <= before < steps and 0 <= after < steps):
        return None
    if stored_bias and (bias is None or bias.shape != (outputs,) or bias.dtype != np.float32):
        return None
    weight = filters.swapaxes(1, 2).reshape(1, outputs, steps * channels)
    contraction = Contraction(x, stored, weight, (steps * channels,), (outputs,))
    windows = Windows(steps, hop, (before, after))
    return Product([node], contraction, bias, stored_bias, windows=windows)


READERS = {
    **dict.fromkeys(["MatMul", "Einsum", "com.microsoft.FusedMatMul"], _read_matmul),
    **dict.fromkeys(["Gemm", "com.microsoft.FusedGemm"], _read_gemm),
    "Conv": _read_conv,
}


def _with_bias(product: Product, add: ir.Node, constants: Constants) -> Product:
    """Take the Add that follows a product as its bias, if it adds a stored row."""
    stored = input_of(add, int(add.inputs[0] is product.nodes[0].outputs[0]))
    if stored is None or (rank_of(stored) or 0) > 1:  # more axes could add some to the result
        return product
    outer, bias = product.contraction.outer, constants.find(stored)
    if bias is None or not outer or not _is_bias(bias, outer[-1], most_axes=1) or add.attributes:
        return product
    bias = np.broadcast_to(bias, outer).ravel()
    return product._replace(nodes=[*product.nodes, add], bias=bias, stored_bias=stored)


def _is_bias(array: Array, outputs: int, most_axes: int) -> bool:
    """True if an array is one float32 number, or a row of one for each output."""
    shapes = [(), (1,), (outputs,), (1, 1), (1, outputs)]
    return array.dtype == np.float32 and array.shape in shapes and array.ndim <= most_axes

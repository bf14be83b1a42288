"""All that the adapters (`convert`, `torch` and `onnx`) may use beyond the public API.

`_adapter_api.pxd` is the same list for their compiled modules.
"""

from typing import Any

from seqkern._core import (
    ACTIVATIONS,
    HAS_VECTORS,
    MEMORY_PORT,
    OPERAND_SOURCES,
    OPERATIONS,
    STEP_KINDS,
    STRIP_STREAMS,
    BoundDense,
    BoundLayer,
    BoundPlan,
    FrameRunner,
    Network,
    backward_borrowed,
    int64_copy,
    integers_repay,
    lane_layout,
    minor_products,
    prepare_borrowed,
    read_activation,
    read_flag,
    refuse_masked,
    run_borrowed,
    saved_size,
    served_precision,
    shapes_of_arrays,
    softmax_loss,
    softmax_restored,
    time_major_offsets,
    vector_length,
)
from seqkern._formats import Count, Formats, counts_of, shares_of
from seqkern._immutable import Immutable
from seqkern._types import Activation, Array, Precision
from seqkern.code_tree import _lists_of as lists_of
from seqkern.code_tree import _tables_of as tables_of
from seqkern.crf import _loss_grad as crf_loss_grad
from seqkern.dense import Dense
from seqkern.recurrent._models import CELLS, Layer, Model
from seqkern.runtime import NO_VECTORS

__all__ = [
    "ACTIVATIONS",
    "CELLS",
    "HAS_VECTORS",
    "MEMORY_PORT",
    "NO_VECTORS",
    "OPERAND_SOURCES",
    "OPERATIONS",
    "STEP_KINDS",
    "STRIP_STREAMS",
    "Activation",
    "Array",
    "BoundDense",
    "BoundLayer",
    "BoundPlan",
    "Count",
    "Formats",
    "FrameRunner",
    "Immutable",
    "Network",
    "Precision",
    "backward_borrowed",
    "bound_dense",
    "bound_directions",
    "counts_of",
    "crf_loss_grad",
    "int64_copy",
    "integers_repay",
    "lane_layout",
    "lists_of",
    "minor_products",
    "network_of",
    "options_of",
    "prepare_borrowed",
    "read_activation",
    "read_flag",
    "refuse_masked",
    "run_borrowed",
    "saved_size",
    "served_precision",
    "shapes_of_arrays",
    "shares_of",
    "softmax_loss",
    "softmax_restored",
    "tables_of",
    "time_major_offsets",
    "vector_length",
]


def bound_dense(dense: Dense) -> BoundDense:
    """Give the prepared weights of a dense layer."""
    return dense._bound


def bound_directions(model: Model) -> tuple[BoundLayer, ...]:
    """Give the prepared directions of a recurrent layer, or of a stack of one level."""
    (directions,) = model._levels
    return directions


def network_of(model: Model) -> Network:
    """Give the compiled network, which runs a recurrent model and counts its rows."""
    return model._network


def options_of(layer: Layer[Any]) -> dict[str, Any]:
    """Give the keyword arguments that a recurrent layer was made with."""
    return dict(layer._options)

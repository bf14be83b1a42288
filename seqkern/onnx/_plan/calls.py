"""Defines what an operator's entry in the planner's tables is given."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from seqkern._adapter_api import Array
from seqkern.onnx._plan.trace import Computed, Tensor, Trace

# An entry takes a Call and then the node's inputs, and gives a value or a tuple of several. A value
# is a tensor, or for ONNX's sequences a list of them.
Entry: TypeAlias = Callable[..., Any]


class Call(NamedTuple):
    """A node as its entry sees it: with its attributes, and the trace to record in."""

    node: ir.Node
    attributes: dict[str, Any]
    trace: Trace

    @property
    def opset(self) -> int:
        return self.node.version or 0

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def integers(self, name: str, given: Tensor | None = None, default: Any = None) -> Any:
        """Read a list of integers that is an input, or in earlier opsets an attribute."""
        if given is None:
            return self.get(name, default)
        return [int(each) for each in constant(given, name).ravel().tolist()]

    def computed(self, tensor: Tensor) -> Computed:
        """Treat a tensor as computed, though it may be stored."""
        return Computed(self.trace, self.trace.ids_of(tensor), tensor.dtype)


def constant(tensor: Any, role: str) -> Array:
    """Give a stored tensor's array. A computed one raises a ValueError that names its role."""
    if not isinstance(tensor, np.ndarray):
        raise ValueError(f"the data, and not only its shape, decides its {role}")
    return tensor


def axis_of(axis: int, rank: int) -> int:
    """Check an axis, and count it from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"its axis {axis} is out of range for rank {rank}")
    return axis % rank

"""Finds the products whose small results matter, and keeps them in float32.

Integers bound a product's absolute error. But a logarithm, a root or a divisor turns a small number
into a large one, as when a model takes the log of a spectrum, and so needs relative accuracy.
"""

from collections.abc import Sequence

import numpy as np

from seqkern.onnx._plan.operations import Chain, Operation, Product, is_ids

_MAGNIFYING = {"log", "sqrt", "power", "divide_into"}
# A small error in the argument of these is a small error in their result.
_BOUNDING = {
    *("sigmoid", "tanh", "erf", "exp", "softplus", "sin", "cos", "atan"),
    *("less", "greater", "equal", "round", "floor"),
}
# A plain sum of this many, as in a normalisation, is as accurate as its large terms.
_MANY_TERMS = 16


def spare_fragile_products(operations: Sequence[Operation], id_count: int) -> None:
    fragile = np.zeros(id_count, bool)
    for operation in reversed(operations):
        fragile[0] = False
        matters = bool(fragile[operation.result].any())
        if isinstance(operation, Product) and matters:
            operation.coarsest, fragile[operation.left] = "full", True
        if not isinstance(operation, Chain):
            continue
        for name, operands in reversed(operation.instructions):
            matters = name in _MAGNIFYING or (matters and name not in _BOUNDING)
            if name == "divide" or (matters and name != "divide_into"):
                for ids in filter(is_ids, operands):
                    fragile[ids] = True
        if matters and (reduction := operation.reduction):
            if reduction.factors is not None and is_ids(reduction.factors):
                fragile[reduction.factors] = True
            if reduction.factors is not None or len(reduction.terms) < _MANY_TERMS:
                fragile[reduction.terms] = True

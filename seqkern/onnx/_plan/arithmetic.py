"""Records elementwise operators, each as a few of the executor's instructions."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from seqkern._adapter_api import Array
from seqkern.onnx._plan.calls import Call, Entry, constant
from seqkern.onnx._plan.trace import BOOL, FLOAT, WIDE_INTEGERS, Computed, Tensor


def choose(condition: Computed, yes: Any, no: Any, dtype: np.dtype[Any] = FLOAT) -> Computed:
    return condition.trace.compute("choose", condition, yes, no, dtype=dtype)


def equal(call: Call, a: Any, b: Any) -> Computed:
    return call.trace.compute("equal", a, b, dtype=BOOL)


def _variadic(operation: str) -> Entry:
    """Make an entry that combines any number of inputs from the left."""

    def entry(call: Call, *inputs: Tensor) -> Tensor:
        def combine(a: Tensor, b: Tensor) -> Tensor:
            return call.trace.compute(operation, a, b, dtype=a.dtype)

        return functools.reduce(combine, inputs)

    return entry


def _truncate(x: Computed) -> Computed:
    """Round towards zero."""
    return choose(x < 0, -(-x).apply("floor"), x.apply("floor")) + 0  # integers have no -0


def _quotient(call: Call, a: Tensor, b: Tensor) -> Computed:
    """Divide as floats, without rounding, whatever the operands' type."""
    # A plan could not report a zero divisor, and the check's noise would crash ONNX Runtime 1.19.
    if a.dtype != FLOAT and isinstance(b, Computed):
        raise ValueError("it divides by a computed integer")
    if isinstance(a, np.ndarray):
        call.trace.check_stored(a)
    return call.trace.compute("divide", a, b)


def _divide(call: Call, a: Tensor, b: Tensor) -> Computed:
    quotient = _quotient(call, a, b)
    return quotient if a.dtype == FLOAT else call.trace.as_type(_truncate(quotient).ids, a.dtype)


def _remainder(call: Call, a: Tensor, b: Tensor) -> Any:
    """Record a Mod. The result has the dividend's sign with `fmod`, and else the divisor's."""
    if a.dtype == FLOAT:
        if not call.get("fmod"):
            raise ValueError("it takes remainders of floats with the divisor's sign")
        return call.trace.compute("remainder", a, b)
    if call.get("fmod"):
        return a - _divide(call, a, b) * b
    quotient = _quotient(call, a, b).apply("floor")
    return a - call.trace.as_type(quotient.ids, a.dtype) * b


def power(call: Call, base: Tensor, exponent: Any) -> Computed:
    """Record a power. A single stored exponent avoids the C library's slow pow where it can."""
    if base.dtype != FLOAT:
        raise ValueError("it takes powers of integers")
    if isinstance(base, Computed) and not isinstance(exponent, Computed) and np.size(exponent) == 1:
        x = base.reshape(np.broadcast_shapes(base.shape, np.shape(exponent)))
        if (number := float(np.ravel(exponent)[0])) in _QUICK_POWERS:
            return _QUICK_POWERS[number](x)
        if math.isfinite(number) and not number.is_integer():
            return (x.apply("log") * number).apply("exp")
    return call.trace.compute("power", base, exponent)


_QUICK_POWERS: dict[float, Callable[[Computed], Computed]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x).apply("square"),
    0.5: lambda x: x.apply("sqrt"),
    -0.5: lambda x: 1 / x.apply("sqrt"),
    -1: lambda x: 1 / x,
}


def _where(call: Call, condition: Tensor, yes: Tensor, no: Tensor) -> Computed:
    """Record a Where. With a stored condition it only moves ids."""
    if isinstance(condition, Computed):
        return choose(condition, yes, no, yes.dtype)
    call.trace.afford(np.broadcast_shapes(condition.shape, yes.shape, no.shape))
    ids = np.where(condition, call.trace.ids_of(yes), call.trace.ids_of(no))
    return Computed(call.trace, ids, yes.dtype)


def _cast(call: Call, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if x.dtype == dtype:
        return x
    x = call.computed(x)
    if dtype == BOOL:
        return 1 - equal(call, x, 0)
    if dtype != FLOAT and dtype not in WIDE_INTEGERS:
        raise ValueError(f"it casts to {dtype}")
    if x.dtype == FLOAT:
        return call.trace.as_type(_truncate(x).ids, dtype)
    return Computed(call.trace, x.ids, dtype)


def _target_type(call: Call) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(call.get("to")))


def _clip(call: Call, x: Tensor, low: Any = None, high: Any = None) -> Computed:
    """Bound x on both sides. A bound that is not given is the largest finite number."""
    largest = np.finfo(np.float32).max
    low = call.get("min", -largest) if low is None else low
    high = call.get("max", largest) if high is None else high
    return call.computed(x).apply("maximum", low).apply("minimum", high)


def _one_hot(call: Call, indices: Computed, depth: Tensor, values: Tensor) -> Computed:
    (count,), (off, on) = call.integers("depth", depth), constant(values, "values")
    call.trace.afford([count])
    classes, x = np.arange(count), _cast(call, indices, WIDE_INTEGERS[1])[..., None]
    hits = equal(call, x, classes).apply("maximum", equal(call, x, classes - count))
    result = choose(hits, on, off, values.dtype)
    return result.moved(np.moveaxis(result.ids, -1, call.get("axis", -1)))


def _is_infinite(call: Call, x: Computed) -> Computed:
    # Nothing equals NaN, so that stands for a sign that is not wanted.
    high = np.inf if call.get("detect_positive", 1) else np.nan
    low = -np.inf if call.get("detect_negative", 1) else np.nan
    return equal(call, x, high).apply("maximum", equal(call, x, low))


def _exponential_unit(x: Computed, alpha: float, argument: Computed) -> Computed:
    return choose(x < 0, (argument.apply("exp") - 1) * alpha, x)


def _selu(call: Call, x: Computed) -> Computed:
    alpha, gamma = call.get("alpha", 1.6732632423543772), call.get("gamma", 1.0507009873554805)
    return _exponential_unit(x, alpha, x) * float(gamma)


def _hard_sigmoid(x: Computed, slope: float, middle: float) -> Computed:
    return (x * slope + middle).apply("minimum", 1).apply("maximum", 0)


def _gelu(call: Call, x: Computed) -> Computed:
    if call.get("approximate") == "tanh":
        curve = (((x * x) * 0.044715 + 1) * x * math.sqrt(2 / math.pi)).apply("tanh")
    else:
        curve = (x * math.sqrt(0.5)).apply("erf")
    return (curve + 1) * 0.5 * x


def _shrink(call: Call, x: Computed) -> Computed:
    edge, bias = call.get("lambd", 0.5), call.get("bias", 0)
    return choose(x < -edge, x + bias, choose(x > edge, x - bias, 0), x.dtype)


def _cosh(x: Computed) -> Computed:
    return (x - math.log(2)).apply("exp") + (-math.log(2) - x).apply("exp")


def _applying(operation: str) -> Entry:
    """Make the entry of an operator that is one instruction with no operand."""
    return lambda call, x: x.apply(operation)


ARITHMETIC: dict[str, Entry] = {
    "Add": lambda call, a, b: a + b,
    "Sub": lambda call, a, b: a - b,
    "Mul": lambda call, a, b: a * b,
    "Div": _divide,
    "Mod": _remainder,
    "Pow": power,
    "Sum": _variadic("add"),
    "Mean": lambda call, *inputs: _variadic("add")(call, *inputs) / len(inputs),
    **dict.fromkeys(["Max", "Or"], _variadic("maximum")),
    **dict.fromkeys(["Min", "And"], _variadic("minimum")),
    "Xor": lambda call, a, b: 1 - equal(call, a, b),
    "Not": lambda call, x: 1 - x,
    "Equal": equal,
    "Less": lambda call, a, b: a < b,
    "Greater": lambda call, a, b: a > b,
    "LessOrEqual": lambda call, a, b: (a < b) + equal(call, a, b),
    "GreaterOrEqual": lambda call, a, b: (a > b) + equal(call, a, b),
    "IsNaN": lambda call, x: 1 - equal(call, x, x),
    "IsInf": _is_infinite,
    "Where": _where,
    "Cast": lambda call, x: _cast(call, x, _target_type(call)),
    "CastLike": lambda call, x, like: _cast(call, x, like.dtype),
    "OneHot": _one_hot,
    "Clip": _clip,
    "Neg": lambda call, x: -x,
    "Reciprocal": lambda call, x: 1 / x,
    "Sign": lambda call, x: choose(x > 0, 1, choose(x < 0, -1, x), x.dtype),
    "Ceil": lambda call, x: -(-x).apply("floor"),
    **{
        name: _applying(name.lower())
        for name in (
            *("Abs", "Sqrt", "Round", "Floor", "Exp", "Log", "Erf"),
            *("Sigmoid", "Tanh", "Softplus", "Sin", "Cos", "Atan"),
        )
    },
    "Tan": lambda call, x: x.apply("sin") / x.apply("cos"),
    "Asin": lambda call, x: (x / ((1 - x) * (1 + x)).apply("sqrt")).apply("atan"),
    "Acos": lambda call, x: ((1 - x) / (1 + x)).apply("sqrt").apply("atan") * 2,
    "Cosh": lambda call, x: _cosh(x),
    "Sinh": lambda call, x: _cosh(x) * x.apply("tanh"),
    "Relu": lambda call, x: x.apply("maximum", 0),
    "LeakyRelu": lambda call, x: x.apply("leak", call.get("alpha", 0.01)),
    "PRelu": lambda call, x, slope: call.computed(x).apply("leak", slope),
    "ThresholdedRelu": lambda call, x: choose(x > call.get("alpha", 1), x, 0),
    "Elu": lambda call, x: _exponential_unit(x, call.get("alpha", 1), x),
    "Celu": lambda call, x: _exponential_unit(x, call.get("alpha", 1), x / call.get("alpha", 1)),
    "Selu": _selu,
    "HardSigmoid": lambda call, x: _hard_sigmoid(x, call.get("alpha", 0.2), call.get("beta", 0.5)),
    "HardSwish": lambda call, x: _hard_sigmoid(x, 1 / 6, 0.5) * x,
    "Softsign": lambda call, x: x / (x.apply("abs") + 1),
    "Mish": lambda call, x: x.apply("softplus").apply("tanh") * x,
    "Swish": lambda call, x: (x * call.get("alpha", 1)).apply("sigmoid") * x,
    "Shrink": _shrink,
    **dict.fromkeys(["Gelu", "com.microsoft.Gelu"], _gelu),
}


def _broadcasting(function: Callable[..., Any]) -> Entry:
    """Make an entry of a NumPy function on stored arrays, which first checks the result's size."""

    def entry(call: Call, *inputs: Array) -> Any:
        call.trace.afford(np.broadcast(*inputs).shape)
        return function(*inputs)

    return entry


def _cast_stored(_call: Call, x: Array, dtype: np.dtype[Any]) -> Array | None:
    """Cast a stored array, or give None for types, such as float8, that ONNX Runtime must cast."""
    return x.astype(dtype) if {x.dtype, dtype} <= {FLOAT, BOOL, *WIDE_INTEGERS} else None


# Entries for nodes whose inputs are all stored, as in the arithmetic of shapes and loop counters.
# Asking ONNX Runtime would take 30 times as long.
ON_STORED: dict[str, Entry] = {
    "Add": _broadcasting(operator.add),
    "Sub": _broadcasting(operator.sub),
    "Mul": _broadcasting(operator.mul),
    "Equal": _broadcasting(operator.eq),
    "Less": _broadcasting(operator.lt),
    "Greater": _broadcasting(operator.gt),
    "And": _broadcasting(operator.and_),
    "Not": _broadcasting(operator.invert),
    "Where": _broadcasting(np.where),
    "Cast": lambda call, x: _cast_stored(call, x, _target_type(call)),
    "CastLike": lambda call, x, like: _cast_stored(call, x, like.dtype),
}

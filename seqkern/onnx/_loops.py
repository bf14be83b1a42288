"""Replaces a Loop or Scan whose body is a plain GRU or LSTM cell with one recurrent node."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from seqkern._adapter_api import Precision, bound_directions
from seqkern.convert._onnx_constants import Constants, carried_values
from seqkern.convert._onnx_graph import attributes_of
from seqkern.onnx._algebra import Mismatch, Polynomial, Variable, as_gru, as_lstm
from seqkern.onnx._editing import Editor, is_read, rank_of
from seqkern.onnx._kernels import RecurrentKernel
from seqkern.onnx._loop_body import Condition, Counter, Outer, Round, Steps
from seqkern.recurrent import GRU, LSTM

_FIRST_OPSET = 11  # the first with Range, which the replacement uses
_Y = 0  # among the outputs of seqkern's node; the states follow


class LoopCell(NamedTuple):
    """The layer that a loop was proved to be, and the values that it takes and gives."""

    layer: GRU | LSTM
    x: Steps
    mask: Steps | None
    gap: str  # what a masked step gives
    firsts: list[ir.Value]  # the first states: h, and for an LSTM c
    condition: Condition | None  # None for a Scan
    # For each output of the loop that is read: one of the node's, a counter, or an outer value.
    results: dict[ir.Value, int | Counter | Outer]


def read_loop(loop: ir.Node, constants: Constants, precision: Precision) -> LoopCell:
    """Prove that a loop is a layer, or raise the reason why it is none."""
    if (loop.version or 0) < _FIRST_OPSET:
        raise Mismatch(f"its opset is older than {_FIRST_OPSET}")
    attributes = attributes_of(loop)
    if any(any(attributes.get(f"scan_{side}_directions", ())) for side in ("input", "output")):
        raise Mismatch("it scans backwards")
    if any(attributes.get("scan_output_axes", ())):
        raise Mismatch("its results are not stacked on their first axis")
    body, carried = Round(loop, constants), carried_values(loop)
    updates = {state: body.rows(carried[place][2]) for state, place in body.states.items()}
    inputs, masks = ([v for v in body.sequences if v.is_mask == flag] for flag in (False, True))
    masks = [mask for mask in masks if any(new.split(mask)[0] for new in updates.values())]
    if len(inputs) != 1 or len(masks) > 1:
        raise Mismatch("its steps are not one input, with at most one mask")
    mask = masks[0] if masks else Variable(is_mask=True)
    layer, states = _find_layer(inputs[0], mask, bool(masks), updates, precision)
    firsts = [carried[body.states[state]][0] for state in states]
    if any(first is None or rank_of(first) != 2 for first in firsts):
        raise Mismatch("its first states are not known to be (sequences, units)")

    results: dict[ir.Value, int | Counter | Outer] = {}
    for _, inner, _, last in (each for each in carried if is_read(each[3])):
        symbol = body[inner]
        state = symbol.as_atom() if isinstance(symbol, Polynomial) else None
        if state is not None and state not in states:
            raise Mismatch("it gives a value that is none of its cell's states")
        results[last] = symbol if state is None else 1 + states.index(state)
    gaps, is_loop = set(), loop.op_type == "Loop"
    scanned = zip(
        body.body.outputs[is_loop + len(carried) :], loop.outputs[len(carried) :], strict=False
    )
    for inner, stacked in (each for each in scanned if is_read(each[1])):
        step = body.rows(inner)
        taken, left_out = _by_mask(step, mask)
        if not taken.equals(_by_mask(updates[states[0]], mask)[0]):
            raise Mismatch("it gives a value other than its cell's output at each step")
        held = left_out.as_atom()
        if not masks or not left_out or held is states[0]:
            gaps.add("last state" if masks and left_out else "zeros")
        elif (
            held in updates
            and updates[held].equals(step)
            and constants.uniform_value(carried[body.states[held]][0]) == 0
        ):
            gaps.add("last output")
        else:
            raise Mismatch("a masked step gives neither zeros nor the last output")
        results[stacked] = _Y
    if len(gaps) > 1:
        raise Mismatch("its outputs treat a masked step in different ways")
    condition = _condition_of(loop, body) if is_loop else None
    steps = body.sequences[inputs[0]], body.sequences.get(mask)
    return LoopCell(layer, *steps, min(gaps, default="zeros"), firsts, condition, results)


def _by_mask(value: Polynomial, mask: Variable) -> tuple[Polynomial, Polynomial]:
    """Give what a value is where the mask is 1, and what it is where the mask is 0."""
    masked, rest = value.split(mask)
    return masked + rest, rest


def _find_layer(
    x: Variable,
    mask: Variable,
    is_masked: bool,
    updates: dict[Variable, Polynomial],
    precision: Precision,
) -> tuple[GRU | LSTM, list[Variable]]:
    """Find the layer, and its states among the carried values."""
    # A masked step must pass a state on as it is. Keras also carries the last output.
    taken = {
        state: _by_mask(new, mask)[0]
        for state, new in updates.items()
        if not is_masked or _by_mask(new, mask)[1].equals(Polynomial.of(state))
    }
    reasons = [Mismatch("it has no state that a masked step leaves alone")]
    for states in (*itertools.permutations(taken, 1), *itertools.permutations(taken, 2)):
        try:
            if len(states) == 1:
                return as_gru(x, states[0], taken[states[0]], precision), list(states)
            h, c = states
            return as_lstm(x, h, c, (taken[h], taken[c]), precision), list(states)
        except Mismatch as reason:
            reasons.append(reason)
    raise reasons[-1] if len(taken) < 2 else Mismatch("its states are not a GRU's or an LSTM's")


def _condition_of(loop: ir.Node, body: Round) -> Condition:
    """Give a Loop's condition, or raise a Mismatch if its rounds cannot be counted beforehand."""
    condition = body[body.body.outputs[0]]
    if isinstance(condition, Outer) and body.constants.uniform_value(condition.value) == 1:
        condition = Condition()
    if not isinstance(condition, Condition) or not (condition.bounds or loop.inputs[0]):
        raise Mismatch("its number of rounds is not known beforehand")
    # Runtimes differ on whether the body can stop a loop that has no first condition.
    if condition.bounds and not loop.inputs[1]:
        raise Mismatch("it has no first condition")
    return condition


def replace_loop(loop: ir.Node, cell: LoopCell, editor: Editor) -> None:
    """Put seqkern's recurrent node in a loop's place, with the nodes that shape its operands."""

    def compute(operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        # A constant of the body is copied, since the body is removed with the loop.
        given = [
            editor.constants.find(each) if getattr(each, "graph", None) is body else each
            for each in inputs
        ]
        return editor.compute(loop, operator, *given, **attributes)

    body = loop.attributes["body"].value
    count = None if cell.condition is None else _count_rounds(loop, cell.condition, compute)

    def with_rows(rows_of: ir.Value, axis: int, width: int) -> ir.Value:
        """Compute the shape (that axis's size, width), to broadcast states and steps to."""
        rows = compute("Gather", compute("Shape", rows_of), np.array([axis], np.int64))
        return compute("Concat", rows, np.array([width], np.int64), axis=0)

    def steps_of(steps: Steps) -> ir.Value:
        """Make a sequence time-major, and cut it to the rounds that the loop takes."""
        value = compute("Transpose", steps.value, perm=[1, 0, 2]) if steps.axis else steps.value
        if count is None:
            return value
        return compute("Gather", value, compute("Range", np.int64(0), count, np.int64(1)))

    x, mask = steps_of(cell.x), steps_of(cell.mask) if cell.mask else None
    # The body broadcasts its operands against each other, but the kernel needs equal batches.
    for other, axis in [*((first, 0) for first in cell.firsts), *([(mask, 1)] if mask else [])]:
        x = compute("Expand", x, with_rows(other, axis, 1))
    shape = with_rows(x, 1, cell.layer.hidden_size)
    if mask:
        mask = compute("Cast", compute("Expand", mask, with_rows(x, 1, 1)), to=ir.DataType.INT32)
    inputs = [x, mask, *(compute("Expand", first, shape) for first in cell.firsts), None][:4]
    wanted = [place in cell.results.values() for place in range(3)]
    wanted[1] |= not any(wanted)
    kernel = RecurrentKernel(
        bound_directions(cell.layer), list(map(bool, inputs)), wanted, gap=cell.gap
    )
    outputs = editor.add_kernel(loop, loop.name, kernel, inputs, wanted)
    for old, result in cell.results.items():
        if isinstance(result, Counter):
            new = compute("Cast", compute("Add", count, np.int64(result.offset)), to=old.dtype)
        else:
            new = compute(
                "Identity", result.value if isinstance(result, Outer) else outputs[result]
            )
        editor.replace(old, new)
    editor.remove(loop)


def _count_rounds(
    loop: ir.Node, condition: Condition, compute: Callable[..., ir.Value]
) -> ir.Value:
    """Add the nodes that count a Loop's rounds, in floats: older opsets lack an integer Min."""

    def number(value: ir.Value) -> ir.Value:
        return compute(
            "Cast", compute("Reshape", value, np.zeros(0, np.int64)), to=ir.DataType.FLOAT
        )

    most, begins = loop.inputs[:2]
    limits = [compute("Max", number(most), np.float32(0))] if most else []
    for counter, bound in condition.bounds:  # each is tested after a round
        last = compute("Add", compute("Ceil", number(bound)), np.float32(1 - counter.offset))
        limits.append(compute("Max", last, np.float32(1)))
    count = compute("Min", *limits)
    count = compute("Mul", count, number(begins)) if begins else count
    return compute("Cast", count, to=ir.DataType.INT64)

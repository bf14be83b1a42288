"""Makes a model's plan for some feeds: it walks the graph, fuses, and writes the steps."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from seqkern._adapter_api import (
    STEP_KINDS,
    STRIP_STREAMS,
    Array,
    BoundDense,
    BoundPlan,
    Count,
    FrameRunner,
    Network,
    Precision,
    counts_of,
)
from seqkern.onnx._accuracy import Values, Work, coarsest_formats, finer_of
from seqkern.onnx._plan.chains import write_chain
from seqkern.onnx._plan.fusion import Flow, fuse
from seqkern.onnx._plan.gathers import UNUSED, gather_missing
from seqkern.onnx._plan.layers import LayerWriter
from seqkern.onnx._plan.operations import Chain, Input, Lookup, Product, Recurrence
from seqkern.onnx._plan.ports import Addresses, Output, spread_prefetches, write_outputs
from seqkern.onnx._plan.program import Program
from seqkern.onnx._plan.trace import FLOAT, Computed, Limits, Trace
from seqkern.onnx._plan.walk import NodeError, Walk
from seqkern.onnx._products import precision_for_weights

# A group's memory should stay in the level 2 cache, beside some weights.
_GROUP_BYTES = 768 << 10
# More streams than this no longer speed a product up.
_LARGEST_GROUP = 48
# Ctrl-C is noticed only between groups, so a group must not run for long.
_MOST_GROUP_CYCLES = 1e8
_CYCLES_PER_NANOSECOND = 3.5  # an assumed clock rate, for the rough costs


@dataclass
class Frame:
    """What a walk found that a frame computes."""

    trace: Trace
    nodes: int  # how many a runtime would run for it
    numbers: int  # how many those nodes' results hold
    inputs: dict[str, Array]  # the feeds whose numbers it reads, but for the states
    fixed: dict[str, Array]  # the feeds whose values decide its shapes or branches
    states: dict[str, Array]
    outputs: dict[str, Computed]  # but for the states
    next_states: list[tuple[str, Computed]]  # the output that replaces each state

    def state_of(self, feeds: Mapping[str, Array]) -> Array:
        """Lay the states among some feeds end to end."""
        return np.concatenate([np.empty(0, FLOAT), *(feeds[name].ravel() for name in self.states)])

    def split_state(self, state: Array) -> list[Array]:
        """Cut a state vector into one array for each state, as the inverse of state_of."""
        ends = np.cumsum([each.size for each in self.states.values()])
        pairs = zip(self.states.values(), ends, strict=True)
        return [state[end - each.size : end].reshape(each.shape) for each, end in pairs]


def walk_frame(
    model: ir.Model,
    feeds: Mapping[str, Array],
    states: Mapping[str, str],
    limits: Limits,
    spared: Collection[ir.Node] = (),
) -> Frame:
    """Walk a model. A ValueError says why it cannot be planned.

    Integer and boolean feeds stay inputs, unless a node can be planned only at their values.
    """
    fixed = {name for name, array in feeds.items() if not array.size}
    while True:
        trace = Trace(limits)
        try:
            with np.errstate(all="ignore"):  # stored numbers may overflow, as in a runtime
                return _walk_frame(model, feeds, states, fixed, Walk(trace, spared))
        except NodeError as error:
            flow = Flow(trace.operations, trace.id_count)
            causes = [flow.inputs_behind(each.ids) for each in error.computed]
            of_integers = [names for names in causes if all(feeds[n].dtype != FLOAT for n in names)]
            if not any(of_integers):
                raise
            fixed = fixed.union(*of_integers)


def _walk_frame(
    model: ir.Model,
    feeds: Mapping[str, Array],
    states: Mapping[str, str],
    fixed: set[str],
    walk: Walk,
) -> Frame:
    """Walk a model once, with the `fixed` feeds as stored values.

    The ports are numbered in this order: the inputs, the outputs, and one for all the states.
    """
    graph, trace = model.graph, walk.trace
    inputs = {name: a for name, a in feeds.items() if name not in fixed and name not in states}
    results = [value.name or "" for value in graph.outputs]
    if len(set(results)) < len(results):
        raise ValueError("it lists an output twice")
    state_port = len(inputs) + len(set(results) - set(states.values()))
    values: dict[str | None, Any] = {name: feeds[name] for name in fixed}
    for port, name in enumerate(inputs):
        values[name] = _read_input(trace, name, feeds[name], port, 0)
    offset = 0
    for name in (name for name in states if name not in fixed):
        values[name] = _read_input(trace, name, feeds[name], state_port, offset)
        offset += feeds[name].size
    walk.values.update(
        (value, values[value.name]) for value in graph.inputs if value.name in values
    )
    outputs = {}
    for name, result in zip(results, walk.run(graph), strict=True):
        if not isinstance(result, np.ndarray | Computed):
            raise ValueError(f"its output {name!r} is not a tensor")
        if result.dtype != FLOAT and result.dtype.kind not in "biu":
            raise ValueError(f"its output {name!r} is {result.dtype}, not float32")
        outputs[name] = Computed(trace, trace.ids_of(result), result.dtype)
    for name, output in states.items():
        given = outputs[output]
        if (given.shape, given.dtype) != (feeds[name].shape, FLOAT):
            raise ValueError(
                f"its output {output!r} is {given.dtype} of shape {given.shape}, so it cannot "
                f"replace the state {name!r}, which is float32 of shape {feeds[name].shape}"
            )
    _limit_precisions(model, walk, states)
    return Frame(
        trace,
        walk.computing_nodes,
        walk.computed_numbers,
        inputs,
        {name: feeds[name] for name in feeds if name in fixed and name not in states},
        {name: feeds[name] for name in states},
        {name: each for name, each in outputs.items() if name not in states.values()},
        [(name, outputs[name]) for name in states.values()],
    )


def _limit_precisions(model: ir.Model, walk: Walk, states: Mapping[str, str]) -> None:
    """Set the coarsest format that each product and recurrence may take."""
    layers = [each for each in walk.trace.operations if isinstance(each, Product | Recurrence)]
    work: dict[ir.Node, Work] = {}
    for layer in layers:
        if isinstance(layer, Product) and layer.node not in work and layer.coarsest != "full":
            layer.coarsest = precision_for_weights(layer.weight[None], layer.coarsest)
        done, coarsest = work.get(layer.node, (0, layer.coarsest))
        work[layer.node] = Work(done + layer.multiply_adds, coarsest)

    def shape_of(value: ir.Value) -> tuple[int, ...] | None:
        return getattr(walk.values.get(value), "shape", None)

    def array_of(value: Any) -> Array | None:
        return array if isinstance(array := walk.values.get(value), np.ndarray) else None

    limits = coarsest_formats(model, work, Values(shape_of, array_of, states))
    for layer in layers:
        layer.coarsest = finer_of(layer.coarsest, limits[layer.node])


def _read_input(trace: Trace, name: str, array: Array, port: int, offset: int) -> Computed:
    """Record a feed as an input, with a check of its range if it holds wide integers."""
    if array.dtype != FLOAT and (array.dtype.kind not in "biu"):
        raise ValueError(f"its input {name!r} is {array.dtype}, not float32")
    ids = trace.record(Input(trace.new_ids(array.shape), name, port, offset))
    if array.dtype.kind in "iu" and array.itemsize > 2:
        trace.node_name = name
        trace.check_range(ids)
    return Computed(trace, ids, array.dtype)


class Plan:
    """A frame's steps. bind() prepares their weights, and gives what runs them."""

    def __init__(self, frame: Frame) -> None:
        trace, self.frame = frame.trace, frame
        self._port_sizes = [each.size for each in frame.inputs.values()]
        self._port_sizes += [each.size for each in frame.outputs.values()]
        outputs = [
            Output(each.ids, port, 0)
            for port, each in enumerate(frame.outputs.values(), len(frame.inputs))
        ]
        offset = 0
        for _, each in frame.next_states:
            outputs.append(Output(each.ids, len(self._port_sizes), offset))
            offset += each.size
        self._port_sizes.append(offset)
        operations = fuse(trace.operations, trace.id_count, [each.ids for each in outputs])
        inputs = [each for each in operations if isinstance(each, Input)]
        program = self.program = Program()
        addresses = Addresses(program, inputs, trace.id_count)
        layers = LayerWriter(program, addresses)
        self._complaints: dict[int, str] = {}
        for operation in operations:
            if isinstance(operation, Chain):
                write_chain(program, addresses, operation)
            elif isinstance(operation, Product):
                layers.write_product(operation)
            elif isinstance(operation, Recurrence):
                layers.write_recurrence(operation)
            elif isinstance(operation, Lookup):
                _write_lookup(program, addresses, operation)
                self._complaints[len(program.steps) - 1] = operation.complaint
        write_outputs(program, addresses, inputs, outputs, self._port_sizes)
        self.memory = program.place_blocks()
        binders = [step.binder for step in program.steps if step.binder]
        self.weights = sum({each.key: each.weights for each in binders}.values())
        self._prefetched = spread_prefetches(program, self._port_sizes)
        self.nanoseconds = 1 + program.cycles / _CYCLES_PER_NANOSECOND
        self.layers = [  # each with the nanoseconds of its arithmetic
            (step.binder, step.cycles / _CYCLES_PER_NANOSECOND)
            for step in program.steps
            if step.binder
        ]

    def bind(
        self, precision: Precision, prepared: dict[Hashable, Any] | None = None
    ) -> FrameRunner:
        """Prepare the weights. `prepared` keeps them, for other plans in that precision."""
        frame, program, steps = self.frame, self.program, []
        prepared = {} if prepared is None else prepared
        for (kind, words, binder, _), places in zip(program.steps, self._prefetched, strict=True):
            if binder and binder.key not in prepared:
                prepared[binder.key] = binder.name, binder.prepare(precision)
            steps.append((STEP_KINDS[kind], words, binder and prepared[binder.key][1], places))
        group = min(_GROUP_BYTES / (4 * self.memory), _MOST_GROUP_CYCLES / (1 + program.cycles))
        unit = STRIP_STREAMS if group >= STRIP_STREAMS else 1
        bound = BoundPlan(
            steps,
            program.stored_numbers(),
            memory=self.memory,
            port_sizes=self._port_sizes,
            inputs=len(frame.inputs),
            largest_group=int(np.clip(group // unit * unit, 1, _LARGEST_GROUP)),
            nanoseconds=self.nanoseconds,
        )
        outputs = [(name, each.dtype, each.shape) for name, each in frame.outputs.items()]
        return FrameRunner(
            bound, frame.inputs, frame.fixed, outputs, self._port_sizes[-1], self._complaints
        )


def count_rows(prepared: dict[Hashable, Any]) -> list[Count]:
    """Count by format the rows of the layers that bind() has prepared."""
    counts: list[Count] = []
    for name, layer in list(prepared.values()):
        if isinstance(layer, BoundDense):
            counts += counts_of(name, layer)
        else:  # its input product is a step of its own
            counts += list(counts_of(name, Network([[layer]], False)))[1:]
    return counts


def _write_lookup(program: Program, addresses: Addresses, lookup: Lookup) -> None:
    (rows, width), count = lookup.table.shape, len(lookup.indices)
    indices = gather_missing(program, _one_a_vector(addresses.of(lookup.indices), program.vlen))
    stride = program.padded(width)
    block = program.new_block(count * stride) if width else 0
    table = program.store_table(lookup.table)
    addresses.set(lookup.result, block + stride * np.arange(count)[:, None] + np.arange(width))
    cycles = count * (10 + width / program.vlen)
    program.add_step("lookup", (count, table, rows, width, block, stride), indices, cycles=cycles)


def _one_a_vector(addresses: Array, vlen: int) -> Array:
    """Ask for each number as a vector's first element.

    Only a zero, which has no address, then needs a gather.
    """
    wanted = np.full((len(addresses), vlen), UNUSED)
    wanted[:, 0] = addresses
    return wanted

"""Turns a walk's operations into fewer and fuller ones."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from seqkern._adapter_api import Array, vector_length
from seqkern.onnx._accuracy import finer_of
from seqkern.onnx._plan.operations import (
    DEEPEST_WITH_BIAS,
    Chain,
    Input,
    Instruction,
    Lookup,
    Operation,
    Product,
    Recurrence,
    digest_of,
    is_ids,
    side_by_side,
)

# The instruction that gives the same result when the running value and the operand change places.
_SWAPPED = {name: name for name in ("add", "multiply", "maximum", "minimum", "equal")}
for _pair in ("subtract", "subtract_from"), ("divide", "divide_into"), ("less", "greater"):
    _SWAPPED |= dict([_pair, _pair[::-1]])
_NOBODY = -1  # the maker of id 0, which no operation computes


class Flow:
    """Operations in an order that they can run in, and which of them makes each id."""

    def __init__(self, operations: Sequence[Operation], id_count: int) -> None:
        self.operations: list[Operation | None] = list(operations)
        self.makers = np.full(id_count, _NOBODY)
        for index, operation in enumerate(operations):
            self.makers[operation.result] = index

    def makers_of(self, *operands: Array) -> set[int]:
        """Give the indices of the operations that make those ids."""
        found: set[int] = set()
        for ids in filter(np.size, operands):
            makers = self.makers[ids]
            low, high = int(makers.min()), int(makers.max())
            found.update([low] if low == high else np.unique(makers).tolist())
        return found - {_NOBODY}

    def inputs_behind(self, ids: Array) -> set[str]:
        """Name the inputs from which those numbers are computed."""
        waiting = list(seen := self.makers_of(ids))
        for index in waiting:
            waiting += (new := self.makers_of(*self[index].reads()) - seen)
            seen |= new
        return {each.name for each in map(self.__getitem__, seen) if isinstance(each, Input)}

    def __getitem__(self, index: int) -> Operation:
        operation = self.operations[index]
        assert operation is not None
        return operation

    def join(self, kept: int, gone: int, joined: Operation) -> None:
        """Put one operation in place of two."""
        self.operations[kept], self.operations[gone] = joined, None
        self.makers[joined.result] = kept


def fuse(operations: Sequence[Operation], id_count: int, outputs: list[Array]) -> list[Operation]:
    """Drop what no output needs, chain elementwise operations, and join independent layers."""
    flow = Flow(operations, id_count)
    readers = _drop_unread(flow, outputs)
    for index, operation in enumerate(flow.operations):
        if isinstance(operation, Chain) and not operation.reduction:
            _append_to_maker(flow, index, operation, readers)
    _join_independent(flow)
    return list(filter(None, flow.operations))


def _drop_unread(flow: Flow, outputs: list[Array]) -> list[int]:
    """Drop the operations that nothing reads, and count the readers of each other one."""
    readers = [0] * len(flow.operations)
    for maker in flow.makers_of(*outputs):
        readers[maker] += 1
    for index in reversed(range(len(readers))):
        if not readers[index] and not isinstance(flow[index], Lookup | Input):
            flow.operations[index] = None
            continue
        for operand in flow[index].reads():
            for maker in flow.makers_of(operand):
                readers[maker] += 1
    return readers


def _append_to_maker(flow: Flow, index: int, chain: Chain, readers: list[int]) -> None:
    """Fuse a chain of one instruction into what makes an operand, if nothing else reads that."""
    if len(chain.instructions) != 2 or chain.is_rare:
        return
    (_, (loaded,)), last = chain.instructions
    ways = [(loaded, last)]
    if last.operation in _SWAPPED:
        ways.append((last.operands[0], Instruction(_SWAPPED[last.operation], (loaded,))))
    for ids, instruction in ways:
        if not is_ids(ids) or ids.size != chain.result.size:
            continue
        place = int(flow.makers[ids.item(0)])
        if place == _NOBODY or readers[place] != 1 or not isinstance(flow[place], Chain | Product):
            continue
        maker, shape = flow[place], chain.result.shape
        if isinstance(maker, Chain) and maker.is_rare:
            continue
        if (order := _order_of(ids, maker.result)) is None:
            continue
        result = chain.result.ravel()[order]
        operands = [
            each.reshape(()) if each.size == 1 else np.broadcast_to(each, shape).ravel()[order]
            for each in instruction.operands
        ]
        if isinstance(maker, Chain):
            added = Instruction(instruction.operation, tuple(operands))
            flow.join(index, place, Chain(result, maker.reduction, [*maker.instructions, added]))
            return
        assert isinstance(maker, Product)
        takes_bias = maker.bias is None and maker.left.shape[1] <= DEEPEST_WITH_BIAS
        if takes_bias and instruction.operation == "add" and not is_ids(operands[0]):
            rows = np.broadcast_to(operands[0], result.shape)
            if (rows == rows[0]).all():
                flow.join(index, place, replace(maker, result=result, bias=rows[0]))
                return


def _order_of(ids: Array, made: Array) -> Array | None:
    """Find where each of `made` is among `ids`, or give None unless those are the same ids."""
    if ids.size != made.size:
        return None
    order = np.arange(ids.size)
    if not (ids.ravel() == made.ravel()).all():
        order[np.argsort(made, axis=None)] = np.argsort(ids, axis=None)
        if not (ids.ravel()[order] == made.ravel()).all():
            return None
    return order.reshape(made.shape)


def _join_independent(flow: Flow) -> None:
    """Join products by the same weights, as in a loop, and narrow recurrences.

    An operation joins the latest one of its kind, if all that it reads is ready by then.
    """
    latest: dict[Hashable, int] = {}
    joining: dict[int, list[Product]] = {}
    for index, new in enumerate(flow.operations):
        if isinstance(new, Product):
            kind: Hashable = digest_of(new.weight, new.bias), new.coarsest, new.has_blocks
        elif isinstance(new, Recurrence):
            given = [each is None for each in new.weights]
            kind = new.cell, new.x.shape[:2], *given, *new.options.items(), new.saturates_nan
        else:
            continue
        place = latest.setdefault(kind, index)
        if place == index or max(flow.makers_of(*new.reads()), default=_NOBODY) >= place:
            latest[kind] = index
        elif isinstance(old := flow[place], Product) and isinstance(new, Product):
            joining.setdefault(place, [old]).append(new)
            flow.operations[index], flow.makers[new.result] = None, place
        elif old.result.shape[2] + new.result.shape[2] <= vector_length():
            assert isinstance(old, Recurrence) and isinstance(new, Recurrence)
            flow.join(place, index, _side_by_side(old, new))
        else:
            latest[kind] = index
    for place, products in joining.items():
        result, left = (
            np.concatenate(each)
            for each in zip(*((p.result, p.left) for p in products), strict=True)
        )
        flow.operations[place] = replace(products[0], result=result, left=left)


def _side_by_side(a: Recurrence, b: Recurrence) -> Recurrence:
    """Make one layer with the units of both. Zero weights keep them apart."""
    gates = len(a.weights[0]) // a.result.shape[2]  # type: ignore[arg-type]

    def joined(own: Array | None, other: Array | None, is_matrix: bool) -> Array | None:
        if own is None or other is None:
            return None
        if own.ndim == 2 and not is_matrix:  # peepholes
            return np.hstack([own, other])
        pairs = zip(np.split(own, gates), np.split(other, gates), strict=True)
        return np.concatenate([side_by_side(p) if is_matrix else np.hstack(p) for p in pairs])

    pairs = enumerate(zip(a.weights, b.weights, strict=True))
    return replace(
        a,
        result=np.dstack([a.result, b.result]),
        x=np.dstack([a.x, b.x]),
        first_states=np.dstack([a.first_states, b.first_states]),
        weights=[joined(own, other, is_matrix=i < 2) for i, (own, other) in pairs],
        coarsest=finer_of(a.coarsest, b.coarsest),
        has_blocks=True,
    )

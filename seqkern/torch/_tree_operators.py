"""Runs the hierarchical softmax as operators, whose inputs begin with x (N, D), weight and bias."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, logsigmoid, pad

from seqkern import hsoftmax
from seqkern._adapter_api import Array, lists_of, softmax_loss, softmax_restored, tables_of
from seqkern.code_tree import CodeTree, Paths
from seqkern.indexing import SparseRows, gather_grad
from seqkern.torch._arrays import as_arrays
from seqkern.torch._operator import Inputs, Operator, can_be_sparse
from seqkern.torch._ragged import sequence_of_each_row


class _Branches(NamedTuple):
    """A tree's edges as tensors. Branch 2 * node + bit leads from that node to that child."""

    to_class: Tensor  # the branch that leads to each class
    above: Tensor  # each branch's predecessor on a path
    top: int  # an extra branch above the root, numbered last; it is its own predecessor
    depth: int


def _branches_of(tree: CodeTree, device: torch.device) -> _Branches:
    children, top = tree.links.ravel(), 2 * tree.num_nodes
    # Nodes count from the start, and classes, as ~label, from the end.
    leading_to = np.full(tree.num_nodes + tree.num_classes, top)
    leading_to[children] = np.arange(top)
    to_class = leading_to[tree.num_nodes :][::-1].copy()
    above = np.append(leading_to[: tree.num_nodes].repeat(2), top)
    tensors = [torch.from_numpy(array).to(device) for array in (to_class, above)]
    return _Branches(tensors[0], tensors[1], top, tables_of(tree).depth)


def _all_log_probs(x: Tensor, weight: Tensor, bias: Tensor | None, tree: CodeTree) -> Tensor:
    """Compute every class's log-probability with PyTorch's own operators."""
    to_class, above, _, depth = _branches_of(tree, x.device)
    logits = torch.nn.functional.linear(x, weight, bias)
    sums = pad(logsigmoid(torch.stack([-logits, logits], 2).flatten(1)), (0, 1))
    for _ in range(depth.bit_length()):  # each round doubles how far up the sums reach
        sums, above = sums + sums[:, above], above[above]
    return sums[:, to_class]


def _loss_gradients(
    arrays: Inputs, saved: Inputs, rows: Any, paths: Paths, grad: Array, sparse: bool
) -> list[Any]:
    """Compute the gradients of x, weight and bias, for the losses of x[rows] along `paths`.

    With nothing `saved`, it walks the paths again.
    """
    x, weight, bias = arrays[:3]
    arguments = x[rows], lists_of(paths), weight, bias
    if saved:
        call = softmax_restored(*arguments, saved[0], saved[1])
    else:
        call = softmax_loss(*arguments, True)[1]
    grad_x, *tables, nodes = call.backward(grad, sparse)
    if not isinstance(rows, slice):
        grad_x = gather_grad(grad_x, rows, x.shape)
    return [
        grad_x,
        *[t if t is None or nodes is None else SparseRows(nodes.copy(), t) for t in tables],
    ]


def _counted_rows(labels: Array, ignore_index: int) -> Any:
    """Index the rows whose label is not ignored. A slice, if that is all, avoids a copy."""
    counted = labels != ignore_index
    return slice(None) if counted.all() else np.flatnonzero(counted)


class _TreeOperator(Operator):
    def can_be_recorded(self, inputs: Inputs) -> bool:
        return not torch.compiler.is_dynamo_compiling()  # Dynamo cannot look into a tree


class TreeLoss(_TreeOperator):
    """Computes each sample's loss. The last input is the labels."""

    name = "hsoftmax_loss"
    option_schema = ", bool sparse, Tensor tree, int ignore_index"
    saves = 2

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        _, tree, ignore_index = options
        x, weight, bias, labels = as_arrays(inputs)
        rows = _counted_rows(labels, ignore_index)
        try:
            paths = lists_of(tree.paths(labels[rows]))
        except IndexError:
            # Fail again on all the labels, so that the error gives the position in the caller's.
            tree.paths(np.where(labels == ignore_index, 0, labels))
            raise
        losses = np.zeros(len(x), x.dtype)
        losses[rows], call = softmax_loss(x[rows], paths, weight, bias, save)
        saved = [call.unit_grad_x, call.slopes] if save else []
        return [torch.from_numpy(array) for array in (losses, *saved)]

    # The size of what is saved depends on the labels, which a graph cannot know. So in a graph
    # nothing is saved, and the backward pass walks the paths again.
    def _registered_run(self, tensors: Inputs, given: Inputs, save: bool, *options: Any) -> Inputs:
        (losses,) = super()._registered_run(tensors, given, False, *options)
        return [losses, *[losses.new_empty(0) for _ in range(self.saves * save)]]

    def empty_outputs(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        sizes = [inputs[0].shape[0]] + [0] * (self.saves * save)
        return [inputs[0].new_empty(size) for size in sizes]

    def gradients(
        self, arrays: Inputs, saved: Inputs, grads: Inputs, needed: Sequence[bool], *options: Any
    ) -> Sequence[Any]:
        sparse, tree, ignore_index = options
        rows, saved = _counted_rows(arrays[3], ignore_index), saved if saved[0].size else []
        paths = tree.paths(arrays[3][rows])
        return _loss_gradients(arrays, saved, rows, paths, grads[0][rows], sparse)

    def in_pytorch(self, inputs: Inputs, *options: Any) -> list[Tensor]:
        x, weight, bias, labels = inputs
        sparse, tree, ignore_index = options
        to_class, above, top, depth = _branches_of(tree, x.device)
        if depth == 0:
            return [x[:, :0].sum(1)]
        labels = labels.to(x.device)
        ignored = labels == ignore_index
        steps = [to_class.gather(0, labels.masked_fill(ignored, 0)).masked_fill(ignored, top)]
        for _ in range(depth - 1):
            steps.append(above[steps[-1]])
        branches = torch.stack(steps, 1)
        # Past its end a path repeats the root, which a sparse gradient has anyway.
        root = (above[:-1] == top).long().argmax() // 2
        nodes = torch.where(branches == top, root, branches // 2)
        sparse = can_be_sparse(sparse)
        x = x.masked_fill(ignored[:, None], 0)
        logits = (embedding(nodes, weight, sparse=sparse) * x[:, None]).sum(2)
        if bias is not None:
            logits = logits + bias.gather(0, nodes.flatten(), sparse_grad=sparse).view_as(nodes)
        scores = logsigmoid(torch.where(branches % 2 == 1, logits, -logits))
        return [-scores.masked_fill(branches == top, 0).sum(1)]


class TreeLogProbs(_TreeOperator):
    name = "hsoftmax_log_probs"
    option_schema = ", Tensor tree"

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        x, weight, bias = as_arrays(inputs)
        return [torch.from_numpy(hsoftmax.log_probs(x, options[0], weight, bias))]

    def empty_outputs(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        return [inputs[0].new_empty(inputs[0].shape[0], inputs[1].shape[0] + 1)]

    def gradients(
        self, arrays: Inputs, saved: Inputs, grads: Inputs, needed: Sequence[bool], *options: Any
    ) -> Sequence[Any]:
        return hsoftmax.log_probs_grad(grads[0], arrays[0], options[0], *arrays[1:])

    def in_pytorch(self, inputs: Inputs, *options: Any) -> list[Tensor]:
        return [_all_log_probs(inputs[0], inputs[1], inputs[2], options[0])]


class TreeTopK(_TreeOperator):
    """Finds the best classes. The last inputs are excluded labels and their offsets, or None."""

    name = "hsoftmax_topk"
    option_schema = ", bool sparse, Tensor tree, SymInt k"
    reads_results = True

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        _, tree, k = options
        x, weight, bias, labels, offsets = as_arrays(inputs)
        exclude = None if labels is None else (labels, offsets)
        found = hsoftmax.topk(x, tree, weight, bias, k=k, exclude=exclude)
        return [torch.from_numpy(array) for array in found]

    def empty_outputs(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        x, shape = inputs[0], (inputs[0].shape[0], options[2])
        return [x.new_empty(shape, dtype=torch.int64), x.new_empty(shape)]

    def gradients(
        self, arrays: Inputs, saved: Inputs, grads: Inputs, needed: Sequence[bool], *options: Any
    ) -> Sequence[Any]:
        sparse, tree, _ = options
        filled = np.nonzero(saved[0] >= 0)
        paths = tree.paths(saved[0][filled])
        return _loss_gradients(arrays, [], filled[0], paths, -grads[1][filled], sparse)

    def in_pytorch(self, inputs: Inputs, *options: Any) -> list[Tensor]:
        x, weight, bias, labels, offsets = inputs
        _, tree, k = options
        scores = _all_log_probs(x, weight, bias, tree)
        excluded = torch.zeros_like(scores, dtype=torch.bool)
        if labels is not None:
            samples = sequence_of_each_row(offsets.to(x.device), labels.shape[0])
            classes = torch.arange(tree.num_classes, device=x.device).gather(0, labels.to(x.device))
            excluded = excluded.index_put((samples, classes), excluded.new_ones(()))
        best, found = scores.masked_fill(excluded, -torch.inf).topk(k)
        return [found.masked_fill(excluded.gather(1, found), -1), best]


TREE_LOSS, TREE_LOG_PROBS, TREE_TOPK = TreeLoss(), TreeLogProbs(), TreeTopK()

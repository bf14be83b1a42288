"""The hierarchical softmax as a module."""

from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from seqkern import hsoftmax
from seqkern._types import Array
from seqkern.indexing import SparseRows
from seqkern.torch._bridge import Backward, Gradients, as_array, as_tensor, differentiable
from seqkern.trees import CodeTree, _tables_of


class TopK(NamedTuple):
    """Each sample's likeliest classes, best first."""

    labels: Tensor
    log_probs: Tensor


class HierarchicalSoftmax(torch.nn.Module):
    """An exact hierarchical softmax over the classes of a tree.

    Parameters
    ----------
    in_features : int
    tree : CodeTree
        It is not part of the state dict.
    bias : bool
    sparse : bool
        Give `weight` and `bias` sparse gradients, as ``torch.nn.Embedding`` can.

    Attributes
    ----------
    weight : (tree.num_nodes, in_features) Parameter
    bias : (tree.num_nodes,) Parameter or None

    Examples
    --------
    >>> import torch, seqkern.torch
    >>> output = seqkern.torch.HierarchicalSoftmax(16, sk.CodeTree.balanced(1000))
    >>> x = torch.randn(3, 16)
    >>> output(x, torch.tensor([5, 999, 0])).mean().backward()
    >>> output.topk(x, k=2).labels.shape
    torch.Size([3, 2])
    """

    def __init__(
        self, in_features: int, tree: CodeTree, bias: bool = True, sparse: bool = False
    ) -> None:
        super().__init__()
        nodes = _tables_of(tree).classes - 1
        self.in_features, self.tree, self.sparse = in_features, tree, sparse
        self.weight = torch.nn.Parameter(torch.empty(nodes, in_features))
        self.bias = torch.nn.Parameter(torch.empty(nodes)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters as ``torch.nn.Linear`` does."""
        bound = max(1, self.in_features) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, labels: Tensor | ArrayLike) -> Tensor:
        """Return the (N,) negative log-likelihoods of `labels`, given (N, in_features) rows."""
        paths, sparse = self.tree.paths(as_array(labels)), self.sparse

        def kernel(arrays: list[Any], training: bool) -> tuple[list[Array], Backward | None]:
            if not training:
                return [hsoftmax.loss(arrays[0], paths, *arrays[1:])], None
            loss, gradients = hsoftmax.vjp(arrays[0], paths, *arrays[1:])

            def backward(grads: list[Array | None], _: tuple[bool, ...]) -> Gradients:
                found = gradients(0 if grads[0] is None else grads[0], sparse=sparse)
                return [
                    _sparse_tensor(each, array.shape) if isinstance(each, SparseRows) else each
                    for each, array in zip(found, arrays, strict=True)
                ]

            return [loss], backward

        return differentiable(kernel, self.weight.dtype, x, self.weight, self.bias)[0]

    def log_probs(self, x: Tensor) -> Tensor:
        """Return the (N, classes) log-probabilities of all classes."""

        def kernel(arrays: list[Any], _: bool) -> tuple[list[Array], Backward]:
            def backward(grads: list[Array | None], _: tuple[bool, ...]) -> Gradients:
                if grads[0] is None:
                    return None, None, None
                return _all_class_gradients(self.tree, grads[0], *arrays)

            return [hsoftmax.log_probs(arrays[0], self.tree, *arrays[1:])], backward

        return differentiable(kernel, self.weight.dtype, x, self.weight, self.bias)[0]

    def topk(self, x: Tensor, k: int = 1) -> TopK:
        """Return the labels and log-probabilities of each row's `k` likeliest classes."""
        arrays = as_array(x), self.tree, as_array(self.weight), as_array(self.bias)
        labels, log_probs = hsoftmax.topk(*arrays, k=k)
        found = as_tensor(log_probs, self.weight.dtype)
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.parameters())):
            # The search's own values, with the gradients of the loss.
            losses = self.forward(x.repeat_interleave(k, 0), labels.clip(0).ravel()).view(-1, k)
            found = found + (losses.detach() - losses).nan_to_num(0)
        return TopK(torch.from_numpy(labels), found)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.tree}, bias={self.bias is not None}, sparse={self.sparse}"
        )


def _sparse_tensor(gradient: SparseRows, shape: tuple[int, ...]) -> Tensor:
    rows, values = map(torch.from_numpy, gradient)
    return torch.sparse_coo_tensor(
        rows[None], values, shape, is_coalesced=True, check_invariants=False
    )


def _all_class_gradients(
    tree: CodeTree, grad: Array, x: Array, weight: Array, bias: Array | None
) -> Gradients:
    """A logit's gradient is what flows to its bit-1 classes, less its share of all below it."""
    rows, weights = torch.tensor(x), torch.tensor(weight)
    dtype = torch.promote_types(weights.dtype, torch.float32)
    rows, weights, below = rows.to(dtype), weights.to(dtype), torch.tensor(grad).to(dtype).T
    nodes, bits, offsets = map(torch.from_numpy, tree.paths(range(len(below)))._lists.flat())
    labels = torch.repeat_interleave(offsets.diff())
    branches = torch.sparse_coo_tensor(
        torch.stack([2 * nodes + bits, labels]),
        torch.ones(len(labels), dtype=dtype),
        (2 * len(weights), len(below)),
        check_invariants=False,
    )
    zeros, ones = (branches @ below.contiguous()).view(len(weights), 2, len(rows)).unbind(1)
    logits = weights @ rows.T + (0 if bias is None else torch.tensor(bias).to(dtype)[:, None])
    slopes = ones * torch.sigmoid(-logits) - zeros * torch.sigmoid(logits)
    return slopes.T @ weights, slopes @ rows, None if bias is None else slopes.sum(1)

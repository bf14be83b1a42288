"""The hierarchical softmax as a module."""

from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from seqkern import hsoftmax
from seqkern._types import Array
from seqkern.indexing import SparseRows
from seqkern.torch._bridge import (
    Backward,
    Gradients,
    as_array,
    as_tensor,
    differentiable,
    wants_gradients,
)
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
        """Draw the parameters as ``torch.nn.Linear`` does, within ``in_features ** -0.5`` of zero.

        Examples
        --------
        >>> import torch, seqkern.torch
        >>> output = seqkern.torch.HierarchicalSoftmax(16, sk.CodeTree.balanced(4))
        >>> _ = torch.nn.init.ones_(output.weight)
        >>> output.reset_parameters()
        >>> bool(output.weight.abs().max() <= 0.25)
        True
        """
        bound = max(1, self.in_features) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, labels: Tensor | ArrayLike) -> Tensor:
        """Compute each sample's negative log-likelihood.

        Parameters
        ----------
        x : (N, in_features) Tensor
        labels : (N,) or (N, 1) Tensor or array_like of int

        Returns
        -------
        (N,) Tensor

        Examples
        --------
        >>> import torch, seqkern.torch
        >>> output = seqkern.torch.HierarchicalSoftmax(16, sk.CodeTree.balanced(4), bias=False)
        >>> output(torch.zeros(2, 16), torch.tensor([3, 0])).detach().neg().exp()
        tensor([0.2500, 0.2500])
        """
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

        return differentiable(kernel, self.weight.dtype, *self._inputs(x))[0]

    def log_probs(self, x: Tensor) -> Tensor:
        """Compute the log-probabilities of all classes. Their gradients are never sparse.

        Parameters
        ----------
        x : (N, in_features) Tensor

        Returns
        -------
        (N, classes) Tensor

        Examples
        --------
        >>> import torch, seqkern.torch
        >>> output = seqkern.torch.HierarchicalSoftmax(16, sk.CodeTree.balanced(4), bias=False)
        >>> output.log_probs(torch.zeros(1, 16)).detach().exp()
        tensor([[0.2500, 0.2500, 0.2500, 0.2500]])
        """

        def kernel(arrays: list[Any], _: bool) -> tuple[list[Array], Backward]:
            def backward(grads: list[Array | None], _: tuple[bool, ...]) -> Gradients:
                if grads[0] is None:
                    return None, None, None
                return _all_class_gradients(self.tree, grads[0], *arrays)

            return [hsoftmax.log_probs(arrays[0], self.tree, *arrays[1:])], backward

        return differentiable(kernel, self.weight.dtype, *self._inputs(x))[0]

    def topk(self, x: Tensor, k: int = 1) -> TopK:
        """Find each sample's likeliest classes, best first, as `seqkern.hsoftmax.topk` does.

        Parameters
        ----------
        x : (N, in_features) Tensor
        k : int
            From 1 to the number of classes.

        Returns
        -------
        labels : (N, k) int64 Tensor
        log_probs : (N, k) Tensor

        Examples
        --------
        >>> import torch, seqkern.torch
        >>> output = seqkern.torch.HierarchicalSoftmax(16, sk.CodeTree.balanced(4))
        >>> x = torch.randn(3, 16)
        >>> labels, log_probs = output.topk(x, k=2)
        >>> labels.shape, torch.allclose(log_probs, output.log_probs(x).topk(2).values)
        (torch.Size([3, 2]), True)
        """
        rows, weight, bias = map(as_array, self._inputs(x))
        labels, log_probs = hsoftmax.topk(rows, self.tree, weight, bias, k=k)
        found = as_tensor(log_probs, self.weight.dtype)
        if wants_gradients(self._inputs(x)):
            # The search's own values, with the gradients of the loss.
            losses = self.forward(x.repeat_interleave(k, 0), labels.clip(0).ravel()).view(-1, k)
            found = found + (losses.detach() - losses).nan_to_num(0)
        return TopK(torch.from_numpy(labels), found)

    def _inputs(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, not {type(x).__name__}")
        return x, self.weight, self.bias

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

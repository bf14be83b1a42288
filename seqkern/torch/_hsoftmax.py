"""Provides the hierarchical softmax as a PyTorch module."""

import operator
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from seqkern._adapter_api import tables_of
from seqkern.code_tree import CodeTree
from seqkern.torch._bridge import (
    arithmetic_dtype,
    as_indices,
    cast,
    check_real,
    is_tracing,
    loss_dtype,
    refuse_scripting,
)
from seqkern.torch._internals import StateHooks
from seqkern.torch._operator import Handle
from seqkern.torch._tree_operators import TREE_LOG_PROBS, TREE_LOSS, TREE_TOPK

# A tree's pickle holds only numbers and bytes, which are checked as it loads.
torch.serialization.add_safe_globals([CodeTree])


class TopK(NamedTuple):
    """Each sample's likeliest classes, best first."""

    labels: Tensor
    log_probs: Tensor


class HierarchicalSoftmax(StateHooks):
    """An exact hierarchical softmax over the classes of a tree.

    Parameters
    ----------
    in_features : int
    tree : CodeTree
        The state dict holds its links, as ``tree_links``, and loading one adopts its tree.
    bias : bool
    sparse : bool
        Give `weight` and `bias` sparse gradients, as ``torch.nn.Embedding`` can.
    ignore_index : int
        A label that gives a loss of 0 and no gradient, such as that of padding.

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
        self,
        in_features: int,
        tree: CodeTree,
        bias: bool = True,
        sparse: bool = False,
        ignore_index: int = -100,
    ) -> None:
        super().__init__()
        nodes = tables_of(tree).classes - 1
        self.in_features, self._tree, self.sparse = in_features, Handle(tree), sparse
        self.ignore_index = operator.index(ignore_index)
        self.weight = torch.nn.Parameter(torch.empty(nodes, in_features))
        self.bias = torch.nn.Parameter(torch.empty(nodes)) if bias else None
        self.reset_parameters()

    @property
    def tree(self) -> CodeTree:
        """The tree that the weights belong to."""
        return self._tree.value

    @tree.setter
    def tree(self, tree: CodeTree) -> None:
        tables_of(tree)  # refuses anything but a CodeTree
        self._tree = Handle(tree)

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
        x : (..., in_features) Tensor
        labels : (...) or (..., 1) Tensor or array_like of int

        Returns
        -------
        (...) Tensor
            0 where the label is `ignore_index`, so ``mean()`` counts those places too.

        Examples
        --------
        >>> import torch, seqkern.torch
        >>> output = seqkern.torch.HierarchicalSoftmax(16, sk.CodeTree.balanced(4), bias=False)
        >>> output(torch.zeros(2, 16), torch.tensor([3, 0])).detach().neg().exp()
        tensor([0.2500, 0.2500])
        """
        inputs, labels = self._inputs(x), as_indices(labels, "labels", IndexError)
        shape = x.shape[:-1]
        if not is_tracing() and labels.shape != shape and labels.shape != (*shape, 1):
            raise ValueError(
                f"labels must have shape {tuple(shape)}, one for each row of x, "
                f"not {tuple(labels.shape)}"
            )
        (losses,) = TREE_LOSS.call_sparse(
            [*inputs, labels.flatten()], self.sparse, self._tree, self.ignore_index
        )
        return _shaped_like_rows(cast(losses, loss_dtype(self.weight)), x)

    def log_probs(self, x: Tensor) -> Tensor:
        """Compute the log-probabilities of all classes. Their gradients are never sparse.

        Parameters
        ----------
        x : (..., in_features) Tensor

        Returns
        -------
        (..., classes) Tensor

        Examples
        --------
        >>> import torch, seqkern.torch
        >>> output = seqkern.torch.HierarchicalSoftmax(16, sk.CodeTree.balanced(4), bias=False)
        >>> output.log_probs(torch.zeros(1, 16)).detach().exp()
        tensor([[0.2500, 0.2500, 0.2500, 0.2500]])
        """
        (scores,) = TREE_LOG_PROBS(self._inputs(x), self._tree)
        return _shaped_like_rows(cast(scores, loss_dtype(self.weight)), x)

    def topk(self, x: Tensor, k: int = 1, *, exclude: tuple[Any, Any] | None = None) -> TopK:
        """Find each sample's likeliest classes, best first, as `seqkern.hsoftmax.topk` does.

        Parameters
        ----------
        x : (..., in_features) Tensor
        k : int
            From 1 to the number of classes.
        exclude : (labels, offsets), optional
            A ragged batch of classes to leave out, one sequence for each row of `x` in C order.
            A place that cannot be filled gets the label -1 and -inf.

        Returns
        -------
        labels : (..., k) int64 Tensor
        log_probs : (..., k) Tensor

        Examples
        --------
        >>> import torch, seqkern.torch
        >>> output = seqkern.torch.HierarchicalSoftmax(16, sk.CodeTree.balanced(4))
        >>> x = torch.randn(3, 16)
        >>> labels, log_probs = output.topk(x, k=2)
        >>> labels.shape, torch.allclose(log_probs, output.log_probs(x).topk(2).values)
        (torch.Size([3, 2]), True)
        """
        inputs: list[Any] = [*self._inputs(x), None, None]
        if exclude is not None:
            if not isinstance(exclude, tuple) or len(exclude) != 2:
                raise TypeError("exclude must be the tuple (labels, offsets), as concat() makes it")
            inputs[3] = as_indices(exclude[0], "exclude's labels", IndexError)
            inputs[4] = as_indices(exclude[1], "exclude's offsets")
        labels, scores = TREE_TOPK.call_sparse(inputs, self.sparse, self._tree, k)
        scores = cast(scores, loss_dtype(self.weight))
        return TopK(_shaped_like_rows(labels, x), _shaped_like_rows(scores, x))

    def _inputs(self, x: Tensor) -> list[Any]:
        """Check x, and return it as (N, D) rows, with weight and bias, in the kernels' type."""
        check_real(x, "x")
        weight = self.weight
        if x.dim() == 0 or (not is_tracing() and x.shape[-1] != weight.shape[1]):
            raise ValueError(f"x must have shape (..., {weight.shape[1]}), not {tuple(x.shape)}")
        rows, dtype = x[None] if x.dim() == 1 else x.flatten(0, -2), arithmetic_dtype(weight)
        return [cast(tensor, dtype) for tensor in (rows, weight, self.bias)]

    def extra_repr(self) -> str:
        ignored = "" if self.ignore_index == -100 else f", ignore_index={self.ignore_index}"
        return (
            f"{self.in_features}, {self.tree}, bias={self.bias is not None}, "
            f"sparse={self.sparse}{ignored}"
        )

    __prepare_scriptable__ = refuse_scripting

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state["tree"] = state.pop("_tree").value
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"ignore_index": -100, **state}
        state["_tree"] = Handle(state.pop("tree"))
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    # As a buffer, the links would be lost by to_empty(), and rounded by weight averaging.
    def _on_state_saved(self, state: dict[str, Any], prefix: str) -> None:
        state[prefix + "tree_links"] = torch.from_numpy(self.tree.links.copy())

    def _on_state_loading(self, state: dict[str, Any], prefix: str) -> str | None:
        key = prefix + "tree_links"
        if (links := state.pop(key, None)) is not None:
            try:
                self.tree = self._tree_from(torch.as_tensor(links))
            except (TypeError, ValueError, IndexError) as error:
                return f"{key} is not a tree for this module: {error}"
        return None

    def _tree_from(self, links: Tensor) -> CodeTree:
        if links.shape != (self.tree.num_nodes, 2):
            raise ValueError(f"its shape is {tuple(links.shape)}, not ({self.tree.num_nodes}, 2)")
        # The mean of several checkpoints has them as floats.
        links = links.round().long() if links.is_floating_point() else links
        return CodeTree.from_links(links.cpu().clone().numpy())


def _shaped_like_rows(result: Tensor, x: Tensor) -> Tensor:
    """Give a result with one row per sample the leading axes of x."""
    return result if x.dim() == 2 else result.reshape((*x.shape[:-1], *result.shape[1:]))

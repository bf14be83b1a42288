"""Provides the conditional random field as a PyTorch module."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from seqkern import crf
from seqkern._adapter_api import crf_loss_grad
from seqkern.torch._arrays import as_arrays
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
from seqkern.torch._operator import Inputs, Operator
from seqkern.torch._ragged import check_offsets, packing_of


class BestPaths(NamedTuple):
    """Each row's tag on its sequence's best path, and each of those paths' score."""

    tags: Tensor
    scores: Tensor


def _log_sum_exp(scores: Tensor) -> Tensor:
    """Compute logsumexp over axis 1, without PyTorch's NaN gradient where all scores are -inf."""
    forbidden = (scores == -torch.inf).all(1)
    sums = scores.masked_fill(forbidden.unsqueeze(1), 0).logsumexp(1)
    return sums.masked_fill(forbidden, -torch.inf)


class _Loss(Operator):
    """Computes each sequence's loss. Its inputs are the arguments of `seqkern.crf.loss`."""

    name = "crf_loss"

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        return [torch.from_numpy(crf.loss(*as_arrays(inputs)))]

    def empty_outputs(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        return [inputs[0].new_empty(inputs[1].shape[0] - 1)]

    def gradients(
        self, arrays: Inputs, saved: Inputs, grads: Inputs, needed: Sequence[bool], *options: Any
    ) -> Sequence[Any]:
        emissions, *tables = crf_loss_grad(grads[0], *arrays)
        return emissions, None, None, *tables

    def can_be_recorded(self, inputs: Inputs) -> bool:
        return False  # the loop's length depends on the offsets

    def in_pytorch(self, inputs: Inputs, *options: Any) -> list[Tensor]:
        emissions, offsets, tags, transitions, start, end = inputs
        places, batch_sizes, ranks = packing_of(offsets, len(emissions))
        by_step, sizes = places.argsort(), [int(size) for size in batch_sizes]
        emissions, tags = emissions[by_step], tags.to(emissions.device).flatten()[by_step]
        given = emissions.gather(1, tags[:, None])[:, 0]
        # Sequences finish shortest first. The empty ones get a zero that autograd can follow.
        losses = [given[:0].sum().expand(len(ranks) - sum(sizes[:1]))]
        steps = [each.split(sizes or 1) for each in (emissions, given, tags)]
        for step, (rows, own, tag) in enumerate(zip(*steps, strict=True)):
            if step == 0:
                all_paths, given_path = start + rows, start[tag] + own
            else:
                count, previous = len(rows), steps[2][step - 1]
                all_paths = _log_sum_exp(all_paths[:count, :, None] + transitions) + rows
                given_path = given_path[:count] + transitions[previous[:count], tag] + own
            done = slice(sizes[step + 1] if step + 1 < len(sizes) else 0, None)
            losses.append(_log_sum_exp(all_paths[done] + end) - given_path[done] - end[tag[done]])
        return [torch.cat(losses[::-1])[ranks]]


class _Inference(Operator):
    """An operator with no gradient, whose inputs are the arguments of `seqkern.crf.decode`."""

    def can_be_recorded(self, inputs: Inputs) -> bool:
        return False

    def in_pytorch(self, inputs: Inputs, *options: Any) -> list[Tensor]:
        """Run the kernel on CPU copies of the inputs, which serves any device without gradients."""
        if inputs[0].is_meta:
            return self.empty_outputs(inputs, False)
        results = self._through_dispatcher([tensor.cpu() for tensor in inputs], False, ())
        return [result.to(inputs[0].device) for result in results]


class _Decode(_Inference):
    name = "crf_decode"

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        return [torch.from_numpy(array) for array in crf.decode(*as_arrays(inputs))]

    def empty_outputs(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        emissions, offsets = inputs[:2]
        tags = emissions.new_empty(emissions.shape[0], dtype=torch.int64)
        return [tags, emissions.new_empty(offsets.shape[0] - 1)]


class _Marginals(_Inference):
    name = "crf_marginals"

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        return [torch.from_numpy(crf.marginals(*as_arrays(inputs)))]

    def empty_outputs(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        return [inputs[0].new_empty(inputs[0].shape)]


_LOSS, _DECODE, _MARGINALS = _Loss(), _Decode(), _Marginals()
_MASKS = "allowed", "allowed_start", "allowed_end"


class CRF(StateHooks):
    """A linear-chain conditional random field over ragged batches; see `seqkern.crf`.

    Its parameters are named as pytorch-crf's, so that package's state dicts load.

    Parameters
    ----------
    num_tags : int
    allowed : (num_tags, num_tags) Tensor or array_like of bool, optional
        Indexed [from, to]. A transition that is not allowed scores -inf, while its parameter stays
        finite, so weight decay is safe.
    allowed_start, allowed_end : (num_tags,) Tensor or array_like of bool, optional
        The tags that a sequence may begin and end with.

    Attributes
    ----------
    transitions : (num_tags, num_tags) Parameter
        Indexed [from, to].
    start_transitions, end_transitions : (num_tags,) Parameter
    allowed, allowed_start, allowed_end : Tensor or None
        Buffers. Loading a state dict adopts the masks that it has, and keeps the others.

    Examples
    --------
    >>> import torch, seqkern.torch
    >>> crf, emissions = seqkern.torch.CRF(4), torch.randn(5, 4)
    >>> crf(emissions, [0, 2, 5], [3, 0, 1, 1, 2]).mean().backward()
    >>> crf.decode(emissions, [0, 2, 5]).tags.shape
    torch.Size([5])
    >>> seqkern.torch.CRF(2, allowed_start=[False, True]).decode(torch.eye(2), [0, 2]).tags
    tensor([1, 1])
    """

    allowed: Tensor | None
    allowed_start: Tensor | None
    allowed_end: Tensor | None

    def __init__(
        self,
        num_tags: int,
        *,
        allowed: Tensor | ArrayLike | None = None,
        allowed_start: Tensor | ArrayLike | None = None,
        allowed_end: Tensor | ArrayLike | None = None,
    ) -> None:
        super().__init__()
        if num_tags < 1:
            raise ValueError(f"num_tags must be at least 1, not {num_tags}")
        self.num_tags = num_tags
        self.start_transitions = torch.nn.Parameter(torch.empty(num_tags))
        self.end_transitions = torch.nn.Parameter(torch.empty(num_tags))
        self.transitions = torch.nn.Parameter(torch.empty(num_tags, num_tags))
        for name, mask in zip(_MASKS, (allowed, allowed_start, allowed_end), strict=True):
            self.register_buffer(name, None if mask is None else self._read_mask(mask, name))
        self.reset_parameters()

    def _read_mask(self, given: Any, name: str) -> Tensor:
        mask = (
            given.detach().clone()
            if isinstance(given, Tensor)
            else torch.from_numpy(np.array(given))
        )
        if mask.dtype != torch.bool:
            raise TypeError(f"{name} must hold booleans, True where allowed, not {mask.dtype}")
        shape = (self.num_tags,) * (2 if name == "allowed" else 1)
        if mask.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, not {tuple(mask.shape)}")
        # Unlike the parameters, a mask on the meta device could not be filled again.
        return mask if self.transitions.is_meta else mask.to(self.transitions.device)

    def reset_parameters(self) -> None:
        """Draw the parameters within 0.1 of zero.

        Examples
        --------
        >>> import seqkern.torch
        >>> crf = seqkern.torch.CRF(4)
        >>> crf.reset_parameters()
        >>> bool(crf.transitions.abs().max() <= 0.1)
        True
        """
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -0.1, 0.1)

    def forward(
        self, emissions: Tensor, offsets: Tensor | ArrayLike, tags: Tensor | ArrayLike
    ) -> Tensor:
        """Compute each sequence's negative log-likelihood, which is 0 for an empty one.

        Parameters
        ----------
        emissions : (rows, num_tags) Tensor
        offsets : (B + 1,) Tensor or array_like of int
        tags : (rows,) Tensor or array_like of int

        Returns
        -------
        (B,) Tensor

        Examples
        --------
        >>> import torch, seqkern.torch
        >>> seqkern.torch.CRF(1)(torch.ones(3, 1), [0, 0, 3], [0, 0, 0]).shape
        torch.Size([2])
        """
        inputs, tags = self._inputs(emissions, offsets), as_indices(tags, "tags", IndexError)
        rows = emissions.shape[:1]
        if not is_tracing() and tags.shape != rows and tags.shape != (*rows, 1):
            raise ValueError(f"tags must have shape {tuple(rows)}, not {tuple(tags.shape)}")
        return self._result(_LOSS([*inputs[:2], tags, *inputs[2:]])[0])

    def decode(self, emissions: Tensor, offsets: Tensor | ArrayLike) -> BestPaths:
        """Find each sequence's best path, as `seqkern.crf.decode` does. It has no gradient.

        Parameters
        ----------
        emissions, offsets
            As in `forward`.

        Returns
        -------
        tags : (rows,) int64 Tensor
        scores : (B,) Tensor

        Examples
        --------
        >>> import torch, seqkern.torch
        >>> seqkern.torch.CRF(3).decode(torch.eye(3), [0, 1, 3]).tags
        tensor([0, 1, 2])
        """
        tags, scores = _DECODE([each.detach() for each in self._inputs(emissions, offsets)])
        return BestPaths(tags, self._result(scores))

    def marginals(self, emissions: Tensor, offsets: Tensor | ArrayLike) -> Tensor:
        """Compute the probability of each tag at each row. It has no gradient.

        Parameters
        ----------
        emissions, offsets
            As in `forward`.

        Returns
        -------
        (rows, num_tags) Tensor

        Examples
        --------
        >>> import torch, seqkern.torch
        >>> seqkern.torch.CRF(3).marginals(torch.eye(3), [0, 3]).argmax(1)
        tensor([0, 1, 2])
        """
        inputs = [each.detach() for each in self._inputs(emissions, offsets)]
        return self._result(_MARGINALS(inputs)[0])

    def _inputs(self, emissions: Tensor, offsets: Any) -> list[Tensor]:
        """Check a batch, and return emissions, offsets and the three tables of scores, masked."""
        check_real(emissions, "emissions")
        if emissions.dim() != 2 or (not is_tracing() and emissions.shape[1] != self.num_tags):
            raise ValueError(
                f"emissions must have shape (rows, {self.num_tags}), not {tuple(emissions.shape)}; "
                "for a padded batch, pass emissions[mask]"
            )
        offsets = as_indices(offsets, "offsets")
        check_offsets(offsets)
        tables = self.transitions, self.start_transitions, self.end_transitions
        dtype = arithmetic_dtype(tables[0])
        masks = self.allowed, self.allowed_start, self.allowed_end
        scores = [
            cast(table if mask is None else table.where(mask.to(table.device), -torch.inf), dtype)
            for table, mask in zip(tables, masks, strict=True)
        ]
        return [cast(emissions, dtype), offsets, *scores]

    def _result(self, values: Tensor) -> Tensor:
        return cast(values, loss_dtype(self.transitions))  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}"

    __prepare_scriptable__ = refuse_scripting

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name in _MASKS:
            if not hasattr(self, name):  # in a pickle of format 2
                self.register_buffer(name, None)

    def _on_state_loading(self, state: dict[str, Any], prefix: str) -> str | None:
        masks = {}
        for name in _MASKS:
            if (given := state.get(prefix + name, getattr(self, name))) is not None:
                try:  # the mean of several checkpoints has them as floats
                    masks[name] = self._read_mask(torch.as_tensor(given).bool(), name)
                except (TypeError, ValueError) as error:
                    return f"{prefix}{error}"
                state[prefix + name] = torch.as_tensor(given).bool()
        for name, mask in masks.items():
            if getattr(self, name) is None:
                with torch.inference_mode(False):
                    setattr(self, name, mask.clone())
        return None

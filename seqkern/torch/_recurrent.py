"""What the drop-in GRU and LSTM share: PyTorch's forms of input, its checks and its types."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from seqkern.torch._bridge import (
    KERNEL_DTYPES,
    arithmetic_dtype,
    as_indices,
    as_pytorch_module,
    cast,
    is_tracing,
    kernels_can_serve,
    wants_gradients,
)
from seqkern.torch._layers import LAYERS, STATE_COUNTS
from seqkern.torch._operator import Inputs
from seqkern.torch._pytorch_layers import WEIGHT_KINDS
from seqkern.torch._ragged import check_offsets


class Recurrent(torch.nn.RNNBase):
    """It adds no attribute, so that a PyTorch layer becomes one by a change of class."""

    _cell: ClassVar[str]
    _pytorch_class: ClassVar[Any]

    def _forward(self, input: Any, hx: Any, offsets: Any) -> Any:
        if isinstance(input, torch.fx.Proxy):  # one node, as PyTorch's own layers are
            named = {} if offsets is None else {"offsets": offsets}
            return input.tracer.create_proxy("call_method", "forward", (self, input, hx), named)
        states, weights = self._split_state(hx), self._weights()
        packed = isinstance(input, PackedSequence)
        if offsets is not None:
            if packed:
                raise ValueError("give a PackedSequence or offsets, not both")
            return self._run_ragged(input, as_indices(offsets, "offsets"), states, weights)
        x = input.data if packed else input
        tensors = [x, *states, *weights]
        if kernels_can_serve(tensors) and self._types_agree(tensors) and x.numel():
            if packed:
                return self._run_packed(input, states, weights)
            if self._shapes_agree(x, states):
                return self._run_padded(x, states, weights)
        # It also words the error for a wrong argument.
        return self._pytorch_class.forward(self, input, hx)

    def _split_state(self, hx: Any) -> list[Any]:
        if hx is None:
            return [None] * STATE_COUNTS[self._cell]
        states = [hx] if self._cell == "gru" else list(hx)
        if len(states) != STATE_COUNTS[self._cell] or not (
            isinstance(states[0], Tensor) and isinstance(states[-1], Tensor)
        ):
            wanted = "a Tensor" if self._cell == "gru" else "two Tensors (h, c)"
            raise TypeError(f"hx must be {wanted}, not {type(hx).__name__}; pass offsets by name")
        return states

    def _join_state(self, states: Inputs) -> Any:
        return states[0] if self._cell == "gru" else (states[0], states[1])

    def _weights(self) -> list[Any]:
        """WEIGHT_KINDS for each layer and direction, with None for those that it lacks."""
        parameters, weights = self._parameters, []
        for names in self._all_weights:
            # A pruned or parametrized weight is a plain attribute, which is slower to find.
            own = [parameters[n] if n in parameters else getattr(self, n) for n in names]
            if not self.bias:
                own[2:2] = None, None
            weights += own if self.proj_size else [*own, None]
        return weights

    def _types_agree(self, tensors: Inputs) -> bool:
        dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
        if len(dtypes) == 1:
            return bool(tensors[0].is_floating_point())
        lower = {torch.float32, torch.bfloat16, torch.float16}
        return torch.is_autocast_enabled(tensors[0].device.type) and dtypes <= lower

    def _state_shapes(self, *sequences: int) -> list[tuple[int, ...]]:
        layers = self.num_layers * (2 if self.bidirectional else 1)
        widths = self.proj_size or self.hidden_size, self.hidden_size
        return [(layers, *sequences, width) for width in widths[: STATE_COUNTS[self._cell]]]

    def _shapes_agree(self, x: Tensor, states: Inputs) -> bool:
        if x.dim() not in (2, 3) or x.shape[-1] != self.input_size:
            return False
        sequences = [x.shape[0 if self.batch_first else 1]] if x.dim() == 3 else []
        return states[0] is None or [s.shape for s in states] == self._state_shapes(*sequences)

    def _run_padded(self, x: Tensor, states: Inputs, weights: Inputs) -> Any:
        if x.dim() == 2:
            states = [state if state is None else state.unsqueeze(1) for state in states]
            y, *final = self._run(x.unsqueeze(1), None, None, states, weights)
            return y.squeeze(1), self._join_state([state.squeeze(1) for state in final])
        # PyTorch's rows are time-major in memory whatever batch_first says. Views of the output,
        # and the dropout masks that a seed gives, depend on that.
        x = x.transpose(0, 1) if self.batch_first else x
        y, *final = self._run(x, None, None, states, weights)
        return y.transpose(0, 1) if self.batch_first else y, self._join_state(final)

    def _run_packed(self, input: PackedSequence, states: Inputs, weights: Inputs) -> Any:
        x, batch_sizes, order, ranks = input
        if states[0] is not None and order is not None:
            states = [state.index_select(1, order) for state in states]
        self._check_rows(x, states, batch_sizes[0], "in a PackedSequence")
        y, *final = self._run(x, None, batch_sizes, states, weights)
        if ranks is not None:
            final = [state.index_select(1, ranks) for state in final]
        return PackedSequence(y, batch_sizes, order, ranks), self._join_state(final)

    def _run_ragged(self, x: Tensor, offsets: Tensor, states: Inputs, weights: Inputs) -> Any:
        if not isinstance(x, Tensor):
            raise TypeError(f"input must be a tensor, not {type(x).__name__}")
        check_offsets(offsets)
        if not is_tracing():
            self._check_rows(x, states, offsets.shape[0] - 1, "when offsets are given")
        if not self._types_agree(tensors := [x, *states, *weights]):
            dtypes = sorted({str(tensor.dtype) for tensor in tensors if tensor is not None})
            raise ValueError(f"input, hx and the weights must have one float dtype, not {dtypes}")
        y, *final = self._run(x, offsets, None, states, weights)
        return y, self._join_state(final)

    def _check_rows(self, x: Tensor, states: Inputs, sequences: Any, where: str) -> None:
        ragged = not isinstance(sequences, Tensor)
        error = ValueError if ragged else RuntimeError  # as PyTorch raises
        if x.dim() != 2 or x.shape[1] != self.input_size:
            raise error(
                f"input must have shape (rows, {self.input_size}) {where}, not {tuple(x.shape)}"
            )
        if states[0] is not None:
            shapes = self._state_shapes(sequences if ragged else int(sequences))
            for name, state, shape in zip(("h0", "c0"), states, shapes, strict=False):
                if state.shape != shape:
                    raise error(f"{name} must have shape {shape}, not {tuple(state.shape)}")

    def _run(
        self, x: Tensor, offsets: Any, batch_sizes: Any, states: Inputs, weights: Inputs
    ) -> Sequence[Tensor]:
        """Returns y and the final states."""
        if x.dtype in KERNEL_DTYPES and not torch._C._is_any_autocast_enabled():
            return self._run_layers(x, offsets, batch_sizes, states, weights)
        dtypes, dtype = self._result_dtypes(x, offsets, batch_sizes, states), arithmetic_dtype(x)
        states = [cast(state, dtype) for state in states]
        results = self._run_layers(cast(x, dtype), offsets, batch_sizes, states, weights)
        return [cast(result, each) for result, each in zip(results, dtypes, strict=False)]

    def _run_layers(
        self, x: Tensor, offsets: Any, batch_sizes: Any, states: Inputs, weights: Inputs
    ) -> Sequence[Tensor]:
        if wants_gradients([x, *states, *weights]) and not is_tracing():
            # PyTorch mostly saves copies, so programs change these in place: `x += gru(x)[0]`.
            x = x.clone(memory_format=torch.contiguous_format)
            states = [state if state is None else state.clone() for state in states]
        if x.dtype != weights[0].dtype or torch._C._is_any_autocast_enabled():
            weights = [cast(weight, x.dtype) for weight in weights]
        if self._drops_out():
            return self._run_with_dropout(x, offsets, batch_sizes, states, weights)
        # Only a ragged batch gets here without having asked whether the kernels can serve.
        layers = LAYERS.on_kernels if offsets is None else LAYERS
        inputs = [x, offsets, batch_sizes, *states, *weights]
        return layers(inputs, self._cell, 2 if self.bidirectional else 1)

    def _drops_out(self) -> bool:
        return self.training and self.dropout > 0 and self.num_layers > 1

    def _run_with_dropout(
        self, x: Tensor, offsets: Any, batch_sizes: Any, states: Inputs, weights: Inputs
    ) -> Sequence[Tensor]:
        directions, finals = 2 if self.bidirectional else 1, []
        count = directions * len(WEIGHT_KINDS)
        for layer in range(self.num_layers):
            x = torch.nn.functional.dropout(x, self.dropout) if layer else x
            own = slice(layer * directions, (layer + 1) * directions)
            first = [state if state is None else state[own] for state in states]
            inputs = [x, offsets, batch_sizes, *first, *weights[layer * count :][:count]]
            x, *final = LAYERS(inputs, self._cell, directions)
            finals.append(final)
        return [x, *[torch.cat(each) for each in zip(*finals, strict=True)]]

    def _result_dtypes(
        self, x: Tensor, offsets: Any, batch_sizes: Any, states: Inputs
    ) -> list[torch.dtype]:
        """Of y, h and c. Under autocast, PyTorch lowers its products and promotes the rest."""
        if x.dtype == torch.float64 or not torch.is_autocast_enabled("cpu") or not x.is_cpu:
            return [x.dtype] * 3
        lower = torch.get_autocast_dtype("cpu")
        carried = torch.promote_types(lower, (x if states[-1] is None else states[-1]).dtype)
        if self.proj_size:
            return [lower, lower, carried]
        # oneDNN takes an LSTM on sequences of one length, and is lowered as a whole.
        onednn = self._cell == "lstm" and offsets is None and torch._C._get_mkldnn_enabled()
        if onednn and (batch_sizes is None or batch_sizes[0] == batch_sizes[-1]):
            return [lower] * 3
        return [carried] * 3

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return as_pytorch_module(self, self._pytorch_class)

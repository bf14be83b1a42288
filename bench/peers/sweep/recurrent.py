"""The GRU's calls. Weights have no biases half the time, so states decay on subnormal input."""

from functools import partial

import numpy as np
import paddle
import torch

import seqkern as sk
import seqkern.torch
from seqkern.convert import from_torch

from ...workloads import gru_weights, normal
from ..gru import onnx_session, packed, torch_gru
from ..paddle_ops import unit_calls
from ..precision import INTEGERS, quantized_torch
from ..training import through_module
from .draws import Draw, Rng, draw_array, draw_dtype, draw_indices, draw_offsets, spread

inference = torch.inference_mode()


def draw_sizes(rng: Rng) -> tuple[int, int, str, float]:
    """Input and hidden size, dtype, and the rows that take some milliseconds."""
    inputs, hidden = spread(rng, 1024), spread(rng, 1024)
    return inputs, hidden, draw_dtype(rng), min(10**5, 1e8 / hidden / (inputs + hidden + 50))


def sequences(rng: Rng, threads: int) -> Draw:
    inputs, hidden, dtype, most_rows = draw_sizes(rng)
    weights = gru_weights(inputs, hidden, dtype)
    if rng.random() < 0.5:
        weights[2:] = [np.zeros(3 * hidden, dtype)] * 2
    batch, offsets = draw_offsets(rng, most_rows, 300)
    form, x = draw_array(rng, (offsets[-1], inputs), dtype)
    gru, module, rows = sk.GRU(*weights), torch_gru(weights), packed(x, offsets)
    ours, grad = torch_gru(weights, seqkern.torch.GRU), normal((len(x), hidden), dtype)
    table, ids = normal((1000, inputs), dtype), draw_indices(rng, 1000, len(x))
    wi, wh = (w.reshape(3, hidden, -1) for w in weights[:2])

    peers, lengths = [inference(partial(module, rows))], np.diff(offsets).astype(np.int32)
    if dtype == "float32" and lengths.max() * len(lengths) < 4 * len(x):
        feed = {"x": sk.pad(x, offsets).swapaxes(0, 1).copy(), "lengths": lengths}
        peers.append(partial(onnx_session(weights, threads).run, None, feed))
    training = through_module(module, [packed(x, offsets)])
    calls = {
        "GRU": [partial(gru, x, offsets), *peers],
        "final_state": [partial(gru.final_state, x, offsets), *peers],
        # The peers are spared the lookup.
        "with_embedding": [partial(gru.with_embedding(table), ids, offsets), *peers],
        "search_grnn": [partial(sk.search_grnn, x, offsets, wi, wh), *peers],
        # No peer still has this operator, so they run the whole layer, without its input product.
        "dynamic_gru": [
            partial(sk.dynamic_gru, x @ weights[0].T, offsets, weights[1].T.copy()),
            inference(partial(torch_gru(gru_weights(1, hidden, dtype)), packed(x[:, :1], offsets))),
        ],
        "GRU.vjp": [lambda: sk.GRU(*weights).vjp(x, offsets).backward(grad), training],
        "torch.GRU": [inference(partial(ours, rows)), peers[0]],
        "torch.GRU, with gradients": [through_module(ours, [packed(x, offsets)]), training],
    }
    if dtype == "float32":
        peers.append(inference(partial(quantized_torch(weights), rows)))
        calls |= {p: [partial(gru.with_precision(p), x, offsets), *peers] for p in INTEGERS}
    return f"{inputs} to {hidden}, {batch}, {form}", calls


def stacks(rng: Rng, _: int) -> Draw:
    inputs, hidden, dtype, most_rows = draw_sizes(rng)
    layers, both_ways = int(rng.integers(1, 4)), bool(rng.random() < 0.5)
    batch, offsets = draw_offsets(rng, most_rows / layers / (1 + both_ways), 300)
    form, x = draw_array(rng, (offsets[-1], inputs), dtype)
    module = torch.nn.GRU(inputs, hidden, layers, bidirectional=both_ways).to(getattr(torch, dtype))
    stack, grad = from_torch(module), normal((len(x), (1 + both_ways) * hidden), dtype)
    calls = {
        "GRUStack": [partial(stack, x, offsets), inference(partial(module, packed(x, offsets)))],
        "GRUStack.vjp": [
            lambda: stack.vjp(x, offsets).backward(grad),
            through_module(module, [packed(x, offsets)]),
        ],
    }
    return f"{layers} x {1 + both_ways} of {inputs} to {hidden}, {batch}, {form}", calls


def steps(rng: Rng, threads: int) -> Draw:
    paddle.base.core.set_num_threads(threads)
    inputs, hidden, dtype, most_rows = draw_sizes(rng)
    weights, batch = gru_weights(inputs, hidden, dtype), spread(rng, most_rows)
    (form, h), x = draw_array(rng, (batch, hidden), dtype), normal((batch, inputs), dtype)
    cell = torch_gru(weights, torch.nn.GRUCell)
    peers = [inference(partial(cell, torch.from_numpy(x), torch.from_numpy(h)))]
    if dtype == "float32":
        session = onnx_session(weights, threads, stepping=True)
        peers.append(partial(session.run, None, {"x": x[None], "h0": h[None]}))
    calls = {
        "step": [partial(sk.GRU(*weights).step, x, h), *peers],
        "gru_unit": list(unit_calls(batch, hidden, dtype).values()),
    }
    return f"{inputs} to {hidden}, {batch} sequences, {form}", calls

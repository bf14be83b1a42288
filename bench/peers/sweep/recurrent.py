"""The recurrent and dense layers. Half have no biases, so states decay on subnormal input."""

import copy
from functools import partial

import numpy as np
import paddle
import torch

import seqkern as sk
import seqkern.torch
from seqkern.convert import from_torch

from ...workloads import CELLS, cell_weights, gru_weights, layer_of, normal
from ..dense import dense_calls
from ..paddle_ops import unit_calls
from ..precision import INTEGERS, quantized_torch
from ..recurrent import onnx_model, onnx_session, packed, step_calls, torch_layer, training_step
from ..training import through_module
from .draws import Draw, Rng, draw_array, draw_dtype, draw_indices, draw_offsets, spread

inference = torch.inference_mode()


def draw_sizes(rng: Rng) -> tuple[int, int, str, float]:
    """Input and hidden size, dtype, and the rows that take some milliseconds."""
    inputs, hidden = spread(rng, 1024), spread(rng, 1024)
    return inputs, hidden, draw_dtype(rng), min(10**5, 1e8 / hidden / (inputs + hidden + 50))


def sequences(rng: Rng, threads: int) -> Draw:
    cell, (inputs, hidden, dtype, most_rows) = str(rng.choice(list(CELLS))), draw_sizes(rng)
    weights = cell_weights(cell, inputs, hidden, dtype)
    if rng.random() < 0.5:
        weights[2:] = [np.zeros_like(weights[2])] * 2
    batch, offsets = draw_offsets(rng, most_rows, 300)
    form, x = draw_array(rng, (offsets[-1], inputs), dtype)
    layer, module, rows = layer_of(weights), torch_layer(weights), packed(x, offsets)
    ours = torch_layer(weights, getattr(seqkern.torch, cell))
    table, ids = normal((1000, inputs), dtype), draw_indices(rng, 1000, len(x))

    peers, lengths = [inference(partial(module, rows))], np.diff(offsets).astype(np.int32)
    if dtype == "float32" and lengths.max() * len(lengths) < 4 * len(x):
        feed = {"x": sk.pad(x, offsets).swapaxes(0, 1).copy(), "lengths": lengths}
        peers.append(partial(onnx_session(onnx_model(weights), threads).run, None, feed))
    training = through_module(module, [packed(x, offsets)])
    calls = {
        cell: [partial(layer, x, offsets), *peers],
        f"{cell}()": [partial(layer_of, weights), partial(copy.deepcopy, module)],
        "final_state": [partial(layer.final_state, x, offsets), *peers],
        # The peers are spared the lookup.
        "with_embedding": [partial(layer.with_embedding(table), ids, offsets), *peers],
        f"{cell}.vjp": [training_step(weights, x, offsets), training],
        f"torch.{cell}": [inference(partial(ours, rows)), peers[0]],
        f"torch.{cell}, with gradients": [through_module(ours, [packed(x, offsets)]), training],
    }
    if cell == "GRU":
        wi, wh = (w.reshape(3, hidden, -1) for w in weights[:2])
        calls["search_grnn"] = [partial(sk.search_grnn, x, offsets, wi, wh), *peers]
        # No peer still has this operator, so they run the whole layer, without its input product.
        calls["dynamic_gru"] = [
            partial(sk.dynamic_gru, x @ weights[0].T, offsets, weights[1].T.copy()),
            inference(
                partial(torch_layer(gru_weights(1, hidden, dtype)), packed(x[:, :1], offsets))
            ),
        ]
    if dtype == "float32":
        calls["torch.freeze"] = [inference(partial(seqkern.torch.freeze(module), rows)), peers[0]]
        peers.append(inference(partial(quantized_torch(weights), rows)))
        calls |= {p: [partial(layer.with_precision(p), x, offsets), *peers] for p in INTEGERS}
    return f"{cell}, {inputs} to {hidden}, {batch}, {form}", calls


def stacks(rng: Rng, _: int) -> Draw:
    cell, (inputs, hidden, dtype, most_rows) = str(rng.choice(list(CELLS))), draw_sizes(rng)
    layers, both_ways = int(rng.integers(1, 4)), bool(rng.random() < 0.5)
    batch, offsets = draw_offsets(rng, most_rows / layers / (1 + both_ways), 300)
    form, x = draw_array(rng, (offsets[-1], inputs), dtype)
    module = getattr(torch.nn, cell)(
        inputs, hidden, layers, bidirectional=both_ways, dtype=getattr(torch, dtype)
    )
    stack, grad = from_torch(module), normal((len(x), (1 + both_ways) * hidden), dtype)
    calls = {
        f"{cell}Stack": [
            partial(stack, x, offsets),
            inference(partial(module, packed(x, offsets))),
        ],
        f"{cell}Stack.vjp": [
            lambda: stack.vjp(x, offsets).backward(grad),
            through_module(module, [packed(x, offsets)]),
        ],
    }
    return f"{layers} x {1 + both_ways} of {inputs} to {hidden}, {batch}, {form}", calls


def steps(rng: Rng, threads: int) -> Draw:
    paddle.base.core.set_num_threads(threads)
    cell, (inputs, hidden, dtype, most_rows) = str(rng.choice(list(CELLS))), draw_sizes(rng)
    weights, batch = cell_weights(cell, inputs, hidden, dtype), spread(rng, most_rows)
    (form, h), x = draw_array(rng, (batch, hidden), dtype), normal((batch, inputs), dtype)
    step, *peers = step_calls(weights, x, h, threads).values()
    layer, streams = layer_of(weights), draw_indices(rng, 1000, batch)
    states = layer.final_state(normal((1000, 1, inputs)))
    calls = {
        "step": [step, *peers],
        # The peers are spared fetching and storing the states.
        "step_streams": [partial(layer.step_streams, x, states, streams), *peers],
        "gru_unit": list(unit_calls(batch, hidden, dtype).values()),
    }
    return f"{cell}, {inputs} to {hidden}, {batch} sequences, {form}", calls


def dense(rng: Rng, _: int) -> Draw:
    inputs, outputs, dtype, most_rows = draw_sizes(rng)
    rows, weight = spread(rng, most_rows), normal((outputs, inputs), dtype) * inputs**-0.5
    (form, x), bias = draw_array(rng, (rows, inputs), dtype), normal((outputs,), dtype)
    layer, grad = sk.Dense(weight, bias), normal((rows, outputs), dtype)

    def by_numpy() -> tuple[np.ndarray, ...]:
        return x @ weight.T + bias, grad @ weight, grad.T @ x, grad.sum(0)

    calls = {
        "Dense": list(dense_calls(x, weight, bias).values()),
        "Dense.vjp": [lambda: layer.vjp(x).backward(grad), by_numpy],
    }
    return f"{rows} x {inputs} to {outputs}, {form}", calls

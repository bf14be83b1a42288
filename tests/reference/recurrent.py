"""Both cells in plain float64 NumPy. Only a model's options and weights are used."""

from itertools import pairwise

import numpy as np
from scipy.special import expit

ACTIVATIONS = {
    "identity": lambda a: a,
    "sigmoid": expit,
    "tanh": np.tanh,
    "relu": lambda a: np.maximum(a, 0),
    "hard_sigmoid": lambda a: np.clip(0.2 * a + 0.5, 0, 1),
}


def clipped(layer, name):
    limit = layer.preactivation_clip or np.inf
    return lambda a: ACTIVATIONS[name](np.clip(a, -limit, limit))


def gru_step(gru, weights, x, h):
    w, u, b, c = weights
    f, g = clipped(gru, gru.gate_activation), clipped(gru, gru.activation)
    xr, xz, xn = np.split(w @ x + b, 3)
    hr, hz, hn = np.split(u @ h + c, 3)
    r, z = f(xr + hr), f(xz + hz)
    n = g(xn + (r * hn if gru.reset_after else np.split(u @ (r * h) + c, 3)[2]))
    return [z * h + (1 - z) * n if gru.update_keeps_state else (1 - z) * h + z * n]


def lstm_step(lstm, weights, x, h, c):
    w, u, bias_ih, bias_hh, projection, peephole = weights
    f, g = clipped(lstm, lstm.gate_activation), clipped(lstm, lstm.activation)
    i, k, n, o = np.split(w @ x + bias_ih + u @ h + bias_hh, 4)
    pi, pk, po = peephole * np.ones((3, 1))
    c = f(k + pk * c) * c + f(i + pi * c) * g(n)
    h = f(o + po * c) * ACTIVATIONS[lstm.activation](c)
    return [projection @ h if np.ndim(projection) else h, c]


def run_layer(layer, x, offsets, initial):
    """y, and a list of the final states."""
    weights = [0 if w is None else w.astype(np.float64) for w in layer.weights]
    step = gru_step if len(weights) == 4 else lstm_step
    widths = [weights[1].shape[1]] + [layer.hidden_size] * (step is lstm_step)
    states = [np.zeros((len(offsets) - 1, width)) for width in widths]
    for state, given in zip(states, initial, strict=False):
        state[:] = given
    y = np.zeros((len(x), widths[0]))
    for i, (first, stop) in enumerate(pairwise(offsets)):
        for row in range(first, stop)[:: -1 if layer.reverse else 1]:
            after = step(layer, weights, x[row], *(state[i] for state in states))
            for state, value in zip(states, after, strict=True):
                state[i] = value
            y[row] = after[0]
    return y, states


def run(model, x, offsets, state=None):
    """y and the final state of a layer or a stack."""
    initial = [] if state is None else list(state) if isinstance(state, tuple) else [state]
    if hasattr(model, "layers"):
        finals = []
        for level in model.layers:
            sides = []
            for layer in level if isinstance(level, tuple) else [level]:
                y, final = run_layer(layer, x, offsets, [each[len(finals)] for each in initial])
                sides.append(y)
                finals.append(final)
            x = np.hstack(sides)
        y, final = x, [np.stack(each) for each in zip(*finals, strict=True)]
    else:
        y, final = run_layer(model, x, offsets, initial)
    return y, final[0] if len(final) == 1 else tuple(final)

from itertools import pairwise

import numpy as np
from scipy.special import expit

ACTIVATIONS = {
    "identity": lambda a: a,
    "sigmoid": expit,
    "tanh": np.tanh,
    "relu": lambda a: np.maximum(a, 0),
}


def step(gru, weights, x, h):
    w, u, b, c = weights
    limit = gru.preactivation_clip or np.inf
    f, g = ACTIVATIONS[gru.gate_activation], ACTIVATIONS[gru.activation]
    xr, xz, xn = np.split(w @ x + b, 3)
    hr, hz, hn = np.split(u @ h + c, 3)
    r, z = f(np.clip(xr + hr, -limit, limit)), f(np.clip(xz + hz, -limit, limit))
    mixed = r * hn if gru.reset_after else np.split(u @ (r * h) + c, 3)[2]
    n = g(np.clip(xn + mixed, -limit, limit))
    return z * h + (1 - z) * n if gru.update_keeps_state else (1 - z) * h + z * n


def run(gru, x, offsets, h0=None):
    """y and h for a GRU, of which only the options and weights are used."""
    weights = [0 if w is None else w.astype(np.float64) for w in gru.weights]
    y, h = np.zeros((len(x), gru.hidden_size)), np.zeros((len(offsets) - 1, gru.hidden_size))
    h[:] = 0 if h0 is None else h0
    for i, (first, stop) in enumerate(pairwise(offsets)):
        for row in range(first, stop)[:: -1 if gru.reverse else 1]:
            y[row] = h[i] = step(gru, weights, x[row], h[i])
    return y, h


def run_stack(stack, x, offsets, h0=None):
    states = []
    for layer in stack.layers:
        sides = []
        for gru in layer if isinstance(layer, tuple) else [layer]:
            y, h = run(gru, x, offsets, None if h0 is None else h0[len(states)])
            sides.append(y)
            states.append(h)
        x = np.hstack(sides)
    return x, np.stack(states)

"""One recurrent layer as each framework defines it, in that framework's own weight layout."""

from itertools import pairwise

import numpy as np

from reference.recurrent import ACTIVATIONS


def walk(step, x, offsets, width, reverse):
    """The state after each row."""
    y = np.zeros((len(x), width))
    for first, stop in pairwise(offsets):
        h = np.zeros(width)
        for row in range(first, stop)[:: -1 if reverse else 1]:
            y[row] = h = step(x[row].astype(float), h)
    return y


def torch_gru(x, offsets, weight_ih, weight_hh, bias_ih=0, bias_hh=0, reverse=False):
    def step(x, h):
        xr, xz, xn = np.split(weight_ih @ x + bias_ih, 3)
        hr, hz, hn = np.split(weight_hh @ h + bias_hh, 3)
        r, z = ACTIVATIONS["sigmoid"]([xr + hr, xz + hz])
        return (1 - z) * np.tanh(xn + r * hn) + z * h

    return walk(step, x, offsets, weight_hh.shape[1], reverse)


def keras_activations(recurrent_activation="sigmoid", activation="tanh", **_):
    functions = ACTIVATIONS | dict.fromkeys([None, "linear"], ACTIVATIONS["identity"])
    functions["keras3_hard_sigmoid"] = lambda a: np.clip(a / 6 + 0.5, 0, 1)
    functions["keras2_hard_sigmoid"] = lambda a: np.clip(0.2 * a + 0.5, 0, 1)
    return functions[recurrent_activation], functions[activation]


def keras_lstm(x, offsets, kernel, recurrent, bias=0, **options):
    f, g = keras_activations(**options)

    def step(x, state):
        h, c = np.split(state, 2)
        entry, forget, candidate, output = np.split(x @ kernel + h @ recurrent + bias, 4)
        c = f(forget) * c + f(entry) * g(candidate)
        return np.concatenate([f(output) * g(c), c])

    hidden = len(recurrent)
    return walk(step, x, offsets, 2 * hidden, options.get("go_backwards"))[:, :hidden]


def keras_gru(x, offsets, kernel, recurrent, bias=0, **options):
    f, g = keras_activations(**options)
    reset_after = options.get("reset_after", np.ndim(bias) != 1)
    input_bias, recurrent_bias = bias if np.ndim(bias) == 2 else (bias, 0)

    def step(x, h):
        xz, xr, xn = np.split(x @ kernel + input_bias, 3)
        hz, hr, hn = np.split(h @ recurrent + recurrent_bias, 3)
        z, r = f(xz + hz), f(xr + hr)
        n = g(xn + (r * hn if reset_after else (r * h) @ recurrent[:, 2 * len(h) :]))
        return z * h + (1 - z) * n

    return walk(step, x, offsets, len(recurrent), options.get("go_backwards"))


def paddle_gru(x, offsets, weight, bias, fc_weight, fc_bias, **options):
    f = ACTIVATIONS[options.get("gate_activation", "sigmoid")]
    g, hidden = ACTIVATIONS[options.get("activation", "tanh")], len(weight)
    gates = weight.ravel()[: 2 * hidden**2].reshape(hidden, 2 * hidden)
    candidate = weight.ravel()[2 * hidden**2 :].reshape(hidden, hidden)

    def step(x, h):
        fed = sum((b.ravel() for b in (bias, fc_bias) if b is not None), x @ fc_weight)
        u, r = np.split(f(fed[: 2 * hidden] + h @ gates), 2)
        c = g(fed[2 * hidden :] + (r * h) @ candidate)
        return u * h + (1 - u) * c if options.get("origin_mode") else (1 - u) * h + u * c

    return walk(step, x, offsets, hidden, options.get("is_reverse"))

"""Pooling, softmax and a CRF in plain float64 NumPy, one sequence at a time."""

import itertools

import numpy as np
from scipy import special


def pieces(values, offsets):
    assert offsets[0] == 0 and offsets[-1] == len(values) and (np.diff(offsets) >= 0).all()
    return [values[first:stop] for first, stop in itertools.pairwise(offsets)]


def down_rows(numbers, like):
    return np.reshape(numbers, (len(like),) + (1,) * (like.ndim - 1))


def to_rows(pooled, offsets):
    return np.repeat(pooled, np.diff(offsets).astype(int), axis=0)


def pool(values, offsets, mode="sum", weights=None, index=None):
    rows = np.asarray(values if index is None else values[index.ravel()], float)
    rows = rows if weights is None else rows * down_rows(weights, rows)
    result = np.zeros((len(offsets) - 1, *rows.shape[1:]))
    for i, part in enumerate(pieces(rows, offsets)):
        result[i] = getattr(part, mode)(0) if len(part) else 0
    return result


def pool_grad(grad, values, offsets, mode="sum", weights=None, index=None):
    index = np.arange(len(values)) if index is None else index.ravel()
    rows = np.asarray(values[index], float)
    assert grad.shape == (len(offsets) - 1, *rows.shape[1:]) or not grad.size
    spread = to_rows(grad.reshape(len(grad), *rows.shape[1:]), offsets).astype(float)
    for part, target in zip(pieces(rows, offsets), pieces(spread, offsets), strict=True):
        if len(part) and mode == "mean":
            target /= len(part)
        elif len(part) and mode == "max":
            target[down_rows(np.arange(len(part)), part) != part.argmax(0)] = 0
    result = np.zeros(values.shape)
    np.add.at(result, index, spread if weights is None else spread * down_rows(weights, rows))
    if weights is None:
        return result, None
    return result, (spread * rows).sum(tuple(range(1, rows.ndim))).reshape(weights.shape)


def softmax(scores, offsets):
    result = np.array(scores, float)
    for part in pieces(result, offsets):
        if part.size:
            part[...] = special.softmax(part, 0)
    return result


def softmax_grad(grad, probs, offsets):
    assert grad.shape == probs.shape
    products = grad * probs.astype(float)
    return products - probs * to_rows(pool(products, offsets), offsets)


def crf_by_brute_force(emissions, offsets, tags, transitions, start, end, grad):
    """Every CRF result, from a list of all paths. Each sequence must have an allowed one."""
    emissions, transitions, start, end = (
        np.array(each, float) for each in (emissions, transitions, start, end)
    )
    count, sequences, tags = len(transitions), len(offsets) - 1, tags.ravel()
    grad = np.broadcast_to(np.ravel(grad), sequences)
    found = {"tags": np.zeros(len(emissions), int), "marginals": np.zeros_like(emissions)}
    found |= {"scores": np.zeros(sequences), "loss": np.zeros(sequences)}
    gradients = [np.zeros_like(each) for each in (emissions, transitions, start, end)]
    for i, rows in enumerate(pieces(np.arange(len(emissions)), offsets)):
        if not len(rows):
            continue
        # In this order, the first of several best paths is the one that ties must go to.
        paths = np.array(list(itertools.product(range(count), repeat=len(rows))))[:, ::-1]
        places = (rows, paths), (paths[:, :-1], paths[:, 1:]), paths[:, :1], paths[:, -1:]
        tables = emissions, transitions, start, end
        scores = sum(table[place].sum(1) for table, place in zip(tables, places, strict=True))
        true = (paths == tags[rows]).all(1)
        found["tags"][rows], found["scores"][i] = paths[scores.argmax()], scores.max()
        found["loss"][i] = -special.log_softmax(scores)[true].item()
        probs = special.softmax(scores)
        np.add.at(found["marginals"], places[0], probs[:, None])
        for gradient, place in zip(gradients, places, strict=True):
            np.add.at(gradient, place, grad[i] * (probs - true)[:, None])
    return found | {"gradients": gradients}

"""A random valid call of every public kernel, beside a reference that takes the same arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import seqkern as sk
from reference import layouts
from reference import recurrent as cell_reference
from reference import sequences as sequence_reference
from reference import trees as tree_reference
from reference.sequences import pieces
from support import FORMS, random_gru, random_layer, random_stack, random_state

# What an argument holds goes by its name. The others are real numbers.
INDICES = {"index", "ids", "labels", "table", "tags"}
BOUNDS = {"offsets", "lengths"}
COPIED = {"values"}
WRITTEN = {"out", "target"}


class Call(NamedTuple):
    function: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: dict[str, Any]
    tolerance: float | None = None


def layout_calls(rng, real, size):
    lengths = rng.integers(0, 5, size())
    offsets, row = np.cumsum([0, *lengths]), [size() for _ in range(rng.integers(3))]
    batch = {"values": real(offsets[-1], *row), "offsets": offsets}

    def join(parts, like):
        return np.concatenate([like[:0], *parts])

    def pad(values, offsets):
        parts = pieces(values, offsets)
        result = np.zeros((len(parts), max(map(len, parts), default=0), *values.shape[1:]))
        for line, part in zip(result, parts, strict=True):
            line[: len(part)] = part
        return result

    def unpad(values, lengths):
        assert len(values) == len(lengths) and all(0 <= n <= values.shape[1] for n in lengths)
        return values[np.arange(values.shape[1]) < lengths[:, None]], np.cumsum([0, *lengths])

    def time_major_rows(values, offsets):
        parts = sorted(pieces(np.arange(len(values)), offsets), key=len, reverse=True)
        return np.array([p[t] for t in range(len(values)) for p in parts if t < len(p)], int)

    return {
        "concat": Call(
            lambda values: sk.concat([values, values]),
            lambda values: (join([values] * 2, values), np.arange(3) * len(values)),
            {"values": batch["values"]},
        ),
        "split": Call(sk.split, pieces, batch),
        "offsets_from_lengths": Call(
            sk.offsets_from_lengths, lambda lengths: np.cumsum([0, *lengths]), {"lengths": lengths}
        ),
        "pad": Call(sk.pad, pad, batch),
        "unpad": Call(
            lambda values, lengths: sk.unpad(values, lengths),
            unpad,
            {"values": real(len(lengths), 5, *row), "lengths": lengths},
        ),
        "unpad with a mask": Call(
            lambda values, mask: sk.unpad(values, mask=mask),
            lambda values, mask: (values[mask == 1], np.cumsum([0, *(mask == 1).sum(1)])),
            {"values": real(len(lengths), 5, *row), "mask": (real(len(lengths), 5) > 0) * 1.0},
        ),
        "sequence_reverse": Call(
            lambda values, offsets, out: sk.sequence_reverse(values, offsets, out=out),
            lambda values, offsets, out: join([p[::-1] for p in pieces(values, offsets)], values),
            batch | {"out": real(offsets[-1], *row)},
        ),
        "to_time_major": Call(
            lambda values, offsets: sk.to_time_major(values, offsets).values,
            lambda values, offsets: values[time_major_rows(values, offsets)],
            batch,
        ),
        "from_time_major": Call(
            sk.from_time_major,
            lambda values, offsets: values[np.argsort(time_major_rows(values, offsets))],
            batch,
        ),
    }


def indexing_calls(rng, real, size):
    shape, axis, count = (size(1), size(1), size()), int(rng.integers(2)), size()
    index = rng.integers(-shape[axis], shape[axis], count)
    pairs = rng.integers(0, shape[:2], (count, 2))
    picked = np.take(np.empty(shape), index, axis).shape

    def added(target, where, updates):
        result = np.array(target, float)
        assert result[where].shape == updates.shape or not updates.size
        np.add.at(result, where, updates.reshape(result[where].shape))
        return result

    def along(index):
        return (*[slice(None)] * axis, index.ravel())

    def sparse_sums(grad, index):
        rows = np.unique(index % shape[0])
        return rows, added(np.zeros(shape), index.ravel(), grad)[rows]

    def leading(array, index):
        whole = np.broadcast_to(0, index.shape[:-1])
        return array[None], (whole, *np.moveaxis(index, -1, 0))

    return {
        "gather": Call(
            lambda values, index, out: sk.gather(values, index, axis, out=out),
            lambda values, index, out: values[along(index)],
            {"values": real(*shape), "index": index, "out": real(*picked)},
        ),
        "gather_nd": Call(
            lambda values, index: sk.gather_nd(values, index),
            lambda values, index: np.ndarray.__getitem__(*leading(values, index)),
            {"values": real(*shape), "index": pairs},
        ),
        "gather_grad": Call(
            lambda grad, index: sk.gather_grad(grad, index, shape, axis),
            lambda grad, index: added(np.zeros(shape), along(index), grad),
            {"grad": real(*picked), "index": index},
        ),
        "sparse gather_grad": Call(
            lambda grad, index: sk.gather_grad(grad, index, shape, sparse=True),
            sparse_sums,
            {"grad": real(count, *shape[1:]), "index": pairs[:, 0] - shape[0] * axis},
        ),
        "gather_nd_grad": Call(
            lambda grad, index: sk.gather_nd_grad(grad, index, shape),
            lambda grad, index: added(*leading(np.zeros(shape), index), grad)[0],
            {"grad": real(count, shape[2]), "index": pairs},
        ),
        "scatter_add": Call(
            lambda target, index, updates: sk.scatter_add(target, index, updates, axis),
            lambda target, index, updates: added(target, along(index), updates),
            {"target": real(*shape), "index": index, "updates": real(*picked)},
        ),
    }


def gru_calls(rng, real, size):
    dtype, precision = real().dtype, str(rng.choice(["full", "int16", "int8"]))
    # The wide sizes are those at which integers and BLAS take over.
    inputs, hidden = (int(rng.choice([size(least), 65])) for least in (0, 1))
    lengths = rng.integers(0, 4, size())
    offsets, count = np.cumsum([0, *lengths]), len(lengths)
    exact = random_gru(rng, inputs, hidden, dtype, reset_after=bool(rng.integers(2)))
    gru = exact.with_precision(precision)
    stack = random_stack(rng, ["both", "reverse"], inputs, hidden, dtype).with_precision(precision)
    tolerance = {"full": None, "int16": 2e-3, "int8": 0.2}[precision]
    embedding, x, h0 = real(7, inputs), real(offsets[-1], inputs), real(count, hidden)

    def run(model, x, offsets, h0=None):
        pieces(x, offsets)
        return cell_reference.run(model, x, offsets, h0 if h0 is None or h0.size else None)

    def step(x, h, out):
        rows = np.atleast_2d(x)
        return run(gru, rows, np.arange(len(rows) + 1), h)[1].reshape(out.shape)

    def directional(x, offsets, h0, grad_y, grad_h):
        """The derivative as x, h0 and all the weights grow in proportion."""
        totals = []
        for factor in (1 + 1e-6, 1 - 1e-6):
            model = exact.with_weights(*(w.astype(float) * factor for w in exact.weights))
            y, h = run(model, x.astype(float) * factor, offsets, h0.astype(float) * factor)
            totals.append(np.vdot(y, grad_y) + np.vdot(h, grad_h))
        return np.array((totals[0] - totals[1]) / 2e-6)

    def vjp(x, offsets, h0, grad_y, grad_h):
        gradients = exact.vjp(x, offsets, h0).backward(grad_y, grad_h)
        pairs = zip(gradients, (x, h0, *exact.weights), strict=True)
        return np.array(sum(np.vdot(g, np.asarray(a, float)) for g, a in pairs))

    def paddle_gru(weight, bias):
        size = len(weight)
        swap = np.arange(3 * size).reshape(3, -1)[[1, 0, 2]].ravel()
        gates, candidate = np.split(weight.ravel(), [2 * size * size])
        recurrent = np.vstack([gates.reshape(size, -1).T, candidate.reshape(size, -1).T])
        weights = np.eye(3 * size)[swap], recurrent[swap], bias.ravel()[swap]
        return sk.GRU(*weights, reset_after=False, update_keeps_state=False)

    def grnn(wi, wh):
        return sk.GRU(*(np.vstack(w[[1, 2, 0]]) for w in (wi, wh)))

    batch, scale = {"x": x, "offsets": offsets}, dtype.type(1 / 16)
    paddle = {"weight": real(hidden, 3 * hidden) * scale, "bias": real(3 * hidden)}
    y = np.zeros((len(x), hidden), gru.dtype)
    return {
        "GRU": Call(
            lambda w, u, b: sk.GRU(w, u, b, precision=precision)(x, offsets),
            lambda w, u, b: run(sk.GRU(w, u, b), x, offsets),
            dict(zip("wub", map(np.copy, exact.weights), strict=False)),
            tolerance,
        ),
        "gru": Call(
            gru,
            lambda out, **given: run(gru, **given),
            batch | {"h0": h0, "out": y},
            tolerance,
        ),
        "step": Call(
            gru.step,
            step,
            {"x": real(count, inputs), "h": h0, "out": h0.astype(gru.dtype)},
            tolerance,
        ),
        "stack.final_state": Call(
            stack.final_state,
            lambda **given: run(stack, **given)[1],
            batch | {"h0": real(3, count, hidden)},
            tolerance,
        ),
        "with_embedding": Call(
            lambda rows, ids, offsets: stack.with_embedding(rows)(ids, offsets),
            lambda rows, ids, offsets: run(stack, rows[ids], offsets),
            {"rows": embedding, "ids": rng.integers(0, 7, len(x)), "offsets": offsets},
            tolerance,
        ),
        "gru.vjp": Call(
            vjp,
            directional,
            batch | {"h0": h0, "grad_y": real(*y.shape), "grad_h": real(count, hidden)},
            1e-3 if dtype == np.float32 else 1e-6,
        ),
        "search_grnn": Call(
            sk.search_grnn,
            lambda x, offsets, wi, wh: run(grnn(wi, wh), x, offsets)[0],
            batch | {"wi": real(3, hidden, inputs) * scale, "wh": real(3, hidden, hidden) * scale},
        ),
        "dynamic_gru": Call(
            sk.dynamic_gru,
            lambda input, offsets, h0, **given: run(paddle_gru(**given), input, offsets, h0)[0],
            paddle | {"input": real(len(x), 3 * hidden), "offsets": offsets, "h0": h0},
        ),
        "gru_unit": Call(
            lambda **given: sk.gru_unit(**given).hidden,
            lambda input, hidden_prev, **given: run(
                paddle_gru(**given), input, np.arange(len(input) + 1), hidden_prev
            )[0],
            paddle | {"input": real(count, 3 * hidden), "hidden_prev": h0},
        ),
    }


def lstm_and_dense_calls(rng, real, size):
    dtype, precision = real().dtype, str(rng.choice(["full", "int16", "int8"]))
    inputs, hidden = (int(rng.choice([size(least), 97])) for least in (0, 1))
    offsets = np.cumsum([0, *rng.integers(0, 4, size())])
    exact = random_layer(rng, rng.choice(FORMS[2:]), inputs, hidden, dtype)
    lstm, x = exact.with_precision(precision), real(offsets[-1], inputs)
    h, c = random_state(rng, lstm, len(offsets) - 1)
    tolerance = {"full": None, "int16": 2e-3, "int8": 0.2}[precision]
    weights = {name: w.copy() for name, w in exact.weights._asdict().items() if w is not None}
    weight, bias = real(hidden, inputs) / 4, real(hidden)
    dense = sk.Dense(weight, bias, activation="tanh")

    def run(model, x, offsets, *state):
        pieces(x, offsets)
        return cell_reference.run(model, x, offsets, tuple(each for each in state if each.size))

    def streams(x, index, target):
        states = np.zeros((len(target), lstm.output_size)), target.astype(float)
        for row, stream in zip(x, index, strict=True):
            after = run(lstm, row[None], np.arange(2), *(each[stream] for each in states))[1]
            states[0][stream], states[1][stream] = (each[0] for each in after)
        return states[1]

    def dense_vjp(x, grad):
        assert x.shape[:-1] == grad.shape[:-1]
        grad = grad * (1 - np.tanh(x @ weight.T.astype(float) + bias) ** 2)
        rows = grad.reshape(-1, hidden)
        return grad @ weight, rows.T @ x.reshape(len(rows), inputs), rows.sum(0)

    return {
        "LSTM": Call(
            lambda **given: sk.LSTM(**given, precision=precision)(x, offsets),
            lambda **given: run(sk.LSTM(**given), x, offsets),
            weights,
            tolerance,
        ),
        "lstm": Call(
            lambda x, offsets, h, c, out: lstm(x, offsets, (h, c), out=out),
            lambda x, offsets, h, c, out: run(lstm, x, offsets, h, c),
            {"x": x, "offsets": offsets, "h": h, "c": c, "out": lstm(x).y},
            tolerance,
        ),
        "step_streams": Call(
            lambda x, index, target: lstm.step_streams(
                x, (np.zeros((6, lstm.output_size), lstm.dtype), target), index
            ),
            streams,
            {"x": x, "index": rng.integers(0, 6, len(x)), "target": random_state(rng, lstm, 6)[1]},
            tolerance,
        ),
        "Dense": Call(
            lambda weight, bias, x: sk.Dense(weight, bias, precision=precision)(x),
            lambda weight, bias, x: x @ weight.T.astype(float) + bias,
            {"weight": weight, "bias": bias, "x": x},
            tolerance,
        ),
        "dense": Call(
            dense,
            lambda x, out: np.tanh(x @ weight.T.astype(float) + bias),
            {"x": x, "out": dense(x)},
        ),
        "dense.vjp": Call(
            lambda x, grad: dense.vjp(x).backward(grad),
            dense_vjp,
            {"x": x, "grad": real(len(x), hidden)},
        ),
    }


def tree_calls(rng, real, size):
    classes, count, width = size(2), size(), size()
    tree = rng.choice([sk.CodeTree.balanced(classes), sk.CodeTree.huffman(rng.random(classes))])
    labels = rng.integers(0, classes, count)
    paths = tree.paths(labels)
    x, weight, bias = real(count, width), real(classes - 1, width), real(classes - 1)
    model, tmat = {"x": x, "weight": weight, "bias": bias}, real(count, paths.width)
    pairs = tree_reference.as_pairs(paths)
    entries = [(i, j, *pair) for i, path in enumerate(pairs) for j, pair in enumerate(path)]
    touched = sorted({node for _, _, node, _ in entries})

    def best_of_the_rest(labels, offsets):
        rows = zip(scores(**model), pieces(labels, offsets), strict=True)
        return np.array([np.delete(row, seen).max(initial=-np.inf) for row, seen in rows])

    def scores(x, weight, bias):
        return tree_reference.log_probs(x.reshape(len(x), weight.shape[1]), tree, weight, bias)

    def vjp(x, weight, bias, grad):
        loss, backward = sk.hsoftmax.vjp(x, paths, weight, bias)
        grad_x, grad_weight, grad_bias = backward(grad)
        return loss, grad_x, grad_weight, grad_bias.ravel()

    def dense_vjp(x, weight, bias, grad):
        grad = np.broadcast_to(grad.ravel(), count)
        return tree_reference.loss_and_gradients(x, paths, weight, bias, grad)

    def sparse_vjp(x, weight, bias, grad):
        gradients = sk.hsoftmax.vjp(x, paths, weight, bias).backward(grad, sparse=True)
        return gradients.weight.values, gradients.bias.values.ravel()

    def in_place(function, formula, target, **inputs):
        def reference(target, **inputs):
            result = target.astype(float)
            for entry in entries:
                where, amount = formula(*entry, **inputs)
                result[where] += amount
            return result

        return Call(
            lambda target, **inputs: function(target, paths, **inputs),
            reference,
            {"target": target.copy(), **inputs},
        )

    def bit_sums(tmat):
        terms = [[tmat[i, j] * bit for j, (_, bit) in enumerate(p)] for i, p in enumerate(pairs)]
        return np.array([sum(each) for each in terms], float)

    bitcode = sk.bitcode
    return {
        "Paths": Call(
            lambda table, code: sk.Paths(table, code).lengths,
            lambda table, code: np.cumprod(table >= 0, axis=-1).sum(-1),
            {"table": paths.path_table.copy(), "code": paths.path_code.copy()},
        ),
        "huffman": Call(
            lambda counts: np.array(
                sk.CodeTree.huffman(counts).paths(range(len(counts))).lengths
                @ np.asarray(counts, float)
            ),
            lambda counts: tree_reference.huffman_cost(counts.tolist()),
            {"counts": abs(bias)},
        ),
        "loss": Call(
            lambda labels, x, **given: sk.hsoftmax.loss(x, tree.paths(labels), **given),
            lambda labels, **given: -scores(**given)[np.arange(labels.size), labels.ravel()],
            model | {"labels": labels},
        ),
        "hsoftmax.vjp": Call(vjp, dense_vjp, model | {"grad": real(count)}),
        "sparse hsoftmax.vjp": Call(
            sparse_vjp,
            lambda **given: [each[touched] for each in dense_vjp(**given)[2:]],
            model | {"grad": real(count)},
        ),
        "log_probs_grad": Call(
            lambda **given: sk.hsoftmax.log_probs_grad(tree=tree, **given),
            lambda **given: tree_reference.log_probs_gradients(tree=tree, **given),
            model | {"grad": real(count, classes)},
        ),
        "topk with exclude": Call(
            lambda labels, offsets: sk.hsoftmax.topk(
                x, tree, weight, bias, exclude=(labels, offsets)
            ).log_probs[:, 0],
            best_of_the_rest,
            {"labels": labels, "offsets": np.arange(count + 1)},
        ),
        "log_probs": Call(lambda **given: sk.hsoftmax.log_probs(tree=tree, **given), scores, model),
        "topk": Call(
            lambda **given: sk.hsoftmax.topk(tree=tree, k=2, **given).log_probs,
            lambda **given: -np.sort(-scores(**given))[:, :2],
            model,
        ),
        "sample": Call(
            lambda **given: np.isin(sk.hsoftmax.sample(tree=tree, **given), range(classes)),
            lambda **given: np.ones(len(scores(**given))),
            model,
        ),
        "add": in_place(bitcode.add, lambda i, j, n, _, vec: ((i, j), vec.flat[n]), tmat, vec=bias),
        "sub": in_place(bitcode.sub, lambda i, j, _, bit: ((i, j), -bit), tmat),
        "add_grad": in_place(
            bitcode.add_grad, lambda i, j, n, _, tmat: (n, tmat[i, j]), bias, tmat=tmat
        ),
        "mul": in_place(
            bitcode.mul,
            lambda i, j, n, _, weight, x: ((i, j), weight[n].astype(float) @ x[i]),
            tmat,
            weight=weight,
            x=x,
        ),
        "mul_grad_weight": in_place(
            bitcode.mul_grad_weight,
            lambda i, j, n, _, tmat, x: (n, float(tmat[i, j]) * x[i].astype(float)),
            weight,
            tmat=tmat,
            x=x,
        ),
        "sparse mul_grad_weight": in_place(
            lambda target, paths, **given: bitcode.mul_grad_weight(
                sk.SparseRows(touched, target), paths, **given
            ),
            lambda i, j, n, _, tmat, x: (touched.index(n), float(tmat[i, j]) * x[i].astype(float)),
            weight[touched],
            tmat=tmat,
            x=x,
        ),
        "mul_grad_error": in_place(
            bitcode.mul_grad_error,
            lambda i, j, n, _, tmat, weight: (i, float(tmat[i, j]) * weight[n].astype(float)),
            x,
            tmat=tmat,
            weight=weight,
        ),
        "sum": Call(lambda tmat: bitcode.sum(tmat, paths), bit_sums, {"tmat": tmat}),
    }


def pooling_calls(rng, real, size):
    offsets, row = np.cumsum([0, *rng.integers(0, 5, size())]), [size()] * rng.integers(3)
    mode, rows = str(rng.choice(["sum", "mean", "max"])), offsets[-1]
    batch, grad = {"x": real(rows, *row), "offsets": offsets}, real(len(offsets) - 1, *row)
    bag = batch | {"x": real(6, *row), "index": rng.integers(0, 6, rows), "weights": real(rows)}

    def both(function, reference, arguments, count=None, **options):
        """Our `values` would be an array that is only copied."""
        return Call(
            lambda x, **given: function(values=x, **given, **options)[:count],
            lambda x, **given: reference(values=x, **given, **options)[:count],
            arguments,
        )

    pool = partial(both, sk.sequence_pool, sequence_reference.pool)
    pool_grad = partial(both, sk.sequence_pool_grad, sequence_reference.pool_grad)
    return {
        "sequence_pool": pool(batch, mode=mode),
        "bag": pool(bag),
        "sequence_pool_grad": pool_grad(batch | {"grad": grad}, 1, mode=mode),
        "bag's gradients": pool_grad(bag | {"grad": grad}),
        "sequence_softmax": Call(
            sk.sequence_softmax,
            sequence_reference.softmax,
            {"scores": batch["x"], "offsets": offsets},
        ),
        "sequence_softmax_grad": Call(
            sk.sequence_softmax_grad,
            sequence_reference.softmax_grad,
            {"grad": real(rows, *row), "probs": batch["x"], "offsets": offsets},
        ),
    }


def crf_calls(rng, real, size):
    count, offsets = int(rng.integers(1, 4)), np.cumsum([0, *rng.integers(0, 4, size() % 6)])
    model = {"emissions": real(offsets[-1], count), "offsets": offsets}
    model |= {"transitions": real(count, count), "start": real(count), "end": real(count)}
    labelled = model | {"tags": rng.integers(0, count, offsets[-1])}

    def brute_force(*names):
        def reference(**given):
            defaults = {"tags": np.zeros(len(given["emissions"]), int), "grad": 1}
            found = sequence_reference.crf_by_brute_force(**defaults | given)
            return [found[name] for name in names] if names[1:] else found[names[0]]

        return reference

    return {
        "decode": Call(sk.crf.decode, brute_force("tags", "scores"), model),
        "marginals": Call(sk.crf.marginals, brute_force("marginals"), model),
        "crf.loss": Call(sk.crf.loss, brute_force("loss"), labelled),
        "crf.vjp": Call(
            lambda grad, **given: sk.crf.vjp(**given).backward(grad),
            brute_force("gradients"),
            labelled | {"grad": real(len(offsets) - 1)},
        ),
    }


def optimizer_calls(rng, real, size):
    shape, count = (size(1), size()), size()

    def first_adam_step(target, grad):
        assert grad.shape == target.shape
        return target - 0.1 * grad / (abs(grad) + 0.5)

    def descent(target, ids, updates):
        result = target.astype(float)
        np.subtract.at(result, ids.ravel(), updates)
        return result

    return {
        "Adam": Call(
            lambda target, grad: sk.optim.Adam([target], 0.1, eps=0.5).step([grad]),
            first_adam_step,
            {"target": real(*shape), "grad": real(*shape)},
        ),
        "sparse SGD": Call(
            lambda target, ids, updates: sk.optim.SGD([target], 1).step(
                [sk.SparseRows(ids, updates)]
            ),
            descent,
            {
                "target": real(*shape),
                "ids": rng.integers(0, shape[0], count),
                "updates": real(count, shape[1]),
            },
        ),
    }


def convert_calls(rng, real, size):
    inputs, hidden, convert = size(1), size(1), sk.convert
    batch = real(4, inputs), [0, 3, 4]

    def arrays(**shapes):
        return {name: real(*shape) / 4 for name, shape in shapes.items()}

    gates, biases = 3 * hidden, [(3 * hidden,), (2, 3 * hidden)]
    return {
        "from_torch": Call(
            lambda **given: convert.from_torch(given)(*batch).y,
            lambda **given: layouts.torch_gru(*batch, **given),
            arrays(
                weight_ih=(gates, inputs),
                weight_hh=(gates, hidden),
                bias_ih=(gates,),
                bias_hh=(gates,),
            ),
        ),
        "from_keras": Call(
            lambda **given: (
                convert.from_keras([*given.values()], recurrent_activation="sigmoid")(*batch).y
            ),
            lambda **given: layouts.keras_gru(*batch, **given),
            arrays(kernel=(inputs, gates), recurrent=(hidden, gates), bias=biases[rng.integers(2)]),
        ),
        "from_paddle_state": Call(
            lambda **given: convert.from_paddle_state(given)(*batch).y,
            lambda **given: layouts.torch_gru(*batch, **given),
            arrays(
                weight_ih=(gates, inputs),
                weight_hh=(gates, hidden),
                bias_ih=(gates,),
                bias_hh=(gates,),
            ),
        ),
        "from_paddle": Call(
            lambda **given: convert.from_paddle(**given)(*batch).y,
            lambda **given: layouts.paddle_gru(*batch, **given),
            arrays(
                weight=(hidden, gates), bias=(1, gates), fc_weight=(inputs, gates), fc_bias=(gates,)
            ),
        ),
    }


def calls_of(family, rng):
    dtype = rng.choice([np.float32, np.float64])
    return family(
        rng,
        lambda *shape: np.asarray(rng.uniform(-1, 1, shape), dtype),
        lambda least=0: int(rng.choice([least, least + 1, least + 2, 5, 9, 17])),
    )


FAMILIES = [
    layout_calls,
    indexing_calls,
    gru_calls,
    lstm_and_dense_calls,
    tree_calls,
    pooling_calls,
    crf_calls,
    optimizer_calls,
    convert_calls,
]

"""Sparse gradients, for any list of rows.

test_faults_arguments.py varies the shapes, types and strides of the other arrays.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from reference import trees as reference
from support import assert_close, assert_same, disguises, floats, seeds

# Far-apart rows take another route to their sorted order than close ones.
row_counts = st.sampled_from([1, 2, 9, 300, 10**5])
tables = st.tuples(st.integers(0, 40), st.integers(0, 4))


def random_paths(rng, rows, shape):
    """Paths that repeat nodes, within a sample too, and may be empty."""
    table = rng.choice([-1, *rng.integers(0, rows, 8)], shape)
    return sk.Paths(table, rng.integers(0, 2, shape))


@given(seeds, row_counts | st.sampled_from([2**31, 2**32 + 1, 2**56]), floats, st.data())
def test_gather_grad_sums_each_row_or_refuses_the_index(rng, rows, dtype, data):
    edges = st.sampled_from([-rows - 1, -rows, -1, 0, rows - 1, rows])
    index = rng.choice(rng.integers(-rows, rows, 20), data.draw(st.integers(0, 200))).tolist()
    index += data.draw(st.lists(edges, max_size=2))
    row_shape = data.draw(st.sampled_from([(), (0,), (3,), (2, 2)]))
    grad = rng.standard_normal((len(index), *row_shape)).astype(dtype)
    if not all(-rows <= i < rows for i in index):
        with pytest.raises(IndexError, match=r"index\[\d+\]"):
            sk.gather_grad(grad, index, (rows, *row_shape), sparse=True)
        return
    sums = {}
    for i, row in zip(index, grad, strict=True):
        sums[i % rows] = sums.get(i % rows, dtype(0)) + row
    got = sk.gather_grad(grad, index, (rows, *row_shape), sparse=True)
    assert_same(got.rows, np.int64(sorted(sums)))
    assert_same(got.values, dtype([sums[i] for i in sorted(sums)]).reshape(len(sums), *row_shape))


@given(seeds, row_counts, tables, floats, st.sampled_from([None, (), (1,)]))
def test_softmax_gradients_list_exactly_the_touched_nodes(rng, rows, shape, dtype, bias_tail):
    paths, x, grad = random_paths(rng, rows, shape), rng.random((shape[0], 2)), rng.random(shape[0])
    weight = rng.random((rows, 2), dtype)
    bias = None if bias_tail is None else rng.random((rows, *bias_tail))
    touched = np.int64(sorted({node for path in reference.as_pairs(paths) for node, _ in path}))
    _, grad_x, grad_weight, grad_bias = reference.loss_and_gradients(x, paths, weight, bias, grad)
    got = sk.hsoftmax.vjp(x, paths, weight, bias).backward(grad, sparse=True)
    assert_close(got.x, grad_x)
    assert_same(got.weight.rows, touched)
    assert_close(got.weight.values, grad_weight[touched])
    if bias is None:
        assert got.bias is None
    else:
        assert_same(got.bias.rows, touched)
        assert_close(got.bias.values, grad_bias[touched].reshape(len(touched), *bias_tail))


@given(seeds, row_counts, tables, floats, st.data())
def test_mul_grad_weight_needs_sorted_rows_that_list_every_node(rng, nodes, shape, dtype, data):
    paths, tmat, x = random_paths(rng, nodes, shape), rng.random(shape), rng.random((shape[0], 2))
    entries = [
        (i, j, n) for i, p in enumerate(reference.as_pairs(paths)) for j, (n, _) in enumerate(p)
    ]
    touched = {node for *_, node in entries}
    rows = sorted(touched | set(rng.integers(0, nodes + 3, 2).tolist()))
    place, removed = data.draw(st.integers(0, len(rows))), data.draw(st.integers(0, 1))
    others = st.sampled_from([*rows, -1, nodes + 3, 2**40])
    rows[place : place + removed] = data.draw(st.lists(others, max_size=1))
    values = rng.random((len(rows) + data.draw(st.sampled_from([0] * 7 + [1])), 2), dtype)
    expected, held = values.astype(float), np.int64(rows)
    held = data.draw(st.sampled_from([rows, *disguises(held).values()])) if rows else held

    def call():
        sk.bitcode.mul_grad_weight(sk.SparseRows(held, values), paths, tmat, x)

    in_order = rows == sorted(set(rows)) and -1 not in rows
    if in_order and len(rows) == len(values) and touched <= set(rows):
        for i, j, node in entries:
            expected[rows.index(node)] += tmat[i, j] * x[i]
        call()
        assert_close(values, expected)
    else:
        with pytest.raises((ValueError, IndexError), match=r"weight\.rows"):
            call()
        assert_same(values, expected.astype(dtype))

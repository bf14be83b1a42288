import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from seqkern._base.parallel import take_counts
from support import assert_close, assert_same, floats, optional, seeds, widths

KINDS = {
    "SGD": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "Adagrad": ("Adagrad", {"initial_accumulator_value": 0.1, "eps": 1e-3}),
    "Adam": ("Adam", {"betas": (0.8, 0.95), "eps": 1e-2}),
}
DECAYING = {
    f"{kind}, decayed": (name, own | {"weight_decay": 0.3}) for kind, (name, own) in KINDS.items()
} | {"AdamW": ("Adam", {"weight_decay": 0.3, "decoupled_weight_decay": True})}
each_kind = pytest.mark.parametrize("kind", [*KINDS, "AdamW"])


def build(kind, params, module=sk.optim):
    name, options = (KINDS | DECAYING)[kind]
    return getattr(module, name)(params, 0.1, **options)


def sparse_gradient(rng, param, count):
    values = rng.normal(size=(count, *param.shape[1:])).astype(param.dtype)
    return sk.SparseRows(rng.integers(0, len(param), count), values)


def as_dense(grad, param):
    if isinstance(grad, sk.SparseRows):
        return sk.gather_grad(grad.values, grad.rows, param.shape)
    return grad


def snapshot(optimizer):
    return pickle.dumps(optimizer)


@given(
    seeds, st.sampled_from([*KINDS, *DECAYING]), widths, floats, st.sampled_from([None, 0.5, 1e3])
)
def test_dense_steps_match_pytorch(rng, kind, width, dtype, max_norm):
    torch = optional("torch")
    params = [np.array(rng.normal(size=s), dtype) for s in [(width, 90), (width,), (), (0, 3)]]
    theirs = [torch.tensor(param, dtype=torch.float64) for param in params]
    ours, peer = build(kind, params), build(kind, theirs, torch.optim)
    for step in range(4):
        grads = [np.array(rng.normal(size=param.shape), dtype) for param in params]
        grads[step % 3] = None
        for tensor, grad in zip(theirs, grads, strict=True):
            tensor.grad = None if grad is None else torch.tensor(grad, dtype=torch.float64)
        ours.lr = peer.param_groups[0]["lr"] = 0.1 / (1 + step)
        norm = torch.nn.utils.clip_grad_norm_(theirs, max_norm or np.inf)
        peer.step()
        assert ours.step(grads, max_norm=max_norm) == pytest.approx(norm.item(), 1e-6)
    for param, tensor in zip(params, theirs, strict=True):
        assert_close(param, tensor)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@given(seeds, st.sampled_from(list(KINDS)), widths, floats, st.sampled_from([None, 0.5]))
def test_sparse_steps_match_pytorch(rng, kind, width, dtype, max_norm):
    torch = optional("torch")
    table = rng.normal(size=(40, width)).astype(dtype)
    theirs, ours = torch.tensor(table, dtype=torch.float64), build(kind, [table])
    if kind == "Adam":
        peer = torch.optim.SparseAdam([theirs], 0.1, **KINDS[kind][1])
    else:
        peer = build(kind, [theirs], torch.optim)
    for count in (30, 1, 7, 30):
        grad = sparse_gradient(rng, table, count)
        if count == 7:
            grad = sk.gather_grad(grad.values, grad.rows, table.shape, sparse=True)
        norm = np.linalg.norm(as_dense(grad, table))
        values = grad.values.astype(float) * min(1, (max_norm or np.inf) / (float(norm) + 1e-6))
        theirs.grad = torch.sparse_coo_tensor(grad.rows[None], values, table.shape)
        peer.step()
        assert ours.step([grad], max_norm=max_norm) == pytest.approx(norm, 1e-6)
    assert_close(table, theirs)


@pytest.mark.parametrize("kind", DECAYING)
def test_a_sparse_step_decays_the_rows_that_it_touches(rng, kind):
    table, grad = rng.normal(size=(5, 20)), sk.SparseRows([3, 1, 3], rng.normal(size=(3, 20)))
    before, dense = table.copy(), table.copy()
    build(kind, [table]).step([grad])
    build(kind, [dense]).step([as_dense(grad, dense)])
    touched = np.isin(range(5), range(5) if "momentum" in kind else grad.rows)
    if kind == "Adam, decayed":  # SparseAdam adds eps before it corrects the bias
        total = as_dense(grad, dense) + 0.3 * before
        dense = before - 0.1 * total / (abs(total) + 1e-2 / np.sqrt(0.05))
    np.testing.assert_allclose(table[touched], dense[touched], atol=1e-5)
    assert_same(table[~touched], before[~touched])


@each_kind
def test_a_state_or_pickle_from_before_weight_decay_opens(kind):
    old, new = build(kind, [np.ones(3)]), build(kind, [np.ones(3)])
    old.step([np.ones(3)])
    stored = old.__getstate__()
    for key in "state", "settings":
        stored[key] = {name: value for name, value in stored[key].items() if "decay" not in name}
    new.state, unpickled = stored["state"], object.__new__(type(old))
    unpickled.__setstate__(stored)
    assert (new.state["weight_decay"], unpickled.state["weight_decay"]) == (0.3 * ("W" in kind), 0)
    assert new.state["steps"] == unpickled.state["steps"] == 1


def train(optimizer, steps):
    for step in steps:
        rng, (dense, table, bias) = np.random.default_rng(step), optimizer.params
        grads = [rng.normal(size=dense.shape), sparse_gradient(rng, table, 3000), bias * 2]
        optimizer.step(grads, max_norm=100)
        optimizer.lr *= 0.9


def new_params():
    return [np.ones((300, 301), np.float32), np.ones((5000, 33), np.float32), np.ones(5)]


@each_kind
def test_resuming_from_a_file_gives_the_same_bits_at_any_thread_count(kind, tmp_path):
    sk.set_num_threads(1)
    straight, first = build(kind, new_params()), build(kind, new_params())
    train(straight, range(4))
    sk.set_num_threads(3)
    take_counts()
    train(first, range(2))
    assert take_counts()["teams"]
    state, twin = first.state, copy.deepcopy(first)
    sk.save(tmp_path / "run.npz", {"params": list(first.params), "optimizer": state})
    saved = sk.load(tmp_path / "run.npz")
    resumed = type(first)(saved["params"], lr=5)
    resumed.state = saved["optimizer"]
    for optimizer in (resumed, twin, first):
        train(optimizer, range(2, 4))
        np.testing.assert_equal(optimizer.state, straight.state)
        for got, expected in zip(optimizer.params, straight.params, strict=True):
            assert_same(got, expected)
    np.testing.assert_equal(state, saved["optimizer"])  # a copy, which training leaves alone


GOOD = np.ones((4, 2))


@each_kind
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ([[0, 0]] * 3 + [[0, np.nan]], ValueError, r"grads\[1\]\[3, 1\] = nan is not finite"),
        (-np.inf * GOOD, ValueError, "-inf is not finite"),
        (1e300 * GOOD, ValueError, "not finite as float32"),
        (GOOD.T, ValueError, r"grads\[1\] must have shape \(4, 2\)"),
        (GOOD[0], ValueError, "must have shape"),
        (GOOD + 1j, TypeError, "real numbers"),
        (sk.SparseRows([1, 1], [[1, 2], [np.inf, 0]]), ValueError, r"values\[1, 0\] = inf"),
        (sk.SparseRows([1, 1], np.full((2, 2), 3e38)), ValueError, "too large"),
        (sk.SparseRows([1, 4], GOOD[:2]), IndexError, r"grads\[1\].rows\[1\] = 4"),
        (sk.SparseRows([-1], GOOD[:1]), IndexError, "-1"),
        (sk.SparseRows([1], GOOD[:2]), ValueError, r"values must have shape \(1, 2\)"),
    ],
)
def test_a_bad_gradient_changes_nothing(kind, bad, error, message):
    optimizer = build(kind, [np.ones(3), np.ones((4, 2), np.float32)])
    before = snapshot(optimizer)
    with pytest.raises(error, match=message):
        optimizer.step([np.ones(3), bad], max_norm=1)
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("place", [0, 63, 8191, 8192, 99_999])
def test_a_nan_is_found_anywhere(place):
    grad = np.ones(100_000, np.float32)
    grad[place] = np.nan
    with pytest.raises(ValueError, match=rf"\[{place}\] = nan"):
        sk.optim.SGD([np.zeros_like(grad)], 1).step([grad])


@pytest.mark.parametrize("size", [np.float32(1e30), np.float32(3e38), 1e200])
def test_a_gradient_whose_square_overflows_is_clipped(size):
    param = np.zeros(100, np.result_type(size))
    norm = sk.optim.SGD([param], 1).step([np.full(100, size)], max_norm=10)
    assert norm == pytest.approx(10 * float(size))
    assert_close(param, np.full(100, -1.0))


@pytest.mark.parametrize("kind", KINDS)
def test_zero_and_empty_gradients_move_nothing(kind):
    params = [np.ones((3, 2), np.float32), np.ones((3, 2)), np.ones((3, 0))]
    grads = [np.zeros((3, 2)), sk.SparseRows([], []), sk.SparseRows([1], np.ones((1, 0)))]
    assert build(kind, params).step(grads, max_norm=1) == 0
    assert sk.optim.Adam(params, 1, eps=1e-60).step(grads) == 0
    assert (params[0] == 1).all() and (params[1] == 1).all()


def test_mistakes_are_named():
    w = np.ones((2, 2))
    adam, frozen = sk.optim.Adam([w], 0.1), np.broadcast_to(w, w.shape)
    for call, error, message in [
        (lambda: sk.optim.SGD(w, 1), TypeError, "params must be a list"),
        (lambda: sk.optim.SGD([], 1), ValueError, "empty"),
        (lambda: sk.optim.SGD([w, w[1]], 1), ValueError, r"params\[1\] overlaps params\[0\]"),
        (lambda: sk.optim.SGD([frozen], 1), ValueError, r"params\[0\] is read-only"),
        (lambda: sk.optim.SGD([w.astype(int)], 1), TypeError, "float32 or float64"),
        (lambda: sk.optim.SGD([w], np.nan), ValueError, "lr must be"),
        (lambda: sk.optim.Adam([w], 1, (0.9, 1)), ValueError, r"beta2 must be in \[0, 1\)"),
        (lambda: sk.optim.Adam([w], 1, 0.9), ValueError, "pair"),
        (lambda: sk.optim.Adagrad([w], 1, eps=0), ValueError, "eps must be"),
        (lambda: setattr(adam, "lr", -1), ValueError, "lr must be"),
        (lambda: adam.step(w + 1), TypeError, "grads must be a list"),
        (lambda: adam.step([None, None]), ValueError, "grads has 2 entries"),
        (lambda: adam.step([w]), ValueError, "overlaps"),
        (lambda: adam.step([w + 1], max_norm=0), ValueError, "max_norm must be"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (w == 1).all() and adam.lr == 0.1


def test_a_state_that_does_not_fit_is_refused_whole():
    adam = sk.optim.Adam([np.ones(2)], 0.1)
    good, before = adam.state | {"lr": 3.0, "means": [np.ones(2)]}, snapshot(adam)
    for state, message in [
        (sk.optim.SGD([np.ones(2)], 0.1).state, "Adam's state has keys"),
        (good | {"squares": []}, "has 0 arrays"),
        (good | {"squares": [np.ones(3)]}, r"shape \(2,\)"),
        (good | {"squares": [-np.ones(2)]}, "negative"),
        (good | {"steps": np.array([-1])}, "negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            adam.state = state
        assert snapshot(adam) == before

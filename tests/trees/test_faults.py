"""Arguments that change behind a call's back, very long sums, and Ctrl-C among many classes."""

import contextlib
import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import seqkern as sk
from recurrent.test_pauses import with_pauses
from seqkern import bitcode, hsoftmax
from support import assert_all_same, assert_close, assert_same, numpy_keeps_the_gil

COUNT = 100_000
TREE = sk.CodeTree.huffman(np.arange(1, 1001))
WEIGHT = np.linspace(-1, 1, 999, dtype=np.float32)[:, None]
ROWS = np.ones((COUNT, 1), np.float32)


def loss_of(paths):
    loss, backward = hsoftmax.vjp(ROWS, paths, WEIGHT)
    return loss, backward().x


REFILLED = {
    "labels": lambda values: loss_of(TREE.paths(values)),
    "path_table": lambda values: loss_of(sk.Paths(values[:, None], np.ones((COUNT, 1), int))),
    "exclude": lambda values: hsoftmax.topk(ROWS[:1], TREE, WEIGHT, exclude=(values, [0, COUNT])),
}


@pytest.mark.parametrize("bad", [-(10**9), 10**9])
@pytest.mark.parametrize("name", REFILLED)
def test_an_argument_that_another_thread_refills_is_used_as_checked(name, bad):
    call, done = REFILLED[name], threading.Event()
    best = hsoftmax.topk(ROWS[:1], TREE, WEIGHT).labels.item()  # so that excluding it shows
    values = np.full(COUNT, best, np.int64)
    expected, part = call(values), values[-25_000:]
    fills = [np.full_like(part, value) for value in (bad, best)]

    def check():
        for got, wanted in zip(call(values), expected, strict=True):
            if name == "path_table" and bad < 0:  # a negative node ends its path
                wanted = np.where(got == 0, got, wanted)
            assert_close(got, wanted, 1e-5)

    def refill():
        while not done.is_set():
            for fill in fills:
                # An assignment may move single bytes, and so show numbers in between.
                np.bitwise_or(fill, fill, out=part)
                time.sleep(1e-4)

    thread = threading.Thread(target=refill)
    thread.start()
    try:
        for _ in range(40):
            with contextlib.suppress(IndexError):
                check()
    finally:
        done.set()
        thread.join()
    check()


@pytest.mark.parametrize("sparse", [False, True])
def test_backward_gives_the_gradients_at_the_values_of_the_call(rng, sparse):
    labels = rng.integers(0, 1000, 200)
    x, weight, bias = (rng.normal(size=shape) for shape in [(200, 64), (999, 64), (999, 1)])
    _, backward = hsoftmax.vjp(x, TREE.paths(labels), weight, bias)
    expected = backward(2, sparse=sparse)
    for array in (labels, x, weight, bias):
        array[:] = 7
        array.resize(1, array.size, refcheck=False)
    np.testing.assert_equal(backward(2, sparse=sparse), expected)


@pytest.mark.parametrize("samples", [1025, 5000, 1_200_000])
def test_float32_sums_do_not_drift(rng, samples):
    labels = rng.choice(4, samples, p=[0.85, 0.05, 0.05, 0.05])
    paths, x = sk.CodeTree.balanced(4).paths(labels), np.ones((samples, 2), np.float32)
    counts = np.bincount(labels)
    slopes = 0.1 * (counts @ [[1, 1, 0], [1, -1, 0], [-1, 0, 1], [-1, 0, -1]]) / 2
    _, backward = hsoftmax.vjp(x, paths, np.zeros((3, 2), np.float32), np.zeros(3))
    dense, sparse = backward(0.1), backward(0.1, sparse=True)
    vec, weight = np.ones(3, np.float32), np.ones((3, 2), np.float32)
    tmat = 0.1 * (0.5 - paths.path_code)
    bitcode.add_grad(vec, paths, tmat)
    bitcode.mul_grad_weight(weight, paths, tmat, x)
    grad = np.float32(-0.1) * (labels[:, None] == np.arange(4))
    whole = hsoftmax.log_probs_grad(grad, x, sk.CodeTree.balanced(4), 0 * weight, np.zeros(3))
    found = (
        dense.bias,
        dense.weight[:, 1],
        vec - 1,
        weight[:, 0] - 1,
        whole.bias,
        whole.weight[:, 0],
    )
    np.testing.assert_allclose(found, [slopes] * 6, rtol=0, atol=3e-5 * slopes.max())
    assert_same(sparse.weight.values, dense.weight)


def longest_wait_for_signals(call):
    """In seconds of this thread's CPU time, which a busy machine does not stretch."""
    times = [time.thread_time()]
    previous = signal.signal(signal.SIGALRM, lambda *_: times.append(time.thread_time()))
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return max(b - a for a, b in itertools.pairwise([*times, time.thread_time()]))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timer")
@pytest.mark.parametrize("name", ["log_probs", "topk", "topk of many"])
def test_signals_are_heard_among_ten_million_classes(rng, name):
    """One sample's sort, or one vector of samples' pass, is the least that a thread can take."""
    sk.set_num_threads(1)
    classes = 10**7
    tree, weight = sk.CodeTree.balanced(classes), rng.random((classes, 1), np.float32) / 100
    x = np.ones((6, 1), np.float32)
    calls = {
        "log_probs": lambda: hsoftmax.log_probs(x, tree, weight),
        "topk": lambda: hsoftmax.topk(x, tree, weight, k=10),
        "topk of many": lambda: hsoftmax.topk(x[:1], tree, weight, k=classes // 20),
    }
    assert longest_wait_for_signals(calls[name]) < 0.5


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timer")
def test_signals_are_heard_while_clustering(rng):
    sk.set_num_threads(1)
    vectors = rng.random((200_000, 64), np.float32)
    assert longest_wait_for_signals(lambda: sk.CodeTree.cluster(vectors)) < 0.5


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timer")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_sample_resumes_where_it_paused(rng, threads):
    """Each sample takes many steps, so nearly every pause falls inside one."""
    sk.set_num_threads(threads)
    classes = 10**6
    tree, weight = sk.CodeTree.balanced(classes), rng.random((classes, 1), np.float32) / 100

    def best(x):
        return hsoftmax.topk(x, tree, weight, k=classes // 10)

    for samples in 8, 16, 32, 64, 128:
        x = rng.standard_normal((samples, 1), np.float32)
        result, pauses = with_pauses(partial(best, x))
        if pauses > 2:
            break
    assert pauses > 0
    with ThreadPoolExecutor(1) as other_thread:  # only the main thread pauses
        assert_all_same(result, other_thread.submit(best, x).result())


@numpy_keeps_the_gil
def test_small_calls_keep_the_gil():
    x, weight, tree = np.ones((1, 8)), np.ones((15, 8)), sk.CodeTree.balanced(16)
    turns, done = [0], threading.Event()

    def count_turns():
        while not done.is_set():
            turns[0] += 1
            time.sleep(1e-5)

    thread, interval = threading.Thread(target=count_turns), sys.getswitchinterval()
    sys.setswitchinterval(100)  # the other thread runs only if a call lets go of the GIL
    try:
        thread.start()
        before = turns[0]
        for _ in range(2000):
            hsoftmax.vjp(x, tree.paths([3]), weight)
            hsoftmax.log_probs(x, tree, weight)
            hsoftmax.topk(x, tree, weight, k=2)
        assert turns[0] == before
    finally:
        done.set()
        sys.setswitchinterval(interval)
        thread.join()

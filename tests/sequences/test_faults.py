"""Signals, and memory that grows with the rows."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import seqkern as sk
from faults.test_interrupt import assert_handlers_run_during, assert_stops
from faults.test_memory import peak_bytes
from support import assert_all_same, random_batch

needs_timer = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timer")


@needs_timer
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", ["decode", "marginals"])
def test_a_crf_stops_within_a_sequence(name, threads):
    sk.set_num_threads(threads)
    emissions, transitions = np.zeros((40_000, 1500), np.float32), np.zeros((1500,) * 2, np.float32)

    def call(rows):
        return getattr(sk.crf, name)(rows, [0, len(rows) // 2, len(rows)], transitions)[0]

    assert_stops(call, emissions, emissions[:4])


@needs_timer
def test_a_crf_resumes_where_it_paused(rng):
    sk.set_num_threads(2)
    emissions, offsets = random_batch(rng, [2000, 3, 1500, 500], 1200)
    transitions = rng.standard_normal((1200, 1200), np.float32)
    backward = sk.crf.vjp(emissions, offsets, emissions.argmax(1), transitions).backward
    with ThreadPoolExecutor(1) as pool:  # only the main thread pauses
        expected = pool.submit(backward).result()
    assert_all_same(assert_handlers_run_during(backward)[:2], expected[:2])


@needs_timer
def test_a_bag_stops_and_survives_a_change_of_its_index():
    table, index = np.ones((2, 4096), np.float32), np.zeros(5 * 10**6, np.int64)
    offsets, calls = [0, len(index)], []

    def handler(*_):
        index.fill(2**40)
        calls.append(None)
        if len(calls) == 2:
            raise TimeoutError

    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        with pytest.raises((TimeoutError, IndexError)):  # the latter if the check itself was slow
            sk.sequence_pool(table, offsets, index=index)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_memory_follows_the_rows_and_not_the_padding(rng):
    sk.set_num_threads(4)
    x, offsets = random_batch(rng, [20_000] + [5] * 2000, 16)
    tags, transitions, pooled = x.argmax(1), x[:16], sk.sequence_pool(x, offsets)
    for call, most in [
        (lambda: sk.sequence_pool(x, offsets, index=tags), 0.2),
        (lambda: sk.sequence_pool_grad(pooled, x, offsets, "max", index=tags, sparse=True), 0.8),
        (lambda: sk.crf.loss(x, offsets, tags, transitions), 0.3),
        (lambda: sk.crf.decode(x, offsets, transitions), 1.8),
        (lambda: sk.crf.vjp(x, offsets, tags, transitions).backward(), 4),
    ]:
        assert peak_bytes(call) < most * x.nbytes

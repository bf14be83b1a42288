"""A long call pauses for signal handlers, and a team may disband. Neither changes a bit."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import seqkern as sk
from support import (
    assert_all_same,
    on_state,
    random_batch,
    random_stack,
    random_state,
    run_code,
    same_bits,
)

pytestmark = [
    same_bits,
    pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timer"),
]


def whole_sequences(model, x, offsets, state):
    return lambda: model(x, offsets, state)


def streams(model, x, offsets, state):
    names = np.arange(len(x)) % (len(offsets) - 1)

    def call():
        states = on_state(np.copy, state)
        return model.step_streams(x, states, names), states

    return call


def gradients(model, x, offsets, state):
    result, backward = model.vjp(x, offsets, state)
    return lambda: backward(*result)


def with_pauses(call):
    """The result, and how often the call let a signal handler run before its end."""
    runs = []
    previous = signal.signal(signal.SIGALRM, lambda *_: runs.append(None))
    signal.setitimer(signal.ITIMER_REAL, 0.03, 0.03)
    try:
        return call(), len(runs) - 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize(
    ("prepare", "form", "hidden", "sequences", "steps"),
    [
        (whole_sequences, "lstm, projected", 256, 300, 16),
        (whole_sequences, "gru, reset before", 256, 1, 2000),  # split products
        (streams, "lstm, peepholes", 33, 300, 250),  # transposed lanes
        (gradients, "lstm, projected", 256, 100, 24),
        (gradients, "gru, reset before", 192, 1, 1000),
    ],
)
def test_pauses_do_not_change_the_bits(rng, prepare, form, hidden, sequences, steps):
    sk.set_num_threads(2)
    stack = random_stack(rng, ["forward"] * 2, 3, hidden, np.float64, form)
    state = random_state(rng, stack, sequences)
    for longer in 1, 2, 4, 8, 16:
        lengths = longer * rng.integers(steps // 2, steps, sequences)
        call = prepare(stack, *random_batch(rng, lengths, 3, np.float64), state)
        result, pauses = with_pauses(call)
        if pauses > 0:
            break
    else:
        pytest.skip("this machine ends the call before its first pause")
    with ThreadPoolExecutor(1) as other_thread:  # only the main thread pauses
        assert_all_same(result, other_thread.submit(call).result())


def test_a_pause_between_the_sums_of_a_block_loses_none(rng):
    """About one pause in four falls there, so it takes many."""
    sk.set_num_threads(1)
    stack = random_stack(rng, ["forward"], 512, 512, np.float64, "lstm, projected")
    call = gradients(stack, *random_batch(rng, [100] * 64, 512, np.float64), None)
    with ThreadPoolExecutor(1) as other_thread:
        expected = other_thread.submit(call).result()
    pauses = 0
    for _ in range(20):
        result, more = with_pauses(call)
        assert_all_same(result, expected)
        if (pauses := pauses + more) >= 15:
            break
    assert pauses > 0


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity")
def test_gradients_keep_their_bits_when_a_team_disbands():
    run_code("""
        import os
        import numpy as np, seqkern as sk
        from seqkern._base.parallel import take_counts
        from support import assert_all_same, random_stack
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        rng = np.random.default_rng(0)
        sk.set_num_threads(1)
        stack = random_stack(rng, ["both"], 9, 250, form="lstm, projected")
        result, backward = stack.vjp(rng.standard_normal((400, 9)))
        expected = backward(*result)
        sk.set_num_threads(4)
        take_counts()
        assert_all_same(backward(*result), expected)
        assert take_counts()["disbanded"] > 0
    """)

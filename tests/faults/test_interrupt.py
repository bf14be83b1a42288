"""Ctrl-C stops a long call promptly, and leaves the model usable."""

import signal
import time

import numpy as np
import pytest

import seqkern as sk
from support import assert_same, random_gru, random_stack

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timer")

PROMPT_SECONDS = 0.5
# A busy machine can delay any one attempt, but a call that never looks is late every time.
ATTEMPTS = 3


def delay_in_stopping(call, after):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start = time.monotonic()
    signal.setitimer(signal.ITIMER_REAL, after)
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
        return time.monotonic() - start - after
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def assert_stops(call, long, short, after=0.03):
    expected = call(short)
    assert any(
        delay_in_stopping(lambda: call(long), after) < PROMPT_SECONDS for _ in range(ATTEMPTS)
    )
    assert_same(call(short), expected)


MODELS = {
    "gru": lambda rng: random_gru(rng, 1, 256),
    "int8": lambda rng: random_gru(rng, 1, 256, precision="int8"),
    "stack": lambda rng: random_stack(rng, ["forward"] * 2, 1, 256),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("sequences", [1, 200])
@pytest.mark.parametrize("kind", MODELS)
def test_a_gru_stops(rng, kind, sequences, threads):
    sk.set_num_threads(threads)
    x = np.zeros((sequences, 4_000_000 // sequences, 1), np.float32)
    assert_stops(MODELS[kind](rng).final_state, x, x[:, :3])


def test_a_call_made_of_many_short_passes_stops(rng):
    x = np.zeros((40_000, 50, 1), np.float32)
    stack = random_stack(rng, ["both"] * 4, 1, 64)
    assert_stops(stack.final_state, x, x[:3])


@pytest.mark.parametrize(("layers", "shape"), [(1, (1, 8000)), (1, (40, 400)), (30, (8, 30))])
def test_a_backward_pass_stops_and_can_run_again(rng, layers, shape):
    stack = random_stack(rng, ["forward"] * layers, 1, 512)
    result, backward = stack.vjp(np.ones((*shape, 1), np.float32))
    assert any(
        delay_in_stopping(lambda: backward(*result), 0.01) < PROMPT_SECONDS for _ in range(ATTEMPTS)
    )
    assert backward(*result).weights[0].weight_hh.any()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", ["log_probs", "topk"])
def test_scoring_every_class_stops(name, threads):
    sk.set_num_threads(threads)
    # Equal classes leave the search nothing to prune.
    tree, weight = sk.CodeTree.balanced(2**12), np.zeros((2**12, 2**12), np.float32)
    x = np.zeros((2**15, 2**12), np.float32)
    score = getattr(sk.hsoftmax, name)
    assert_stops(lambda rows: score(rows, tree, weight)[0], x, x[:2])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_handler_may_call_the_running_model(rng, threads):
    sk.set_num_threads(threads)
    gru, x = random_gru(rng, 1, 256), np.zeros((1, 4_000_000, 1), np.float32)
    seen = []

    def handler(*_):
        seen.extend([gru.final_state(x[:, :50]), np.float32(1e-38) / np.float32(8)])
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.03)
    with pytest.raises(TimeoutError):
        gru.final_state(x)
    signal.signal(signal.SIGALRM, previous)
    assert_same(seen[0], gru.final_state(x[:, :50]))
    assert seen[1] > 0  # the handler ran with subnormal numbers, as the caller does

"""Ctrl-C stops a long call promptly, and leaves the model usable."""

import signal
import time

import numpy as np
import pytest

import seqkern as sk
from support import (
    assert_all_same,
    assert_same,
    optional,
    random_gru,
    random_layer,
    random_stack,
    run_code,
    stack_of,
)

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timer")

PROMPT_SECONDS = 0.5
# A busy machine can delay any one attempt, but a call that never looks is late every time.
ATTEMPTS = 3


def delay_in_stopping(call, after):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            start = time.monotonic()
            signal.setitimer(signal.ITIMER_REAL, after)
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
    assert_all_same(call(short), expected)


def assert_handlers_run_during(call):
    """For calls of under a second. One that never looks lets a handler run once, at its end."""
    times = [time.monotonic()]
    previous = signal.signal(signal.SIGALRM, lambda *_: times.append(time.monotonic()))
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        result = call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    # A call that ends before its first look, after a tenth of a second, proves nothing.
    assert len(times) > 2, f"no handler ran in {time.monotonic() - times[0]} s"
    return result


MODELS = {
    "gru": lambda rng: random_gru(rng, 1, 256),
    "int8": lambda rng: random_gru(rng, 1, 256, precision="int8"),
    "lstm stack": lambda rng: random_stack(rng, ["forward"] * 2, 1, 256, form="lstm"),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("sequences", [1, 200])
@pytest.mark.parametrize("kind", MODELS)
def test_a_forward_pass_stops(rng, kind, sequences, threads):
    sk.set_num_threads(threads)
    # Ten seconds' work or more.
    x = np.zeros((sequences, 20_000_000 // sequences, 1), np.float32)
    assert_stops(MODELS[kind](rng).final_state, x, x[:, :3])


def test_a_call_made_of_many_short_passes_stops(rng):
    x = np.zeros((100_000, 50, 1), np.float32)
    stack = random_stack(rng, ["both"] * 4, 1, 64)
    assert_stops(stack.final_state, x, x[:3])


def test_a_deep_stack_of_wide_layers_stops():
    sk.set_num_threads(1)
    weight = np.zeros((3 * 2048, 2048), np.float32)
    # One block of steps through all the layers would take seconds.
    stack, x = sk.GRUStack([sk.GRU(weight, weight)] * 40), np.zeros((1, 500, 2048), np.float32)
    assert_stops(stack.final_state, x, x[:, :1])


def test_a_dense_layer_stops():
    dense, x = sk.Dense(np.zeros((2**11, 2**13))), np.zeros((2**15, 2**13))
    assert_stops(dense, x, x[:2])


@pytest.mark.parametrize(
    ("form", "layers", "shape"), [("gru", 1, (1, 1500)), ("lstm", 1, (40, 80)), ("gru", 40, (4, 4))]
)
def test_a_backward_pass_stops_and_can_run_again(rng, form, layers, shape):
    sk.set_num_threads(1)
    stack = stack_of([random_layer(rng, form, 800, 800, np.float64)] * layers)
    result, backward = stack.vjp(np.ones((*shape, 800)))
    delay_in_stopping(lambda: backward(*result), 0.01)
    assert assert_handlers_run_during(lambda: backward(*result)).weights[0].weight_hh.any()


def test_a_call_stops_under_gevent():
    optional("gevent")
    run_code("""
        from gevent import monkey
        monkey.patch_all()
        import gevent, numpy as np
        from faults import test_interrupt as tests
        rng = np.random.default_rng(0)
        gevent.spawn(tests.test_a_forward_pass_stops, rng, "gru", 1, 1).get()
    """)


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

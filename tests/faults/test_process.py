"""Forks, crowds of threads, and what seqkern leaves as it found it."""

import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from support import assert_close, assert_same, optional, random_stack, run_code, same_bits

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, or glibc's fenv_t")

PRELUDE = """
import os, signal, traceback
import numpy as np

def work(threads=2):
    "Start teams of each kind, and check their results."
    import seqkern as sk
    from reference import recurrent as reference
    from support import assert_close, random_gru
    sk.set_num_threads(threads)
    rng = np.random.default_rng(0)
    gru, x = random_gru(rng, 8, 192, np.float64), rng.standard_normal((600, 8))
    for offsets in ([0, 600], range(0, 601, 2)):
        (y, h), backward = gru.vjp(x, offsets)
        assert_close(y, reference.run(gru, x, offsets)[0])
        assert backward(y).x.all()
    tree = sk.CodeTree.balanced(600)
    assert_close(np.exp(sk.hsoftmax.log_probs(y, tree, y)).sum(1), np.ones(600))

def in_child(function):
    if os.fork() == 0:
        signal.alarm(60)  # a child that hangs must not outlive the test
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.wait()[1] == 0

def start_torch_pool():
    import torch
    torch.set_num_threads(2)
    torch.ones(10**6).exp()
"""


def run(code, **environment):
    return run_code(PRELUDE + textwrap.dedent(code), **environment)


@needs_linux
@pytest.mark.parametrize("first", ["import seqkern", ""], ids=["imported", "imported late"])
def test_children_work_after_pytorch_started_threads(first):
    optional("torch")
    run(f"""
        {first}
        start_torch_pool()
        in_child(lambda: (work(), in_child(work)))

        import torch
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 2
            def __getitem__(self, index):
                work()
                return index
        start_torch_pool()
        loader = torch.utils.data.DataLoader(
            Data(), num_workers=1, timeout=60, multiprocessing_context="fork"
        )
        assert [int(batch) for batch in loader] == [0, 1]
        work()
    """)


@needs_linux
def test_children_keep_their_threads_where_that_is_safe():
    run("""
        import threading
        def threaded():
            work()
            import seqkern
            assert seqkern.get_num_threads() == 2
        in_child(threaded)
        work()
        in_child(threaded)
        passed = []
        thread = threading.Thread(target=lambda: passed.append((work(), in_child(threaded))))
        thread.start()
        thread.join()
        assert passed
    """)


@pytest.mark.parametrize(
    ("environment", "threads"),
    [
        ({"OMP_NUM_THREADS": "64"}, 64),
        ({"OMP_NUM_THREADS": "1000000"}, 1024),
        ({"OMP_NUM_THREADS": "16", "OMP_THREAD_LIMIT": "3"}, 16),
        ({"OMP_NUM_THREADS": "16", "OMP_DYNAMIC": "true"}, 16),
    ],
)
def test_far_more_threads_than_cores_or_than_openmp_grants(environment, threads):
    result = run("work(None); import seqkern; print(seqkern.get_num_threads())", **environment)
    assert int(result.stdout) == threads


@given(
    st.integers(-2, 1026) | st.sampled_from([1, 1024, 1025, 2**32 + 1]),
    st.sampled_from([int, np.int64, np.array, float, bool, str, np.atleast_1d]),
)
def test_a_thread_count_is_kept_or_refused(count, kind):
    sk.set_num_threads(expected := 3)
    if kind in (int, np.int64, np.array) and 1 <= count <= 1024:
        sk.set_num_threads(kind(expected := count))
    else:
        with pytest.raises(ValueError if kind in (int, np.int64, np.array) else TypeError):
            sk.set_num_threads(kind(count))
    assert sk.get_num_threads() == sk.info()["threads"] == expected


@same_bits
def test_64_python_threads_share_every_kind_of_object(rng):
    stack, x = random_stack(rng, ["both", "forward"], 40, 64), rng.standard_normal((30, 9, 40))
    embedded, ids = stack.with_precision("int8").with_embedding(x[0]), rng.integers(0, 9, (30, 9))
    result, backward = stack.vjp(x)
    rows, weight = x[:, 0], rng.standard_normal((500, 40))

    def everything(tree):
        return [
            embedded(ids).y,
            backward(*result).weights[0].weight_hh,
            sk.hsoftmax.log_probs(rows, tree, weight),
            sk.hsoftmax.topk(rows, tree, weight, k=3).labels,
            sk.hsoftmax.vjp(rows, tree.paths(range(30)), weight).backward().weight,
        ]

    sk.set_num_threads(2)
    # The threads' tree is unused so far, so they race to make its lazy tables.
    used, fresh = (sk.CodeTree.huffman(range(500)) for _ in range(2))
    expected = everything(used)
    with ThreadPoolExecutor(64) as pool:
        for results in pool.map(everything, [fresh] * 64):
            for got, wanted in zip(results, expected, strict=True):
                assert_same(got, wanted)
    assert_close(np.exp(expected[2]).sum(1), np.ones(30))


@needs_linux
@pytest.mark.parametrize("quota", [1, 2, 500, None])
def test_the_default_follows_the_quota(quota):
    code = f"""
        import importlib, os
        os.environ.pop("OMP_NUM_THREADS", None)
        from seqkern import _host, runtime
        _host.cpu_quota = lambda: {quota}
        print(importlib.reload(runtime).get_num_threads())
    """
    cores = len(os.sched_getaffinity(0))
    assert int(run_code(code, OMP_NUM_THREADS=str(cores)).stdout) == min(cores, quota or cores)


@needs_linux
def test_the_process_is_left_as_it_was():
    result = run("""
        import ctypes, itertools, random, warnings
        import hypothesis, pytest, scipy.linalg, scipy.special, threadpoolctl
        libc = ctypes.CDLL(None)

        def state():
            environ = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ")
            tiny, one, pools = np.float32(1e-38), np.float32(1), threadpoolctl.threadpool_info()
            return {
                "subnormals": (tiny / 8 * 8).tobytes(),
                "rounding": [(one / 3).tobytes(), (-one / 3).tobytes(), libc_m.fegetround()],
                "blas": {p["filepath"]: p["num_threads"] for p in pools if p["user_api"] == "blas"},
                "environment": list(itertools.takewhile(bool, environ)),
                "errors": (np.geterr(), list(warnings.filters)),
                "signals": [signal.getsignal(s) for s in signal.valid_signals()],
                "affinity": os.sched_getaffinity(0),
                "random": (random.getstate(), np.random.get_state()[1].tobytes()),
            }

        libc_m = ctypes.CDLL("libm.so.6")
        before = state()
        assert before["blas"] and before["subnormals"] != bytes(4)
        import seqkern as sk
        assert state() == before
        work()
        gru = sk.GRU(np.ones((192, 64)), np.ones((192, 64)))
        for value in (np.nan, np.inf, 1e-40):
            x = np.full((50, 9, 64), value)
            gru.vjp(x).backward(x)
            gru.with_precision("int8").with_embedding(x[0])([0, 1])
            sk.hsoftmax.sample(x[0], sk.CodeTree.balanced(9), x[0])
            sk.hsoftmax.vjp(x[0], sk.CodeTree.balanced(9).paths(range(9)), x[0]).backward(value)
        assert state() == before
    """)
    assert result.stdout == result.stderr == ""


@needs_linux
def test_openmp_workers_keep_subnormals_for_their_other_users():
    optional("torch")
    run("""
        import seqkern, torch
        start_torch_pool()
        work()
        assert (torch.full([10**6], 1e-38) / 8).view(torch.int32).all()
    """)


@needs_linux
def test_workers_take_the_callers_rounding_mode():
    run("""
        import ctypes, platform, seqkern as sk
        from support import assert_same, random_gru, team_of
        work()  # the pool starts under the usual mode
        gru, x = random_gru(np.random.default_rng(0), 64, 64), np.ones((300, 9, 64), np.float32)
        usual = gru(x).y
        toward_zero = 0xC00 if platform.machine() == "x86_64" else 0xC00000
        assert ctypes.CDLL("libm.so.6").fesetround(toward_zero) == 0
        with team_of(2):
            y = gru(x).y
        assert (y != usual).any()
        assert_same(y, np.broadcast_to(gru(x[0]).y, y.shape))
    """)


@needs_linux
def test_a_signal_handler_may_fork_during_a_threaded_call():
    run("""
        import seqkern as sk
        sk.set_num_threads(2)
        gru, children = sk.GRU(np.ones((768, 1), "f"), np.ones((768, 256), "f") / 999), []

        def fork(*_):
            children.append(os.fork())
            if not children[0]:
                signal.alarm(60)

        signal.signal(signal.SIGVTALRM, fork)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        h = gru.final_state(np.ones((300, 1000, 1), "f"))
        assert (h == h[0]).all()
        if not children[0]:
            os._exit(0)
        assert os.wait()[1] == 0
    """)


@needs_linux
def test_the_child_of_another_thread_hears_signals():
    run("""
        from concurrent.futures import ThreadPoolExecutor
        from faults.test_interrupt import test_a_forward_pass_stops as stops
        with ThreadPoolExecutor(1) as pool:
            pool.submit(in_child, lambda: stops(np.random.default_rng(0), "gru", 200, 1)).result()
    """)


@needs_linux
def test_a_child_makes_a_session_though_another_thread_was_making_one():
    optional("seqkern.onnx")
    run("""
        import threading
        from onnx_models import gru, model, weights
        from seqkern.onnx import InferenceSession, _options
        proto = model([gru()], weights(np.random.default_rng(0)))
        thread = threading.Thread(target=_options._lock.acquire)
        thread.start()
        thread.join()
        in_child(lambda: InferenceSession(proto))
    """)


@needs_linux
def test_a_team_that_shares_one_core_disbands_and_then_rests():
    run("""
        import seqkern as sk
        from seqkern._base.parallel import take_counts
        from support import assert_same, random_gru
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        sk.set_num_threads(1)
        gru, x = random_gru(np.random.default_rng(0), 8, 256), np.ones((3000, 8))
        expected = gru(x).y
        sk.set_num_threads(4)
        take_counts()
        assert_same(gru(x).y, expected)
        assert take_counts()["disbanded"] == 1
        assert_same(gru(x[:50]).y, expected[:50])
        assert take_counts()["lockstep"] == 0
    """)


def test_300_python_threads_inside_blas():
    run("""
        import threading, seqkern as sk
        from concurrent.futures import ThreadPoolExecutor
        sk.set_num_threads(1)
        rng, together = np.random.default_rng(0), threading.Barrier(300)
        given = [rng.standard_normal(s, np.float32) for s in [(1, 1800), (1, 600), (600, 1800)]]
        expected = sk.gru_unit(*given).hidden

        def call(_):
            together.wait()
            return all((sk.gru_unit(*given).hidden == expected).all() for _ in range(10))

        with ThreadPoolExecutor(300) as pool:
            assert all(pool.map(call, range(300)))
    """)


@same_bits
def test_a_first_result_needs_no_scipy():
    run("""
        import sys, seqkern as sk
        weight = np.ones((600, 200))
        sk.Dense(weight)(sk.GRU(weight, weight)(weight).y)
        assert "scipy" not in sys.modules
    """)


def test_a_short_call_keeps_the_gil():
    run("""
        import sys, threading, seqkern as sk
        gru, dense, x = sk.GRU(*np.ones((2, 24, 8))), sk.Dense(np.ones((8, 8))), np.ones(8)
        # With so long an interval, the other thread runs only if this one lets go.
        sys.setswitchinterval(100)
        gate, seen = threading.Lock(), []
        gate.acquire()
        threading.Thread(target=lambda: seen.append(gate.acquire())).start()
        gate.release()
        for _ in range(50_000):
            dense(gru.step(x, x))
        assert not seen
    """)


def test_a_long_call_lets_go_of_the_gil():
    run("""
        import sys, threading, seqkern as sk
        sk.set_num_threads(1)
        # NumPy lets go too as it fills an array, so all are made beforehand.
        x, square, index = np.ones((20_000, 64)), np.ones((64, 64)), np.zeros(20_000, np.int64)
        gru, dense = sk.GRU(*np.ones((2, 192, 64))), sk.Dense(square)
        offsets, tree = np.array([0, len(x)]), sk.CodeTree.balanced(65)
        calls = {
            "gru": lambda: gru(x),
            "dense": lambda: dense(x),
            "gather": lambda: sk.gather(x, index),
            "pool": lambda: sk.sequence_pool(x, offsets),
            "crf": lambda: sk.crf.decode(x, offsets, square),
            "log_probs": lambda: sk.hsoftmax.log_probs(x, tree, square),
        }
        sys.setswitchinterval(1000)  # the other thread runs only if this one lets go
        for name, call in calls.items():
            call()
            gate, seen = threading.Lock(), []
            gate.acquire()
            threading.Thread(target=lambda: seen.append(gate.acquire())).start()
            gate.release()
            for _ in range(500):
                if not seen:
                    call()
            assert seen, name
    """)


@pytest.mark.parametrize("wrong", [-1, 10**9])
def test_ids_that_another_thread_refills_are_used_as_checked(wrong):
    run(f"""
        import contextlib, threading, time, seqkern as sk
        model = sk.GRU(*np.ones((2, 6, 2))).with_embedding(np.ones((9, 2)))
        ids, states = np.full(100_000, 5), np.zeros((9, 2))
        expected = model(ids).y

        def refill():
            while True:
                for ids[-25_000:] in ({wrong}, 5):
                    time.sleep(2e-4)

        threading.Thread(target=refill, daemon=True).start()
        for _ in range(60):
            with contextlib.suppress(IndexError):
                assert (model(ids).y == expected).all()
            with contextlib.suppress(IndexError):
                model.step_streams(ids, states, ids)
        assert not np.delete(states, 5, 0).any()
    """)

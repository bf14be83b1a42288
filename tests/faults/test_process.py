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

needs_openmp = pytest.mark.skipif(not sk.info()["openmp"], reason="a serial build")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, or glibc's fenv_t")

PRELUDE = """
import os, signal, traceback
import numpy as np

def work(threads=2):
    "Start teams of each kind, and check their results."
    import seqkern as sk
    from reference import gru as reference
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
@needs_openmp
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


@needs_openmp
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


@needs_openmp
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
@needs_openmp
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

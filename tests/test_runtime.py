import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_limits

import seqkern as sk
from support import assert_same, random_batch, random_gru, run_code


def test_info():
    info = sk.info()
    assert info["target"] == os.environ.get("SEQKERN_TARGET", info["targets"][-1])
    assert info["threads"] == sk.get_num_threads()
    assert info["matmul"] in ("blas", "tile")


def test_an_unknown_target_is_refused():
    result = run_code("import seqkern", check=False, SEQKERN_TARGET="sparc")
    assert "ImportError: SEQKERN_TARGET is 'sparc'" in result.stderr


@pytest.mark.skipif(not sk.info()["openmp"], reason="threadpoolctl knows only OpenMP")
def test_threadpoolctl_limits_the_default():
    default = sk.get_num_threads()
    with threadpool_limits(1, user_api="openmp"):
        assert sk.get_num_threads() == 1
        sk.set_num_threads(5)
        assert sk.get_num_threads() == 5
    sk.set_num_threads(None)
    assert sk.get_num_threads() == default


@pytest.mark.parametrize("setting", ["7", " 7 ", "7,2"])
def test_the_default_follows_the_environment(setting):
    report = "import seqkern; print(seqkern.get_num_threads())"
    assert run_code(report, OMP_NUM_THREADS=setting).stdout == "7\n"


@pytest.mark.parametrize(
    ("n", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_bad_thread_count(n, error):
    with pytest.raises(error, match="n must be"):
        sk.set_num_threads(n)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity")
def test_the_default_follows_affinity(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    code = """
        import os, seqkern
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(seqkern.get_num_threads())
    """
    assert run_code(code).stdout == "1\n"


@pytest.mark.parametrize("lengths", [range(40), [100]])
def test_64_python_threads_share_a_model(rng, lengths):
    gru, (x, offsets) = random_gru(rng, 20, 140), random_batch(rng, lengths, 20)
    sk.set_num_threads(1 if os.environ.get("SEQKERN_MATMUL") else 2)
    expected = gru(x, offsets).y
    with ThreadPoolExecutor(64) as pool:
        for y in pool.map(lambda _: gru(x, offsets).y, range(128)):
            assert_same(y, expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_works_after_threads():
    run_code("""
        import os, signal, numpy as np, seqkern as sk
        sk.set_num_threads(2)
        gru, x = sk.GRU(np.ones((96, 8)) / 9, np.ones((96, 32)) / 99), np.ones((200, 50, 8))
        expected = gru(x).y
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(int(not np.allclose(gru(x).y, expected)))
        assert os.wait()[1] == 0
        assert np.allclose(gru(x).y, expected)
    """)

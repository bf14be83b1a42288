"""Memory caps, leaks, growth, and sizes past 32 bits."""

import contextlib
import ctypes
import gc
import os
import shutil
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import seqkern as sk
from faults.test_interrupt import delay_in_stopping
from public_calls import FAMILIES, calls_of
from reference import recurrent as reference
from support import assert_close, assert_same, random_batch, random_gru, random_stack, run_code

unchecked = pytest.mark.skipif(
    os.environ.get("SEQKERN_CHECKED") == "1", reason="AddressSanitizer has its own allocator"
)
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's memory accounting")
needs_mallinfo = pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"),
    reason="needs glibc's count of allocated bytes",
)
# Otherwise glibc counts the freed blocks in its per-thread cache as allocated.
EXACT_MALLOC = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


class Mallinfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def usage_meter(watched):
    """A function that counts malloc's bytes, Python's objects, and references to `watched`."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    gc.freeze()  # keeps the collections short

    def usage():
        gc.collect()
        # The interpreter keeps up to thousands of attribute names for a while.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        counts = mallinfo().counts
        mapped, in_heap = counts[4], counts[7]
        return mapped + in_heap, sys.getallocatedblocks(), sum(map(sys.getrefcount, watched))

    return usage


def assert_no_leak_in(calls, watched):
    """For slow calls. Caches grow now and then, but a leak grows with every call."""
    usage, readings = usage_meter(watched), np.zeros((6, 3), int)
    for number, call in enumerate(calls):
        for count in range(len(readings)):
            call()
            readings[count] = usage()
            if count and (np.diff(readings[: count + 1], axis=0) <= 0).any(0).all():
                break
        else:
            pytest.fail(f"call {number} leaks: {np.diff(readings, axis=0)}")


def exceed_a_memory_cap():
    import resource

    def zeros(*shape):
        return np.zeros(shape, np.float32)

    gru, x = sk.GRU(zeros(768, 1), zeros(768, 256)), zeros(10**6, 1)
    both = sk.GRUStack([(gru, sk.GRU(*gru.weights, reverse=True))])
    deep = sk.GRUStack([*both.layers, sk.GRU(zeros(768, 512), zeros(768, 256))])
    ids, tree, square = np.zeros(10**6, int), sk.CodeTree.balanced(10**6), zeros(12288, 4096)
    thin = sk.GRU(zeros(3, 10**6), zeros(3, 1))
    backward = thin.vjp(zeros(128, 10**6)).backward
    expected = gru(x[:2000].reshape(200, 10, 1) + 1).y
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 300 * 2**20,) * 2)
    calls = [
        lambda: gru(x),
        lambda: gru.vjp(x[: 10**5]),
        lambda: gru.with_embedding(x),
        lambda: deep.final_state(x),
        lambda: thin.final_state(np.broadcast_to(x.T, (128, 10**6))),
        lambda: sk.GRU(zeros(12288, 1), square),
        lambda: sk.GRU(zeros(3, 2 * 10**7), zeros(3, 1)),
        backward,
        lambda: sk.gather(square, ids),
        lambda: sk.gather_grad(x[:1, 0], [0], [10**9]),
        lambda: sk.pad(x, np.r_[0, 500_000 : 10**6 + 1]),
        lambda: sk.hsoftmax.log_probs(x, tree, x),
        lambda: sk.hsoftmax.topk(x, tree, x, k=1000),
        lambda: sk.CodeTree.balanced(2**60).paths(ids),
    ]

    def fail(call):
        with pytest.raises(MemoryError):
            call()
        assert (gru(x[:2000].reshape(200, 10, 1) + 1).y == expected).all()

    assert_no_leak_in([partial(fail, call) for call in calls], [x, ids, square, gru, tree])


def interrupt_long_calls():
    rng = np.random.default_rng(0)
    gru, stack = random_gru(rng, 1, 256), random_stack(rng, ["both"] * 2, 1, 64)
    x, tree = np.zeros((40_000, 50, 1), np.float32), sk.CodeTree.balanced(2**12)
    weight, rows = np.zeros((2**12, 2**12), np.float32), np.zeros((2**14, 2**12), np.float32)
    result, backward = random_gru(rng, 1, 512).vjp(np.ones((4000, 1), np.float32))
    calls = [
        lambda: gru.final_state(x),
        lambda: gru.vjp(x.reshape(-1, 1)[: 10**5]),
        lambda: stack.final_state(x),
        lambda: backward(*result),
        lambda: sk.hsoftmax.log_probs(rows, tree, weight),
        lambda: sk.hsoftmax.topk(rows, tree, weight),
    ]
    watched = [x, weight, rows, *result, gru, stack, tree]
    assert_no_leak_in([partial(delay_in_stopping, call, 0.005) for call in calls], watched)


@unchecked
@needs_mallinfo
@pytest.mark.parametrize("failures", [exceed_a_memory_cap, interrupt_long_calls])
def test_calls_that_run_out_of_memory_or_are_interrupted_leak_nothing(failures):
    run_code(f"import faults.test_memory as m; m.{failures.__name__}()", **EXACT_MALLOC)


@unchecked
@needs_linux
@pytest.mark.parametrize("spare_megabytes", [12, 50])
def test_a_cap_with_no_room_for_threads_means_fewer_threads(spare_megabytes):
    run_code(f"""
        import resource, numpy as np, seqkern as sk
        sk.set_num_threads(1)
        gru, x = sk.GRU(*np.full((2, 24, 8), 0.1)), np.linspace(0, 1, 10**6).reshape(-1, 25, 8)
        calls = [lambda: gru.final_state(x), lambda: sk.gather(x, range(2000))]
        expected = [call() for call in calls]
        sk.set_num_threads(64)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + {spare_megabytes} * 2**20,) * 2)
        for call, wanted in zip(calls, expected):
            assert (call() == wanted).all()
    """)


FAILING_CALLOC = """
void *__libc_calloc(unsigned long, unsigned long);
int failing, failures;
void *calloc(unsigned long count, unsigned long size) {
    failures += failing;
    return failing ? 0 : __libc_calloc(count, size);
}
"""


def add_at_nodes_without_calloc():
    process, tree = ctypes.CDLL(None), sk.CodeTree.balanced(256)
    failing, failures = (ctypes.c_int.in_dll(process, name) for name in ("failing", "failures"))
    paths, ones = tree.paths(np.arange(5120) % 256), np.ones((5120, 8), np.float32)
    sums, expected = np.zeros((2, 255), np.float32)
    sk.set_num_threads(1)
    sk.bitcode.add_grad(expected, paths, ones)
    failing.value = 1
    sk.bitcode.add_grad(sums, paths, ones)
    failing.value = 0
    assert failures.value > 0
    assert sums.sum() == ones.size
    assert_same(sums, expected)


@unchecked
@needs_mallinfo
@pytest.mark.skipif(not shutil.which("cc"), reason="compiles an allocator that fails")
def test_a_trees_gradient_loses_no_term_when_memory_runs_out_midway(tmp_path):
    library = str(tmp_path / "failing.so")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=FAILING_CALLOC, text=True, check=True)
    run_code("import faults.test_memory as m; m.add_at_nodes_without_calloc()", LD_PRELOAD=library)


def test_what_exceeds_the_address_space_is_a_memory_error(rng):
    vast = np.broadcast_to(np.int8(0), (2**62, 1))
    with pytest.raises(MemoryError, match="cannot convert"):
        random_gru(rng, 1, 2).final_state(vast)
    with pytest.raises(MemoryError, match="cannot allocate"):
        random_gru(rng, 0, 8)(np.empty((2**60, 0), np.float32))


def count_leaks():
    """Bytes and references that 10**5 calls leave behind, of which over half fail."""
    calls, watched = [], [np.dtype(kind) for kind in "fdlB"]
    for family in FAMILIES:
        for call in calls_of(family, np.random.default_rng(6)).values():
            calls.append((call.function, call.arguments))
            for name, array in call.arguments.items():
                calls.append((call.function, call.arguments | {name: array[None, None, ..., :1]}))
                watched.append(array)

    usage = usage_meter(watched)

    def after(count):
        for index in range(count):
            function, arguments = calls[index % len(calls)]
            with contextlib.suppress(ValueError, IndexError):
                function(**arguments)
        return np.array(usage())

    before = after(20 * len(calls))
    return after(10**5) - before, 10**5 // len(calls)


@unchecked
@needs_mallinfo
def test_calls_leak_nothing():
    run_code("""
        from faults.test_memory import count_leaks
        (size, objects, references), repeats = count_leaks()
        # Half of what any one of the calls would leave, if it leaked malloc's smallest block.
        assert size < 16 * repeats, (size, repeats)
        assert max(objects, abs(references)) < repeats / 2, (objects, references, repeats)
    """)


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("longer", [False, True], ids=["more sequences", "longer sequences"])
def test_memory_grows_at_most_linearly(rng, longer):
    stack, tree = random_stack(rng, ["both", "forward"], 8, 8), sk.CodeTree.balanced(50)
    weight = rng.standard_normal((49, 8))

    def peaks(factor):
        # One long sequence among short ones would make anything padded grow by the square.
        lengths = [500 * factor] + ([5 * factor] * 200 if longer else [5] * 200 * factor)
        x, offsets = random_batch(rng, lengths, 8)
        ids = rng.integers(0, 49, len(x))
        calls = [
            lambda: stack(x, offsets),
            lambda: stack.with_precision("int8").with_embedding(weight)(ids, offsets),
            lambda: stack.vjp(x, offsets).backward(x),
            lambda: sk.from_time_major(sk.to_time_major(x, offsets).values, offsets),
            lambda: sk.concat(sk.split(sk.sequence_reverse(x, offsets), offsets)),
            lambda: sk.gather_grad(sk.gather(weight, ids), ids, weight.shape, sparse=True),
            lambda: sk.hsoftmax.vjp(x, tree.paths(ids), weight).backward(),
            lambda: sk.hsoftmax.log_probs(x, tree, weight),
            lambda: sk.hsoftmax.topk(x, tree, weight, k=3),
        ]
        return np.array([peak_bytes(call) for call in calls])

    assert (peaks(10) < 11 * peaks(1)).all()


# In the tests below, the untouched pages of np.zeros take no memory.


@needs_linux
def test_rearranging_past_32_bits():
    values = np.zeros((2**16 + 2, 2**15), np.uint8)
    values[-2:] = [[1], [2]]
    offsets = [0, 2**16, 2**16 + 2]
    assert sk.sequence_reverse(values, offsets)[-3:, -1].tolist() == [0, 2, 1]
    assert sk.to_time_major(values, offsets).values[:4, -1].tolist() == [0, 1, 0, 2]
    assert sk.pad(values, range(0, 2**16 + 3, 2))[-1, :, -1].tolist() == [1, 2]
    lengths = np.r_[np.zeros(2**15, int), 2]
    assert_same(sk.unpad(values.reshape(-1, 2, 2**15), lengths).values, values[-2:])


@needs_linux
def test_a_gru_reads_past_32_bits(rng):
    gru, x = random_gru(rng, 2**12, 1), np.zeros((2**19 + 2, 2**12), np.float32)
    x[-2:] = rng.standard_normal((2, 2**12))
    y = gru(x, np.r_[0 : len(x) + 1 : 2]).y
    assert_close(y[-2:], reference.run(gru, x[-2:], [0, 2])[0])


@needs_linux
def test_weights_past_32_bits(rng):
    weight, x = np.zeros((2**25 + 1, 64), np.float32), rng.standard_normal((1, 64))
    weight[-1], paths = x[0] / 50, sk.Paths([[2**25]], [[0]])
    loss, backward = sk.hsoftmax.vjp(x, paths, weight)
    assert_close(loss, np.logaddexp(0, x @ weight[-1]))
    assert_close(backward().weight[-1], x[0] / (1 + np.exp(-x @ weight[-1])))


@needs_linux
def test_a_row_too_long_for_blas_is_split():
    row = np.zeros((1, 2**31 + 5), np.float32)
    row[0, [0, -1]] = 1, 2
    assert_close(sk.hsoftmax.loss(row, sk.Paths([[0]], [[0]]), row), [np.logaddexp(0, 5)])


def test_more_classes_than_blas_can_stride_over_are_refused():
    with pytest.raises(ValueError, match="cannot list 2147483648 classes"):
        sk.hsoftmax.log_probs(np.empty((0, 0)), sk.CodeTree.balanced(2**31), np.empty((2**31, 0)))

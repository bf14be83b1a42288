"""The ragged and indexing calls beside other Python threads. A crash must fail only one test."""

import pytest

from support import numpy_keeps_the_gil, run_code

REFILL = """
    import contextlib, threading, time
    import numpy as np, seqkern as sk

    def keep_refilling(part, wrong):
        right = part.copy()

        def refill():
            while True:
                for value in (np.full_like(right, wrong), right):
                    # An assignment may move single bytes, and so show numbers in between.
                    np.bitwise_or(value, value, out=part)
                    time.sleep(1e-4)

        threading.Thread(target=refill, daemon=True).start()

    def repeat(check, error):
        end = time.monotonic() + 0.04
        while time.monotonic() < end:
            with contextlib.suppress(error):
                check()
"""


@pytest.mark.parametrize(("wrong", "dtype"), [(-1, "i8"), (10**9, "i8"), (-(10**9), "i4")])
def test_refilled_indices_are_used_as_checked(wrong, dtype):
    run_code(
        REFILL
        + f"""
    index = np.full(100_000, 5, "{dtype}")
    keep_refilling(index[-25_000:], {wrong})
    for width in (1, 16):
        table, rows = np.zeros((1000, width)), np.ones((len(index), width))
        table[[5, -1]] = 1

        def gathers():
            assert sk.gather(table, index).all()
            assert sk.gather(table, index, out=rows * 0).all()
            assert sk.gather(table.astype(">f8"), index).all()
            assert sk.gather_nd(table, index[:, None]).all()

        def gradients():
            assert sk.gather_grad(rows, index, table.shape)[[5, -1]].sum() == rows.size
            assert sk.gather_grad(rows.T, index, table.T.shape, 1).sum() == rows.size
            assert sk.gather_grad(rows, index, table.shape, sparse=True).values.sum() == rows.size

        def all_or_nothing():
            target = np.zeros_like(table)
            try:
                sk.scatter_add(target, index, rows)
            finally:
                assert target[[5, -1]].sum() == target.sum() in (0, rows.size)

        for check in (gathers, gradients, all_or_nothing):
            repeat(check, IndexError)
    """
    )


def test_refilled_offsets_lengths_and_masks_are_used_as_checked():
    run_code(
        REFILL
        + """
    offsets, lengths, mask = np.arange(0, 100_001, 4), np.full(25_000, 4), np.ones((25_000, 4), "?")
    x, weights = np.ones((100_000, 3)), np.ones((3, 1, 3))
    for part, wrong in (offsets, 10**9), (lengths, 10**9), (mask, False):
        keep_refilling(part[-5000:], wrong)

    def whole(batch):
        assert batch.values.all() and len(batch.values) == batch.offsets[-1]

    for check in (
        lambda: whole(sk.unpad(x.reshape(-1, 4, 3), lengths)),
        lambda: whole(sk.unpad(x.reshape(-1, 4, 3), mask=mask)),
        lambda: whole(sk.unpad(sk.pad(x, offsets), lengths)),
        lambda: sk.sequence_reverse(x, offsets),
        lambda: sk.from_time_major(sk.to_time_major(x, offsets).values, offsets),
        lambda: sk.search_grnn(x, offsets, weights, weights[..., :1]),
        lambda: sk.dynamic_gru(x, offsets, weights[0]),
    ):
        repeat(check, ValueError)
    """
    )


@numpy_keeps_the_gil
def test_short_calls_keep_the_gil():
    run_code("""
        import sys, threading
        import numpy as np, seqkern as sk

        x, offsets, index = np.ones((6, 3)), np.array([0, 2, 6]), np.array([5, -1, 0, 1, 1, 2])
        padded, lengths, mask = np.ones((2, 4, 3)), np.array([2, 4]), np.ones((2, 4), bool)
        target, weights, state = x.copy(), np.ones((3, 1, 3)), np.ones((6, 1))
        calls = [
            lambda: sk.concat([x, x]),
            lambda: sk.pad(x, offsets),
            lambda: sk.unpad(padded, lengths),
            lambda: sk.unpad(padded, mask=mask),
            lambda: sk.sequence_reverse(x, offsets),
            lambda: sk.to_time_major(x, offsets),
            lambda: sk.gather(x, index),
            lambda: sk.gather_nd(x, index[:, None]),
            lambda: sk.gather_grad(x, index, (6, 3)),
            lambda: sk.gather_grad(x, index, (6, 3), sparse=True),
            lambda: sk.scatter_add(target, index, x),
            lambda: sk.gru_unit(x, state, weights[0]),
            lambda: sk.dynamic_gru(x, offsets, weights[0]),
        ]
        for call in calls:
            call()
        # With so long an interval, the other thread runs only if this one lets go.
        sys.setswitchinterval(100)
        gate, seen = threading.Lock(), []
        gate.acquire()
        threading.Thread(target=lambda: seen.append(gate.acquire())).start()
        gate.release()
        for number, call in enumerate(calls):
            for _ in range(5000):
                call()
            assert not seen, number
    """)

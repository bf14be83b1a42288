"""gru_unit beside Paddle's own kernel, called without its Python wrappers."""

from functools import partial

import numpy as np
import paddle

import seqkern as sk

from ..timing import Call, Table, race
from ..workloads import normal


def unit_calls(rows: int, hidden: int, dtype: str = "float32") -> dict[str, Call]:
    shapes = (rows, 3 * hidden), (rows, hidden), (hidden, 3 * hidden), (1, 3 * hidden)
    arrays, tanh, sigmoid = [normal(shape, dtype) * hidden**-0.5 for shape in shapes], 2, 1
    calls = {
        "seqkern": partial(sk.gru_unit, *arrays),
        "Paddle": partial(
            paddle._C_ops.gru_unit, *map(paddle.to_tensor, arrays), tanh, sigmoid, False
        ),
    }
    np.testing.assert_allclose(calls["seqkern"]()[0], calls["Paddle"](), atol=1e-5)
    return calls


def gru_unit(threads: int) -> Table:
    paddle.base.core.set_num_threads(threads)
    table = Table("gru_unit")
    for rows, hidden in ((8, 16), (1, 100), (1, 256), (4, 256), (16, 256), (5, 500), (256, 128)):
        with paddle.no_grad():
            table.add(f"{rows} x {hidden}", race(unit_calls(rows, hidden)))
    return table

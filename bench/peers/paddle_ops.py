"""gru_unit beside Paddle's own kernel, called without its Python wrappers."""

from functools import partial

import numpy as np
import paddle

import seqkern as sk

from ..timing import Table, race
from ..workloads import normal


def gru_unit(threads: int) -> Table:
    paddle.base.core.set_num_threads(threads)
    table = Table("gru_unit")
    for rows, hidden in ((8, 16), (1, 100), (1, 256), (4, 256), (16, 256), (5, 500), (256, 128)):
        shapes = (rows, 3 * hidden), (rows, hidden), (hidden, 3 * hidden), (1, 3 * hidden)
        arrays = [normal(shape) * hidden**-0.5 for shape in shapes]
        tanh, sigmoid = 2, 1
        calls = {
            "seqkern": partial(sk.gru_unit, *arrays),
            "Paddle": partial(
                paddle._C_ops.gru_unit, *map(paddle.to_tensor, arrays), tanh, sigmoid, False
            ),
        }
        np.testing.assert_allclose(calls["seqkern"]()[0], calls["Paddle"](), atol=1e-5)
        with paddle.no_grad():
            table.add(f"{rows} x {hidden}", race(calls))
    return table

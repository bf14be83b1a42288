"""asv suites for the recurrent and dense layers."""

import numpy as np

import seqkern as sk

from .workloads import CELLS, WIDTHS, WORKLOADS, gru_weights, layer_of, normal


class Inference:
    params = (
        list(CELLS),
        list(WORKLOADS | WIDTHS),
        ["float32", "float64", "int16", "int8"],
        [1, 2],
    )
    param_names = ("cell", "workload", "dtype", "threads")

    def setup(self, cell: str, name: str, dtype: str, threads: int) -> None:
        sk.set_num_threads(threads)
        precision, dtype = (dtype, "float32") if "int" in dtype else ("full", dtype)
        weights, self.x, self.offsets = (WORKLOADS | WIDTHS)[name].build(dtype, cell)
        self.layer = layer_of(weights, precision)

    def time_call(self, *_: object) -> None:
        self.layer(self.x, self.offsets)

    def peakmem_final_state(self, *_: object) -> None:
        self.layer.final_state(self.x, self.offsets)


class Training:
    params = (list(CELLS), list(WORKLOADS), [1, 2])
    param_names = ("cell", "workload", "threads")

    def setup(self, cell: str, name: str, threads: int) -> None:
        sk.set_num_threads(threads)
        self.weights, self.x, self.offsets = WORKLOADS[name].build(cell=cell)
        self.grad_y = normal((len(self.x), WORKLOADS[name].hidden))

    def time_gradients(self, *_: object) -> None:
        layer_of(self.weights).vjp(self.x, self.offsets).backward(self.grad_y)

    peakmem_gradients = time_gradients


class Error:
    params = (list(WORKLOADS), ["full", "int16", "int8"])
    param_names = ("workload", "precision")
    unit = "largest difference from float64"

    def track_state(self, name: str, precision: str) -> float:
        weights, x, offsets = WORKLOADS[name].build()
        exact = sk.GRU(*(w.astype(np.float64) for w in weights))
        return float(
            abs(sk.GRU(*weights, precision=precision)(x, offsets).y - exact(x, offsets).y).max()
        )


class Latency:
    params = ([16, 48, 256],)
    param_names = ("hidden",)

    def setup(self, hidden: int) -> None:
        self.weights = gru_weights(hidden, hidden)
        self.gru, (self.x, self.h) = sk.GRU(*self.weights), normal((2, hidden))
        self.unit = normal((8, 3 * hidden)), normal((8, hidden)), self.weights[1].T.copy()

    def time_step(self, _: int) -> None:
        self.gru.step(self.x, self.h)

    def time_construct(self, _: int) -> None:
        sk.GRU(*self.weights)

    def time_gru_unit(self, _: int) -> None:
        sk.gru_unit(*self.unit)


class Dense:
    params = ([1, 1000], [2, 100, 512], ["full", "int8"])
    param_names = ("rows", "outputs", "precision")

    def setup(self, rows: int, outputs: int, precision: str) -> None:
        self.dense = sk.Dense(normal((outputs, 256)) / 16, activation="relu", precision=precision)
        self.x = normal((rows, 256))

    def time_call(self, *_: object) -> None:
        self.dense(self.x)

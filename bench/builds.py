"""Time the same calls in several builds of seqkern, such as GCC's and Clang's, on one thread.

    python bench/builds.py "gcc/bin/python" "clang/bin/python" "wine python.exe"

Each argument is a command that starts a Python. The builds take turns, and each time is given as a
multiple of the first build's. It runs wherever a wheel does.
"""

import importlib.util
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

ROUNDS, SECONDS_EACH = 3, 0.04
# Whether glibc returns a call's memory, to fault it in again, is luck that would hide the compiler.
UNTRIMMED = dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"], str(1 << 25))


def calls() -> Iterator[tuple[str, Callable[[], object]]]:
    import numpy as np

    import seqkern as sk

    sk.set_num_threads(1)
    rng = np.random.default_rng(0)

    def noise(*shape: int) -> np.ndarray:
        return (rng.normal(size=shape) / shape[-1] ** 0.5).astype("f")

    for precision in "full", "int16", "int8":
        dense = sk.Dense(noise(512, 512), noise(512), activation="tanh", precision=precision)
        yield f"Dense 512, 120 rows, {precision}", partial(dense, noise(120, 512))
        for kind, gates, width in (sk.GRU, 3, 128), (sk.LSTM, 4, 100):
            layer = kind(*noise(2, gates * width, width), precision=precision)
            name = f"{kind.__name__} {width}"
            yield f"{name}, a batch, {precision}", partial(layer, noise(48, 12, width))
            yield f"{name}, a clip, {precision}", partial(layer, noise(200, width))
    for width in 8, 128:
        gru, h = sk.GRU(*noise(2, 3 * width, width)), noise(1, width)
        yield f"GRU {width}, a step", partial(gru.step, noise(1, width), h)
        x = noise(64, 12, width)
        yield f"GRU {width}, training", partial(lambda gru, x: gru.vjp(x).backward(x), gru, x)
    yield "LSTM 8, a batch", partial(sk.LSTM(*noise(2, 32, 8)), noise(500, 12, 8))
    doubles = sk.LSTM(*noise(2, 256, 64).astype(float))
    yield "LSTM 64, float64", partial(doubles, noise(48, 12, 64).astype(float))
    x, offsets, labels = noise(2000, 20), np.arange(0, 2001, 20), rng.integers(0, 20, 2000)
    yield "CRF loss", partial(sk.crf.loss, x, offsets, labels, noise(20, 20))
    yield "CRF decoding", partial(sk.crf.decode, x, offsets, noise(20, 20))
    yield "pooling", partial(sk.sequence_pool, noise(2000, 100), offsets)
    tree, weight = sk.CodeTree.balanced(5000), noise(4999, 64)
    yield "tree log_probs", partial(sk.hsoftmax.log_probs, noise(16, 64), tree, weight)
    yield "tree topk", partial(sk.hsoftmax.topk, 30 * noise(16, 64), tree, weight, k=10)
    yield "Adam", partial(sk.optim.Adam([noise(10**5)], 0.1).step, [noise(10**5)])
    if importlib.util.find_spec("onnxruntime"):
        yield from plan_calls(noise)


def plan_calls(noise: Callable[..., object]) -> Iterator[tuple[str, Callable[[], object]]]:
    import numpy as np
    import onnx.parser

    import seqkern.onnx

    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 14]>
        g (float[1, 16, 33] x, float[16, 4, 3] w) => (float[1, 16, 16] y) {
            c = Conv <group = 4, strides = [2]> (x, w)  t = Transpose <perm = [0, 2, 1]> (c)
            s = Sigmoid (t)  m = Mul (s, c)  y = Softmax (m)
        }""")
    model.graph.input.pop()
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise(16, 4, 3), "w"))
    plan = seqkern.onnx.StreamingModel(model, {"x": noise(1, 16, 33)}, {})
    arguments = {"x": noise(64, 16, 33)}, np.zeros((64, 0), "f"), np.arange(64)
    yield "a plan, 64 streams", partial(plan.step_streams, *arguments)


def best_seconds(call: Callable[[], object]) -> float:
    best, repeats, end = float("inf"), 1, time.perf_counter() + SECONDS_EACH
    while (start := time.perf_counter()) < end or repeats == 1:
        for _ in range(repeats):
            call()
        best = min(best, (time.perf_counter() - start) / repeats)
        repeats = max(2, int(2e-4 / best))  # far longer than any clock's tick
    return best


def main(commands: list[str]) -> None:
    os.environ.update(UNTRIMMED)
    times: list[dict[str, float]] = [{} for _ in commands]
    for _ in range(ROUNDS):
        for command, best in zip(commands, times, strict=True):
            arguments = [*shlex.split(command), "-P", __file__]
            output = subprocess.run(arguments, input=b"", capture_output=True, check=True).stdout
            last_line = output.splitlines()[-1]  # under Wine, ONNX Runtime prints a notice first
            for name, seconds in json.loads(last_line).items():
                best[name] = min(seconds, best.get(name, seconds))
    for name, first in times[0].items():
        ratios = "".join(f"{each[name] / first:7.2f}x" for each in times[1:])
        print(f"{name:32}{first * 1e6:9.2f} us{ratios}")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1:])
    else:
        print(json.dumps({name: best_seconds(call) for name, call in calls()}))

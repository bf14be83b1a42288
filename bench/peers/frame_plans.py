"""What a streaming model's plan costs to make, and how far it drifts from ONNX Runtime."""

import multiprocessing
import time
from functools import partial

import numpy as np
import onnxruntime

import seqkern.onnx

from ..timing import Call, Table, duration
from .frame_runtimes import Feeds
from .frames import MODELS, first_feeds, our_sessions, outputs, state_outputs
from .onnx_session import options

PROCESSES = 3
LONG_SECONDS = 180


def once(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def first_run(model: bytes, feeds: Feeds, threads: int) -> float:
    """Return how much longer a session's first run takes than a later one."""
    run = partial(seqkern.onnx.InferenceSession(model, options(threads)).run, None, feeds)
    return once(run) - min(once(run) for _ in range(10))


def two_models(model: bytes, feeds: Feeds, states: dict[str, str]) -> list[float]:
    """Return the seconds to make a StreamingModel, and then another of the same file."""
    return [once(partial(seqkern.onnx.StreamingModel, model, feeds, states)) for _ in range(2)]


def planning(threads: int) -> Table:
    table = Table("Planning a frame")
    table.note = (
        f"The best of {PROCESSES} new processes for each file, so it includes all that the planner "
        "loads on first use."
    )
    columns = "first run, less a later one", "first StreamingModel", "second StreamingModel"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in (case for make in MODELS.values() for case in make(1)):
            given = case.model, first_feeds(case)
            times = [
                [
                    pool.apply(first_run, (*given, threads)),
                    *pool.apply(two_models, (*given, state_outputs(case))),
                ]
                for _ in range(PROCESSES)
            ]
            best = zip(columns, map(duration, np.min(times, axis=0)), strict=True)
            table.rows.append({"case": case.name.removesuffix(", a frame"), **dict(best)})
    return table


def drift(threads: int) -> Table:
    table = Table(f"The largest error against ONNX Runtime on {LONG_SECONDS} s of speech")
    table.note = (
        "The level changes every 10 s, and each runtime is fed its own states. Errors are in "
        "probabilities or gains, and for signals relative to the peak."
    )
    for model, make in MODELS.items():
        cases, row = make(LONG_SECONDS), {"case": model}
        plain = [onnxruntime.InferenceSession(case.model, options(threads)) for case in cases]
        expected = outputs(cases, plain)
        for name, sessions in our_sessions(cases, threads).items():
            row[name] = f"{np.abs(outputs(cases, sessions) - expected).max():.1e}"
        table.rows.append(row)
    return table

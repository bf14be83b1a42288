"""Small streaming models a frame at a time, for one stream and for many, beside other runtimes.

Every time is that of the whole Python call, on frames of speech with the states fed back.
"""

import itertools
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime

import seqkern as sk
import seqkern.onnx

from ..peak import Peak, read_speed
from ..timing import Call, Table, race
from . import speech_models as models
from .frame_runtimes import PEERS, Feeds, as_array
from .onnx_session import PLAIN, PRECISIONS, TIMED_FRAMES, many_turns, options
from .speech_models import Case

# Each gives a model's files, with their calls for so many seconds of speech.
MODELS: dict[str, Callable[[int], list[Case]]] = {
    "GTCRN": lambda seconds: [models.gtcrn_frames(seconds)],
    "Silero VAD": lambda seconds: [models.silero_frames(seconds)],
    "DTLN, both files": models.dtln_frames,
    "wake word": lambda seconds: [models.wake_word_frames(seconds)],
}
BATCHED = "Silero VAD", "wake word"  # the other files are fixed at a batch of 1
STORED, LIVE, DRAWS = 1000, 256, 16
COUNTS = 1, 2, 3, 4, 7, 8, 9, 16, 17, 64
GROUP = 48  # the most streams that share one reading of the weights
UNLOADED = "cannot load it"

# Takes a row of frames for each of some streams, and those streams. Returns their first outputs.
Step = Callable[[np.ndarray, np.ndarray], Any]


def first_feeds(case: Case, batch: int = 1) -> Feeds:
    """Return a first call's feeds, the frame first. Silero's state has its batch on axis 1."""
    (name, frame), *fixed = case.calls[0].items()
    states = {key: state.repeat(batch, 1) for key, state in case.states.items()}
    return {name: frame.repeat(batch, 0), **dict(fixed), **states}


def state_outputs(case: Case) -> dict[str, str]:
    outputs = [value.name for value in onnx.load_from_string(case.model).graph.output]
    return dict(zip(case.states, outputs[1:], strict=True))


def streaming(case: Case, precision: str = "full") -> seqkern.onnx.StreamingModel:
    feeds, states = first_feeds(case), state_outputs(case)
    return seqkern.onnx.StreamingModel(case.model, feeds, states, precision=precision)


def our_sessions(cases: list[Case], threads: int) -> dict[str, list[Any]]:
    make = seqkern.onnx.InferenceSession
    return {
        name: [make(case.model, options(threads), precision=precision) for case in cases]
        for name, precision in PRECISIONS.items()
    }


def their_sessions(cases: list[Case], batch: int = 1) -> dict[str, list[Any]]:
    """Return a session of each file, on one thread, for each peer that can load them."""
    sessions = {PLAIN: [onnxruntime.InferenceSession(case.model, options(1)) for case in cases]}
    for name, peer in PEERS.items():
        try:
            sessions[name] = [peer(case.model, first_feeds(case, batch)) for case in cases]
        except ImportError:
            raise SystemExit(f"{name} is not installed: pip install openvino tract") from None
        except Exception as error:  # their errors have no base class of their own
            reason = " ".join(str(error).partition("Stack backtrace")[0].split())
            print(f"{name} cannot load {cases[0].name!r}: {reason}", file=sys.stderr)
    return sessions


def outputs(cases: list[Case], sessions: Iterable[Any]) -> np.ndarray:
    """Run each file through its speech, and return all the scaled results end to end."""
    pairs = zip(cases, sessions, strict=True)
    return np.concatenate([case.scale(np.array(case.run(each))).ravel() for case, each in pairs])


def cell(seconds: float, plain: float) -> str:
    return f"{seconds * 1e6:.3g} µs, {plain / seconds:.1f}x"


def floor_share(cases: list[Case], seconds: float, peak: Peak, many: bool) -> str:
    """Return the least time that a float32 frame could take as a share of `seconds`, and why."""
    plans = [streaming(case)._planned for case in cases]
    sizes = [4 * plan.weights for plan in plans]
    peak.measure()
    computing = 2 * sum(plan.multiply_adds for plan in plans) / peak.flops
    if many:  # each file serves all the streams before the next, so has the cache to itself
        reading = sum(size / read_speed(size) for size in sizes) / GROUP
    else:
        reading = sum(sizes) / read_speed(sum(sizes))
    floor, reason = max((computing, "multiply-adds"), (reading, "weights"))
    return f"{floor / seconds:.0%} of {floor * 1e6:.3g} µs, {reason}"


def play(cases: list[Case], sessions: list[Any]) -> Call:
    """Return a call that takes one stream through its next frames, each frame by every file."""
    states = [case.states for case in cases]
    frames = itertools.cycle(zip(*(case.calls for case in cases), strict=True))

    def call() -> None:
        for frame in itertools.islice(frames, TIMED_FRAMES):
            for k, feeds in enumerate(frame):
                _, *rest = sessions[k].run(None, feeds | states[k])
                states[k] = dict(zip(states[k], rest, strict=False))

    return call


def one_stream(threads: int) -> Table:
    table, peak = Table("A frame of one stream, by InferenceSession.run"), Peak(1)
    table.note = (
        "The time of a frame, the speed-up over ONNX Runtime, and in brackets the largest error on "
        "10 s of speech: in probabilities or gains, and for signals relative to the peak. The "
        "floor is the larger of the multiply-adds at the peak and the weights at the speed of the "
        "cache that holds them. The peers and the floor have one thread. OpenVINO and tract get "
        "fixed shapes, and Silero's rate as a constant."
    )
    for model, make in MODELS.items():
        cases = make(models.SECONDS)
        sessions = their_sessions(cases) | our_sessions(cases, threads)
        results = {name: outputs(cases, each) for name, each in sessions.items()}
        calls = {name: play(cases, each) for name, each in sessions.items()}
        seconds = {name: each / TIMED_FRAMES for name, each in many_turns(calls, 1).items()}
        row = {"case": model, PLAIN: f"{seconds[PLAIN] * 1e6:.3g} µs"}
        row |= dict.fromkeys([*PRECISIONS, *PEERS], UNLOADED)
        for name in sessions.keys() - {PLAIN}:
            error = np.abs(results[name] - results[PLAIN]).max()
            row[name] = f"{cell(seconds[name], seconds[PLAIN])} ({error:.0e})"
        for name in PRECISIONS:
            verdicts = [verdict for each in sessions[name] for verdict in each.plans.values()]
            if not all(verdict.startswith("planned") for verdict in verdicts):
                row[name] += ", not planned"
        row["float32's share of its floor"] = floor_share(cases, seconds["float32"], peak, False)
        table.rows.append(row)
    return table


def planned_step(case: Case, precision: str) -> Step:
    model, name = streaming(case, precision), next(iter(case.calls[0]))
    states = model.initial_state[None].repeat(STORED, 0)
    return lambda frames, streams: model.step_streams({name: frames}, states, streams)


def looped_step(case: Case, session: Any) -> Step:
    """Return a step that makes a call for each stream, whose feeds hold its states."""
    name, stored = next(iter(case.calls[0])), [first_feeds(case) for _ in range(STORED)]

    def step(frames: np.ndarray, streams: np.ndarray) -> list[np.ndarray]:
        results = []
        for frame, stream in zip(frames, streams.tolist(), strict=True):
            feeds = stored[stream]
            feeds[name] = frame
            result, *states = session.run(None, feeds)
            feeds.update(zip(case.states, states, strict=False))
            results.append(result)
        return results

    return step


def batched_step(case: Case, session: Any) -> Step:
    """Return a step that gathers the streams' states, makes one call, and scatters them."""
    name, stored = next(iter(case.calls[0])), first_feeds(case, STORED)

    def step(frames: np.ndarray, streams: np.ndarray) -> np.ndarray:
        gathered = {key: stored[key].take(streams, 1) for key in case.states}
        result, *states = session.run(None, stored | gathered | {name: frames[:, 0]})
        for key, state in zip(case.states, states, strict=True):
            stored[key][:, streams] = as_array(state)
        return result

    return step


def draw_ticks(case: Case, live: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Draw the frames and the streams of some ticks. Every file gets the same streams."""
    frames = np.array([next(iter(feeds.values())) for feeds in case.calls])
    rng = np.random.default_rng(0)
    draws = [rng.permutation(STORED)[:live] for _ in range(DRAWS)]
    return [(rng.choice(frames, live), streams) for streams in draws]


def ticking(steps: Iterable[Step], ticks: list[list[Any]], one_by_one: bool = False) -> Call:
    """Return a call that takes each file's step through its next tick."""
    rows = range(len(ticks[0][0][1]))
    parts = [slice(row, row + 1) for row in rows] if one_by_one else [slice(None)]
    files = [
        (step, itertools.cycle([[(x[part], ids[part]) for part in parts] for x, ids in each]))
        for step, each in zip(steps, ticks, strict=True)
    ]

    def call() -> None:
        for step, upcoming in files:
            for frames, streams in next(upcoming):
                step(frames, streams)

    return call


def our_tick(cases: list[Case], ticks: list[Any], precision: str, one_by_one: bool = False) -> Call:
    return ticking([planned_step(case, precision) for case in cases], ticks, one_by_one)


def many_streams(threads: int) -> Table:
    if threads > 1:
        return thread_gain(threads)
    table, peak = Table(f"A frame of {LIVE} streams out of {STORED:,}, by step_streams"), Peak(1)
    table.note = (
        "The time for each stream, states included, and the speed-up over ONNX Runtime with a call "
        "a frame. Each tick has other streams. OpenVINO and tract take a batch where the file "
        f"allows one and that is quicker. In the floor, {GROUP} streams share the weights."
    )
    for model, make in MODELS.items():
        cases = make(models.SECONDS)
        ticks = [draw_ticks(case, LIVE) for case in cases]
        calls = {name: our_tick(cases, ticks, each) for name, each in PRECISIONS.items()}
        for name, each in their_sessions(cases).items():
            calls[name] = ticking(map(looped_step, cases, each), ticks)
        if model in BATCHED:
            for name, each in their_sessions(cases, LIVE).items():
                calls[f"{name}'s batch"] = ticking(map(batched_step, cases, each), ticks)
        seconds = {name: each / LIVE for name, each in many_turns(calls, 1).items()}
        for name in PEERS.keys() & seconds.keys():
            seconds[name] = min(seconds[name], seconds.pop(f"{name}'s batch", np.inf))
        row = {"case": model, PLAIN: f"{seconds[PLAIN] * 1e6:.3g} µs"}
        row |= dict.fromkeys([*PRECISIONS, f"{PLAIN}'s batch"], "the file allows none")
        row |= dict.fromkeys(PEERS, UNLOADED)
        row |= {name: cell(seconds[name], seconds[PLAIN]) for name in seconds if name != PLAIN}
        row["float32's share of its floor"] = floor_share(cases, seconds["float32"], peak, True)
        table.rows.append(row)
    return table


def thread_gain(threads: int) -> Table:
    def on_threads(count: int, call: Call) -> None:
        sk.set_num_threads(count)
        call()

    table = Table(f"The gain from threads on {LIVE} streams out of {STORED:,}")
    table.note = "The time for each stream, and the speed-up over one thread."
    for model, make in MODELS.items():
        cases, row = make(models.SECONDS), {"case": model}
        ticks = [draw_ticks(case, LIVE) for case in cases]
        for name, precision in PRECISIONS.items():
            call = our_tick(cases, ticks, precision)
            seconds = race({count: partial(on_threads, count, call) for count in (1, threads)})
            row[name] = f"{seconds[threads] / LIVE * 1e6:.3g} µs, "
            row[name] += f"{seconds[1] / seconds[threads]:.2f}x"
        table.rows.append(row)
    return table


def few_streams(threads: int) -> Table:
    table = Table("One call of step_streams, by its number of streams")
    table.note = "The call's time, and its speed-up over a call for each of the same streams."
    sk.set_num_threads(threads)
    for model, make in MODELS.items():
        cases = make(models.SECONDS)
        for name, precision in PRECISIONS.items():
            row = {"case": f"{model}, {name}"}
            for count in COUNTS:
                ticks = [draw_ticks(case, count) for case in cases]
                calls = {apart: our_tick(cases, ticks, precision, apart) for apart in (False, True)}
                together, apart = race(calls, rounds=8, budget=0.01, settle=0).values()
                row[str(count)] = f"{together * 1e6:,.1f} µs, {apart / together:.2f}x"
            table.rows.append(row)
    return table

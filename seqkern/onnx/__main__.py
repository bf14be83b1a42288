"""List the nodes of an ONNX model that seqkern would run, and each precision's speed and error."""

import argparse
import math
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
import onnxruntime

from seqkern._types import Array, Precision
from seqkern.onnx import InferenceSession
from seqkern.onnx._inputs import random_inputs, stored_inputs

_PLAIN = "ONNX Runtime"
# The sessions take turns, so that all meet the same noise. That takes about five seconds in all.
_ROUNDS, _SECONDS_PER_TURN, _MOST_SECONDS = 5, 0.15, 4
# Long enough for the idle threads of the session before to stop spinning.
_SETTLE_SECONDS = 0.08


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(size.strip().isdecimal() and int(size) for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not like input=1,100,40")
    return name, tuple(map(int, sizes.split(",")))


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m seqkern.onnx", description=__doc__)
    parser.add_argument("model", help="an .onnx file")
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--inputs", metavar="FILE.npz", help="an array for each input, by name")
    given.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="NAME=1,100,40",
        help="the shape of one random input; may be repeated",
    )
    parser.add_argument("--threads", type=int, default=1, help="0 for all cores; default 1")
    args = parser.parse_args(arguments)
    if not 0 <= args.threads <= 1024:
        parser.error("--threads must be from 0 to 1024")
    return args


def _list_nodes(session: InferenceSession, in_integers: InferenceSession) -> None:
    always = session._outcome.replaced
    kinds = {
        name: kind + ", in integers only" * (name not in always)
        for name, kind in in_integers._outcome.replaced.items()
    }
    print(f"Nodes that seqkern runs: {len(kinds) or 'none'}")
    examples = {kind: name for name, kind in reversed(kinds.items())}
    for kind, count in Counter(kinds.values()).items():
        print(f"  {kind}: {examples[kind]}" + f" and {count - 1} more" * (count > 1))
    if session.skipped:
        print("Left to ONNX Runtime:")
    for name, reason in session.skipped.items():
        print(f"  {name}: {reason}")


def _best_seconds(sessions: Mapping[str, Any], feeds: Mapping[str, Array]) -> dict[str, float]:
    best, deadline = dict.fromkeys(sessions, math.inf), time.perf_counter() + _MOST_SECONDS
    for _ in range(_ROUNDS):
        for name, session in sessions.items():
            time.sleep(_SETTLE_SECONDS)
            end = (now := time.perf_counter()) + _SECONDS_PER_TURN
            while (start := now) < end:
                session.run(None, feeds)
                best[name] = min(best[name], (now := time.perf_counter()) - start)
        if time.perf_counter() > deadline:
            break
    return best


def _difference(got: Sequence[Any], expected: Sequence[Any]) -> str:
    """The worst float output's error, and how many of the other outputs' entries changed."""
    errors, changed, entries = [], 0, 0
    for ours, theirs in zip(got, expected, strict=True):
        if not isinstance(theirs, np.ndarray):
            continue
        if ours.shape != theirs.shape:
            return "an output's shape differs"
        if theirs.dtype.kind == "f":
            differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
            worst = np.abs(ours[differs].astype(float) - theirs[differs]).max(initial=0)
            errors.append(worst / (float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0)) or 1))
        else:
            changed, entries = changed + int((ours != theirs).sum()), entries + theirs.size
    parts = [f"{np.max(errors):.1e}"] if errors else []
    return ", ".join(parts + [f"{changed} of {entries} labels differ"] * bool(entries))


def _report(args: argparse.Namespace) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = args.threads, 4
    with open(args.model, "rb"):  # for the system's own words on a missing file
        pass
    # With a fallback, ONNX Runtime would print an error and try again.
    settings: dict[str, Any] = {"providers": ["CPUExecutionProvider"], "enable_fallback": 0}
    ours = {
        precision: InferenceSession(args.model, options, precision=precision, **settings)
        for precision in get_args(Precision)
    }
    _list_nodes(ours["full"], ours["int8"])
    if not ours["int8"].replaced:
        return
    plain = onnxruntime.InferenceSession(args.model, options, **settings)
    if args.inputs:
        feeds = stored_inputs(plain.get_inputs(), args.inputs)
    else:
        feeds = random_inputs(plain.get_inputs(), dict(args.shape))
    shapes = ", ".join(f"{name} {array.shape}" for name, array in feeds.items())
    try:
        ours["full"].run(None, feeds)  # first: an older ONNX Runtime aborts on some wrong shapes
        expected = plain.run(None, feeds)
    except Exception as error:
        advice = "" if args.inputs else "; give --shape, or real ones with --inputs"
        raise ValueError(f"it does not run on the inputs {shapes}{advice}: {error}") from None
    threads = {0: "all cores", 1: "one thread"}.get(args.threads, f"{args.threads} threads")
    print(f"\nOn {threads}, with {args.inputs or 'random inputs'}: {shapes}", flush=True)
    seconds = _best_seconds({_PLAIN: plain} | ours, feeds)
    print(f"{'':12} {'ms a run':>10} {'speed-up':>9}  largest error / largest output")
    print(f"{_PLAIN:12} {seconds[_PLAIN] * 1e3:10.3f}")
    for name, session in ours.items():
        difference = _difference(session.run(None, feeds), expected)
        speedup = seconds[_PLAIN] / seconds[name]
        print(f"{name:12} {seconds[name] * 1e3:10.3f} {speedup:8.2f}x  {difference}")


def main(arguments: Sequence[str] | None = None) -> None:
    args = _parse(arguments)
    try:
        _report(args)
    except OSError as error:
        sys.exit(f"{error.filename or args.model}: {error.strerror}")
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        sys.exit(f"{args.model}: {' '.join(str(error).split()) or type(error).__name__}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

"""Show what seqkern would run of an ONNX model, and each precision's speed and error."""

import argparse
import json
import math
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import onnxruntime

from seqkern._adapter_api import Array, Precision
from seqkern.onnx import InferenceSession
from seqkern.onnx._inputs import inputs_cast_to_integers, made_up_inputs, stored_inputs

_PLAIN = "ONNX Runtime"
# The sessions take turns, so that all meet the same noise. That takes about five seconds in all.
_ROUNDS, _SECONDS_PER_TURN, _MOST_SECONDS = 5, 0.15, 4
# Long enough for the idle threads of the session before to stop spinning.
_SETTLE_SECONDS = 0.08
# Few, to keep the report quick and short.
_PROFILED_RUNS, _LISTED_OPERATORS = 3, 6
_LISTED_PRODUCTS = 5
# An error above _NOTICED_ERROR can be heard or seen, so it needs a speed-up of _WORTHWHILE_GAIN.
_NOTICED_ERROR, _WORTHWHILE_GAIN = 0.01, 1.5
_OUR_OPERATORS = "Product", "Recurrent"


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(size.strip().isdecimal() and int(size) for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not like input=1,100,40")
    return name, tuple(map(int, sizes.split(",")))


def _named_values(text: str) -> tuple[str, list[str]]:
    name, _, values = text.rpartition("=")
    if not name or not values:
        raise argparse.ArgumentTypeError(f"{text!r} is not like sr=16000")
    return name, [value.strip() for value in values.split(",")]


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m seqkern.onnx", description=__doc__)
    parser.add_argument("model", help="an .onnx file")
    parser.add_argument("--inputs", metavar="FILE.npz", help="an array for each input, by name")
    parser.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="NAME=1,100,40",
        help="the shape of one made-up input; may be repeated",
    )
    parser.add_argument(
        "--value",
        type=_named_values,
        action="append",
        default=[],
        metavar="NAME=16000",
        help="one number that fills an input, or all of its numbers; may be repeated",
    )
    parser.add_argument("--threads", type=int, default=1, help="0 for all cores; default 1")
    args = parser.parse_args(arguments)
    if args.inputs and (args.shape or args.value):
        parser.error("--inputs cannot go with --shape or --value")
    if not 0 <= args.threads <= 1024:
        parser.error("--threads must be from 0 to 1024")
    return args


def _list_nodes(session: InferenceSession, in_integers: InferenceSession) -> None:
    """Print the nodes that seqkern runs, by kind, and why it leaves the skipped ones."""
    always = session._seqkern_prepared.outcome.replaced
    kinds = {
        name: kind + ", in integers only" * (name not in always)
        for name, kind in in_integers._seqkern_prepared.outcome.replaced.items()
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
    """Time the sessions in turns, and give each one's fastest run."""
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


def _difference(got: Sequence[Any], expected: Sequence[Any]) -> tuple[float, str]:
    """Give the worst relative error or share of changed labels, and the words that report it."""
    errors, changed, entries, not_finite = [], 0, 0, 0
    for ours, theirs in zip(got, expected, strict=True):
        if not isinstance(theirs, np.ndarray):
            continue
        if ours.shape != theirs.shape:
            return math.inf, "an output's shape differs"
        if theirs.dtype.kind == "f":
            if ((finite := np.isfinite(theirs)) != np.isfinite(ours)).any():
                return math.inf, "some numbers are finite in only one of the two"
            not_finite += int((~finite).sum())
            if finite.any():
                worst = np.abs(ours[finite].astype(float) - theirs[finite]).max()
                errors.append(worst / (float(np.abs(theirs[finite]).max()) or 1))
        else:
            changed, entries = changed + int((ours != theirs).sum()), entries + theirs.size
    parts = [f"{max(errors):.1e}"] if errors else []
    parts += [f"{not_finite} numbers are not finite, and were not compared"] * bool(not_finite)
    parts += [f"{changed} of {entries} labels differ"] * bool(entries)
    return max([*errors, changed / max(entries, 1)]), ", ".join(parts)


def _describe_rounding(name: str, session: InferenceSession, error: float, gain: float) -> None:
    """Say which formats an integer precision's products took, and whether it is worth its error."""
    formats = session.formats()
    firsts = Counter(next(iter(shares)) for shares in formats.values())
    print(f"\nIn {name}, products by format: " + ", ".join(f"{n} {f}" for f, n in firsts.items()))
    finer = {product: 1 - next(iter(shares.values())) for product, shares in formats.items()}
    for product, share in Counter(finer).most_common(_LISTED_PRODUCTS):
        if share >= 0.01:
            print(f"  {product}: {share:.0%} of its rows took a finer one")
    if error > _NOTICED_ERROR:
        advice = "not worth it" if gain < _WORTHWHILE_GAIN else "judge that on real data"
        print(f"  It changes the results, for {gain:.2f}x the speed of float32: {advice}.")


def _time_by_operator(path: str, threads: int, feeds: Mapping[str, Array]) -> Counter[str]:
    """Profile seqkern's float32 session, and give each operator's microseconds."""
    options = _options(threads)
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = InferenceSession(path, options, ["CPUExecutionProvider"])
        for _ in range(_PROFILED_RUNS):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text("utf-8"))
    times: Counter[str] = Counter()
    for event in events:
        operator = event["name"].endswith("_kernel_time") and event["args"]["op_name"]
        if operator and operator not in ("If", "Loop", "Scan"):  # their nodes count on their own
            times["seqkern" if operator in _OUR_OPERATORS else operator] += max(event["dur"], 1)
    return times


def _options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return options


def _feeds_for(plain: Any, args: argparse.Namespace) -> tuple[dict[str, Array], dict[str, str]]:
    """Get the inputs, and say what each one that is made up holds."""
    inputs, defaults = plain.get_inputs(), plain.get_overridable_initializers()
    if args.inputs:
        return stored_inputs(inputs, defaults, args.inputs), {}
    inputs = inputs + [each for each in defaults if each.name in dict(args.value + args.shape)]
    ids = inputs_cast_to_integers(args.model)
    return made_up_inputs(inputs, dict(args.shape), dict(args.value), ids)


def _report(args: argparse.Namespace) -> None:
    """Print the whole report: the nodes, each precision's speed and error, and a profile."""
    options = _options(args.threads)
    with open(args.model, "rb"):  # for the system's own words on a missing file
        pass
    # With a fallback, ONNX Runtime would print an error and try again.
    settings: dict[str, Any] = {"providers": ["CPUExecutionProvider"], "enable_fallback": 0}
    ours = {
        precision: InferenceSession(args.model, options, precision=precision, **settings)
        for precision in get_args(Precision)
    }
    _list_nodes(ours["full"], ours["int8"])
    plain = onnxruntime.InferenceSession(args.model, options, **settings)
    try:
        feeds, contents = _feeds_for(plain, args)
    except ValueError as error:
        if ours["int8"].replaced or args.inputs or args.shape or args.value:
            raise
        return print(f"Only a run shows whether the whole model is planned: {error}")
    shapes = ", ".join(
        f"{name} {array.shape}" + (f" of {contents[name]}" if contents else "")
        for name, array in feeds.items()
    )
    try:
        ours["full"].run(None, feeds)  # first: an older ONNX Runtime aborts on some wrong shapes
        expected = plain.run(None, feeds)
    except Exception as error:
        advice = "" if args.inputs else "; give --shape or --value, or real ones with --inputs"
        raise ValueError(f"it does not run on the inputs {shapes}{advice}: {error}") from None
    threads = {0: "all cores", 1: "one thread"}.get(args.threads, f"{args.threads} threads")
    print(f"\nOn {threads}, with {args.inputs or 'made-up inputs'}: {shapes}", flush=True)
    is_planned, verdict = ours["full"]._seqkern_plans.verdict_on(feeds)
    print(f"The whole model is {verdict}")
    if not is_planned and not ours["int8"].replaced:
        return
    seconds = _best_seconds({_PLAIN: plain} | ours, feeds)
    print(f"{'':12} {'ms a run':>10} {'speed-up':>9}  largest error / largest output")
    print(f"{_PLAIN:12} {seconds[_PLAIN] * 1e3:10.3f}")
    errors = {}
    for name, session in ours.items():
        errors[name], difference = _difference(session.run(None, feeds), expected)
        speedup = seconds[_PLAIN] / seconds[name]
        print(f"{name:12} {seconds[name] * 1e3:10.3f} {speedup:8.2f}x  {difference}")
    for name in "int16", "int8":
        _describe_rounding(name, ours[name], errors[name], seconds["full"] / seconds[name])
    if is_planned:
        return
    times = _time_by_operator(args.model, args.threads, feeds)
    parts = {name: t / times.total() for name, t in times.most_common(_LISTED_OPERATORS)}
    shares = (f"{name} {part:.0%}" for name, part in parts.items() if part >= 0.01)
    print(f"\nWhere the time goes now, in float32: {', '.join(shares)}")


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

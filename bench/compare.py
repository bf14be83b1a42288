"""Time seqkern beside its peers in one run, and print Markdown tables.

Run it from the repository's root: python -m bench.compare [section ...] [--threads 1 2]
"""

import argparse
import importlib
import os
import platform
import subprocess
import sys
from pathlib import Path

# section: the function in bench/peers that measures it
SECTIONS = {
    "gru": "recurrent.batches",
    "lstm": "recurrent.lstm_batches",
    "rates": "recurrent.rates",
    "every_width": "choices.every_width",
    "choices": "choices.wrong_choices",
    "widths": "recurrent.widths",
    "step": "recurrent.steps",
    "streams": "recurrent.streams",
    "dense": "dense.dense",
    "gru_unit": "paddle_ops.gru_unit",
    "layout": "layout.copies",
    "reverse": "layout.scalar_reverse",
    "precision": "precision.speed",
    "lstm_precision": "precision.lstm_speed",
    "accuracy": "precision.accuracy",
    "speech_accuracy": "integer_answers.speech_tasks",
    "error_growth": "integer_answers.growth",
    "training": "training.batches",
    "lstm_training": "training.lstm_batches",
    "untrimmed": "training.untrimmed",
    "lstm_untrimmed": "training.lstm_untrimmed",
    "torch_small": "training.small_calls",
    "scaling": "training.scaling",
    "gather": "indexing.grid",
    "gather_other": "indexing.special",
    "pooling": "pooling.rows",
    "bags": "pooling.bags",
    "viterbi": "crf.decoding",
    "crf": "crf.training",
    "optim": "optim.dense",
    "optim_sparse": "optim.sparse",
    "tree_loss": "trees.losses",
    "tree_predict": "trees.prediction",
    "tree_build": "trees.building",
    "tree_movielens": "tree_quality.movielens",
    "tree_text": "tree_quality.text",
    "tree_catalogue": "tree_quality.catalogue",
    "language_model": "language_model.training",
    "g2p": "examples.g2p",
    "tagger": "tagger.tagger",
    "speaker": "speaker.encoder",
    "onnx": "onnx_session.whole_models",
    "onnx_sessions": "onnx_session.making_sessions",
    "plan_rule": "plan_rule.choices",
    "nsnet2": "onnx_session.nsnet2_frame",
    "frames": "frames.one_stream",
    "frame_streams": "frames.many_streams",
    "frame_counts": "frames.few_streams",
    "frame_planning": "frame_plans.planning",
    "frame_drift": "frame_plans.drift",
    "torch_models": "torch_models.whole_models",
    "torch_step": "torch_models.steps",
    "torch_floor": "torch_floor.worst_cases",
    "torch_memory": "torch_models.frozen_memory",
    "forecasting": "forecasting.recurrent_network",
    "checkpointing": "torch_models.checkpointing",
    "classifier": "classifier.serving",
    "startup": "startup.startup",
    "sweep": "sweep.report.worst",
    "sweep_limits": "sweep.limits.limits",
    "schedule": "schedule.occupancy",
}
# By default, only these are measured on two threads as well as on one.
THREADED = (
    "gru",
    "lstm",
    "dense",
    "training",
    "lstm_training",
    "gather",
    "bags",
    "crf",
    "optim",
    "tree_loss",
    "language_model",
    "g2p",
    "tagger",
    "untrimmed",
    "lstm_untrimmed",
    "torch_models",
    "torch_floor",
    "forecasting",
    "classifier",
    "onnx",
    "nsnet2",
    "frame_streams",
    "sweep",
)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
OPENBLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()


def run_section(section: str, threads: int) -> None:
    module, function = SECTIONS[section].rsplit(".", 1)
    table = getattr(importlib.import_module(f"bench.peers.{module}"), function)(threads)
    table.title += ", one thread" if threads == 1 else f", {threads} threads"
    print(f"\n{table.markdown()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default all")
    parser.add_argument("--threads", type=int, nargs="+", help="default 1, and 2 for some sections")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    if args.here:
        return run_section(args.sections[0], args.threads[0])

    import seqkern as sk

    print(f"{cpu_name()}; {sk.info()}", flush=True)
    # Each table gets a process, since some peers read their thread count only at start-up.
    for section in args.sections or SECTIONS:
        for threads in map(str, args.threads or ([1, 2] if section in THREADED else [1])):
            command = [sys.executable, "-m", "bench.compare", section, "--here"]
            environment = os.environ | dict.fromkeys(THREAD_VARIABLES, threads)
            # Some machines set these, which would hold NumPy to slower kernels.
            environment = {k: v for k, v in environment.items() if k not in OPENBLAS_OVERRIDES}
            subprocess.run([*command, "--threads", threads], env=environment, check=True)


if __name__ == "__main__":
    main()

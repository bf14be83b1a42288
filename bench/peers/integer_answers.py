"""What int16 and int8 do to the answers of trained speech models, in each task's own terms."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import seqkern as sk
import seqkern.onnx
from examples import speaker_embedding as speaker

from ..timing import Table
from . import speech_models as models

INTEGERS = ("int16", "int8")
LONG_LEVELS = (-20, -50, -35, -60, -28, -45, -25, -40) * 3  # dBFS, for 10 s each
STEPS = (10, 160, 1000, 5000, 15_000)


def at_level(dbfs: float) -> np.ndarray:
    samples = models.speech()
    return samples * np.float32(10 ** (dbfs / 20) / samples.std())


def recordings() -> dict[str, np.ndarray]:
    return {
        "full level": models.speech(),
        "-50 dBFS": at_level(-50),
        "4 minutes, -60 to -20 dBFS": np.concatenate(list(map(at_level, LONG_LEVELS))),
    }


def silero_decisions(samples: np.ndarray, precision: str) -> np.ndarray:
    case = models.silero_frames()
    feeds = case.calls[0] | case.states
    vad = seqkern.onnx.StreamingModel(case.model, feeds, {"state": "stateN"}, precision=precision)
    windows = sliding_window_view(np.pad(samples, (64, 0)), 576)[::512]
    states, streams = np.tile(vad.initial_state, (1, 1)), np.zeros(len(windows), int)
    return vad.step_streams({"input": windows}, states, streams)["output"] > 0.5


def voice_embeddings(samples: np.ndarray, precision: str) -> np.ndarray:
    """Of each 2 s, left at its own level."""
    clips = samples[: len(samples) // (2 * speaker.RATE) * 2 * speaker.RATE].reshape(
        -1, 2 * speaker.RATE
    )
    encoder = speaker.SpeakerEncoder(speaker.load_weights(), precision)
    return encoder.embed(*sk.concat(list(map(speaker.mel_frames, clips))))


def speech_tasks(threads: int) -> Table:
    table = Table("Integer precisions on real speech")
    for name, samples in recordings().items():
        row = {"speech": name}
        decisions, embeddings = silero_decisions(samples, "full"), voice_embeddings(samples, "full")
        for precision in INTEGERS:
            changed = np.mean(silero_decisions(samples, precision) != decisions)
            row[f"Silero's decisions changed, {precision}"] = f"{changed:.2%}"
        for precision in INTEGERS:
            cosines = (voice_embeddings(samples, precision) * embeddings).sum(1)
            row[f"resemblyzer's worst cosine, {precision}"] = f"{cosines.min():.4f}"
        table.rows.append(row)
    return table


def growth(threads: int) -> Table:
    """resemblyzer's LSTMs on one long sequence, though they were trained on 160 frames."""
    table = Table("The RMS error of an LSTM's output, over the last tenth of so many steps")
    frames = speaker.mel_frames(np.tile(at_level(-30), 16))[: STEPS[-1]]
    weights = speaker.load_weights()
    lstm = sk.convert.from_torch(weights, "lstm.")
    exact = lstm(frames).y
    for precision in INTEGERS:
        errors = lstm.with_precision(precision)(frames).y - exact
        row = {f"{n:,}": f"{np.sqrt(np.mean(errors[n - n // 10 : n] ** 2)):.1e}" for n in STEPS}
        table.rows.append({"precision": precision} | row)
    return table

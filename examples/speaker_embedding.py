"""Compare the voices in WAV files, with the trained LSTMs that the resemblyzer package ships.

    samples --> mel frames --3 LSTM layers--> last state --dense--> a unit vector for the voice

Clips are cut into pieces of about 1.6 s, and the pieces of all clips go as one ragged batch. The
output is the cosine similarity of each pair of files. PyTorch is not needed.
"""

import argparse
import functools
import importlib.util
import io
import math
import os
import pickle
import signal
import sys
import time
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback, even in an import

import numpy as np
from scipy.io import wavfile
from scipy.ndimage import maximum_filter1d, uniform_filter1d
from scipy.signal import get_window, resample_poly

import seqkern as sk

# What the model was trained on.
RATE = 16_000  # samples a second
WINDOW, HOP = 400, 160  # samples
BANDS = 40
PIECE = 160  # frames
LEVEL = 10 ** (-30 / 20)  # the least RMS amplitude: -30 dBFS
PAUSE = 18  # frames; longer pauses were shortened

SILENCE = 1e-3  # a frame with this share of the loudest stretch's power, or less, holds no speech
# Floats may pass full scale a little. Far past it, they are 16-bit samples that nobody scaled.
MOST_HEADROOM, INT16_SCALE = 8, 32_768
LOWEST_RATE, HIGHEST_RATE = 4_000, 384_000  # any other rate means a damaged header


class CheckpointReader(pickle.Unpickler):
    """Reads float32 tensors in PyTorch's older format. The file can name no code to run."""

    def __init__(self, file: io.BytesIO, storages: dict[str, np.ndarray]) -> None:
        super().__init__(file)
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch.FloatStorage":
                return "<f4"
            case "torch._utils._rebuild_tensor_v2":
                return self.view
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")

    def persistent_load(self, identity: tuple[Any, ...]) -> np.ndarray:
        _, _, key, _, size, _ = identity
        return self.storages.setdefault(key, np.zeros(size, "<f4"))

    @staticmethod
    def view(storage: np.ndarray, start: int, shape: Any, steps: Any, *_: Any) -> np.ndarray:
        # Unlike as_strided, this checks that the view lies within its storage.
        return np.ndarray(shape, "<f4", storage, 4 * start, [4 * step for step in steps])


def read_checkpoint(path: Path) -> Any:
    file, storages = io.BytesIO(path.read_bytes()), {}
    # Three pickles of header, the checkpoint, and the order in which its storages follow.
    *_, checkpoint, keys = (CheckpointReader(file, storages).load() for _ in range(5))
    for key in keys:
        file.seek(8, os.SEEK_CUR)  # the storage's size again
        if file.readinto(storages[key]) != storages[key].nbytes:
            raise pickle.UnpicklingError("it is cut short")
    return checkpoint


def model_file() -> Path:
    # Importing resemblyzer would import PyTorch and librosa, so only find its folder.
    package = importlib.util.find_spec("resemblyzer")
    if package is None or package.origin is None:
        sys.exit("This example needs resemblyzer's files: pip install --no-deps resemblyzer==0.1.4")
    return Path(package.origin).with_name("pretrained.pt")


def load_weights() -> dict[str, np.ndarray]:
    path = model_file()
    try:
        return read_checkpoint(path)["model_state"]
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        sys.exit(f"Cannot read {path}: {error}. Install resemblyzer again.")


def mixed_down(samples: np.ndarray) -> np.ndarray:
    """The channels' mean, with no DC offset. One that opposes the loudest is turned over first."""
    if not samples.size:
        raise ValueError("it has no samples")
    channels = samples.reshape(len(samples), -1)
    channels = channels - channels.mean(axis=0, dtype=float)
    loudest = channels[:, channels.var(axis=0).argmax()]
    return channels @ np.where(loudest @ channels < 0, -1, 1) / channels.shape[1]


def read_wav(path: Path) -> np.ndarray:
    """One channel at the model's rate, with full scale at 1."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Chunk .* not understood")  # an editor's metadata
        try:
            rate, samples = wavfile.read(path)
        except OSError:
            raise
        except Exception as error:  # each kind of damage has its own type of error
            raise ValueError(f"it is not a whole WAV file of PCM or floats: {error}") from None
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise ValueError(f"its rate of {rate} Hz is not from {LOWEST_RATE} to {HIGHEST_RATE}")
    if not np.isfinite(samples).all():
        raise ValueError("it holds NaN or infinity")
    if samples.dtype.kind == "u":
        samples = samples / np.float32(128) - 1
    elif samples.dtype.kind == "i":
        samples = samples / np.float32(-np.iinfo(samples.dtype).min)
    elif (peak := np.abs(samples).max(initial=0)) > INT16_SCALE:
        raise ValueError(f"its floats reach {peak:.3g}, where full scale is 1 or {INT16_SCALE}")
    elif peak > MOST_HEADROOM:
        samples = samples / np.float32(INT16_SCALE)
    return resample_poly(mixed_down(samples).astype(np.float32), RATE, rate)


def speech_of(samples: np.ndarray) -> np.ndarray:
    """The samples without their long silences, and loud enough for the model."""
    frames = samples[: len(samples) // HOP * HOP].reshape(-1, HOP)
    power = frames.var(axis=1)
    if len(frames) < PAUSE or not power.any():
        raise ValueError(f"it is silent, or shorter than {PAUSE * HOP / RATE} s")
    loud = power > SILENCE * uniform_filter1d(power, PAUSE).max()
    speech = frames[maximum_filter1d(loud, PAUSE)].ravel()
    return speech * max(1, LEVEL / float(speech.std()))


@functools.cache
def mel_filters() -> sk.Dense:
    """BANDS triangles of equal area, evenly spaced on Slaney's mel scale."""
    # The scale is linear up to 1 kHz, at 15 mels, and then grows 6.4-fold every 27 mels.
    mels = np.linspace(0, 15 + 27 * math.log(RATE / 2 / 1000, 6.4), BANDS + 2)
    edges = 1000 * np.where(mels < 15, mels / 15, 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    triangles = [np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners]
    return sk.Dense(np.float32(triangles))


def mel_frames(samples: np.ndarray) -> np.ndarray:
    """(frames, BANDS) powers; this model takes no logarithm."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(samples, WINDOW // 2), WINDOW)[::HOP]
    spectra = np.fft.rfft(windows * get_window("hann", WINDOW).astype(np.float32))
    return mel_filters()(np.abs(spectra) ** 2)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class SpeakerEncoder:
    def __init__(self, weights: Mapping[str, np.ndarray], precision: str = "full") -> None:
        self.lstm = sk.convert.from_torch(weights, "lstm").with_precision(precision)
        self.head = sk.Dense(weights["linear.weight"], weights["linear.bias"], activation="relu")

    def embed(self, frames: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """A unit vector for each sequence of a ragged batch."""
        return unit(self.head(self.lstm.final_state(frames, offsets).h[-1]))

    def __call__(self, clips: list[np.ndarray]) -> np.ndarray:
        """A unit vector for each clip's mel frames: the mean direction of its pieces'."""
        pieces = [np.array_split(clip, max(1, round(len(clip) / PIECE))) for clip in clips]
        vectors = self.embed(*sk.concat([piece for each in pieces for piece in each]))
        return unit(sk.sequence_pool(vectors, sk.offsets_from_lengths(list(map(len, pieces)))))


def read_clip(path: Path) -> np.ndarray:
    try:
        return mel_frames(speech_of(read_wav(path)))
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use {path}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="WAV files, each with one speaker")
    parser.add_argument("--precision", choices=["full", "int16", "int8"], default="full")
    args = parser.parse_args()
    if len(args.files) < 2:
        parser.error("give at least two files to compare")
    clips = list(map(read_clip, args.files))
    encode = SpeakerEncoder(load_weights(), args.precision)
    # File names are printed as they are, whatever the locale.
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")

    start = time.perf_counter()
    voices = encode(clips)
    speed = sum(map(len, clips)) * HOP / RATE / (time.perf_counter() - start)
    for path, similarities in zip(args.files, voices @ voices.T, strict=True):
        print(*(f"{each:.2f}" for each in similarities), path, sep="\t")
    print(f"{speed:,.0f} seconds of speech a second", file=sys.stderr)


if __name__ == "__main__":
    main()

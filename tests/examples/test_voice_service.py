import re
import sys
import wave
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile
from scipy.signal import correlate, resample_poly

from support import assert_close, assert_same, optional, run_code

from .scripts import ASCII_LOCALE, EXAMPLES, needs, needs_files_of

onnxruntime = optional("onnxruntime")
optional("onnx_ir")

import voice_service as example  # noqa: E402

SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox")
pytestmark = [
    needs_files_of("livekit"),
    needs_files_of("silero_vad"),
    needs(SPEECH.exists(), "Debian's pocketsphinx-testdata"),
]


def speech(samples=32_000, file=0):
    return wavfile.read(sorted(SPEECH.glob("*.wav"))[file])[1][:samples] / np.float32(2**15)


def noise(samples=32_000):
    return np.random.default_rng(0).standard_normal(samples, np.float32) * 0.03


def decibels(signal, got):
    """Return how far a signal stands above the error in `got`."""
    return 10 * np.log10(np.sum(signal**2) / np.sum((got - signal) ** 2))


def clean(clips, starts, slots=None, stage=example.SeqkernStage):
    return example.clean(example.Service(stage, slots or len(clips)), clips, np.array(starts))


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["voice_service.py", "--callers=0", *map(str, arguments)])
    example.main()


def one_caller(clip):
    """Clean a clip and detect its speech, a block at a time on ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    first, second, silero = (
        onnxruntime.InferenceSession(network.path(), options)
        for network in (example.MASK, example.FILTER, example.SILERO)
    )
    length = -(-(len(clip) + 384) // 512) * 512
    padded, sums = np.pad(clip.astype(float), (384, length - len(clip))), np.zeros(length + 384)
    one = two = np.zeros((1, 2, 128, 2), "f")
    for at in range(0, length, 128):
        spectrum = np.fft.rfft(padded[None, None, at : at + 512])
        mask, one = first.run(None, {"input_2": np.float32(abs(spectrum)), "input_3": one})
        masked = np.float32(np.fft.irfft(spectrum * mask))
        block, two = second.run(None, {"input_4": masked, "input_5": two})
        sums[at : at + 512] += block.ravel()
    chances, state, heard = [], np.zeros((2, 1, 128), "f"), np.pad(np.float32(sums), (64, 0))
    for at in range(0, length, 512):
        feeds = {"input": heard[None, at : at + 576], "state": state, "sr": np.array(16_000)}
        chance, state = silero.run(None, feeds)
        chances.append(chance.item())
    return sums[384 : 384 + len(clip)], chances


@pytest.mark.parametrize("stage", [example.SeqkernStage, example.OnnxRuntimeStage])
def test_calls_match_one_caller_at_a_time(stage):
    clips = [speech() + noise(), speech(9000, 1), speech(20_001, 2), noise(1), noise(128)]
    # The third call takes the second's slot, and nobody is live just before the last.
    results = clean(clips, [0, 3, 25, 30, 80], 3, stage)
    for clip, (audio, chances) in zip(clips, results, strict=True):
        expected = one_caller(clip)
        assert audio.dtype == np.float32
        assert_close(audio, expected[0], 1e-4)
        assert_close(chances, expected[1], 1e-4)


@pytest.mark.parametrize("precision", ["full", "int16", "int8"])
def test_noise_is_reduced_and_only_speech_is_detected(precision):
    voice, stage = speech(), partial(example.SeqkernStage, precision=precision)
    clips = [voice + noise(), noise(), np.zeros(32_000, "f")]
    (cleaned, talk), (hiss, in_noise), (_, in_silence) = clean(clips, [0, 1, 2], stage=stage)
    assert decibels(voice, cleaned) > decibels(voice, clips[0]) + 4
    assert correlate(cleaned, voice).argmax() == len(voice) - 1  # no lag
    assert hiss.std() < noise().std() / 10
    assert np.mean(talk > 0.5) > 0.7
    assert max(in_noise.max(), in_silence.max()) < 0.5


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_a_call_does_not_depend_on_the_others(precision):
    clip, stage = speech(12_000), partial(example.SeqkernStage, precision=precision)
    others = [np.full(600, np.nan, "f"), *(speech(3000 + 500 * k, k % 5) for k in range(20))]
    # The call starts in the slot that the NaNs have just left.
    among = clean([clip, *others], [2, 0, *range(2, 22)], stage=stage)[0]
    for got, alone in zip(among, clean([clip], [0], stage=stage)[0], strict=True):
        assert_same(got, alone)


def test_one_sound_saved_in_many_ways(tmp_path, monkeypatch):
    sound = speech(16_001) + noise(16_001)
    high = resample_poly(sound, 441, 160)
    files = {
        "float": (16_000, sound),
        "double": (16_000, np.float64(sound)),
        "8 bits": (16_000, np.uint8(np.rint(sound * 128 + 128))),
        "16 bits": (16_000, np.int16(sound * 2**15)),
        "32 bits": (16_000, np.int32(sound * 2**31)),
        "stereo": (44_100, np.stack([high * 1.5, high * 0.5], axis=1)),
        "opposed": (44_100, np.stack([high, -high], axis=1)),
        "telephone": (8000, resample_poly(sound, 1, 2)),
        "one sample": (48_000, sound[:1]),
    }
    for name, content in files.items():
        wavfile.write(tmp_path / name, *content)
    with wave.open(str(tmp_path / "24 bits"), "wb") as file:
        file.setparams((1, 3, 16_000, 0, "NONE", ""))
        file.writeframes((sound * 2**31).astype("<i4").view("u1").reshape(-1, 4)[:, 1:].tobytes())
    files["24 bits"] = 16_000, sound
    run(monkeypatch, *(tmp_path / name for name in files), "--output", tmp_path / "out")
    expected = one_caller(sound)[0]
    for k, (name, (rate, samples)) in enumerate(files.items(), 1):
        written_rate, written = wavfile.read(tmp_path / "out" / f"{k}-{name}.wav")
        assert (written_rate, written.shape) == (rate, (len(samples),))
        if len(samples) > 1:
            got = resample_poly(written / 2**15, 16_000, rate)[: len(sound)]
            assert decibels(expected, got) > (10 if name == "telephone" else 25), name


def test_no_file_is_lost_to_a_name_clash(tmp_path, monkeypatch):
    paths = [tmp_path / "a" / "call.wav", tmp_path / "b" / "call.wav"]
    for path, length in zip(paths, [700, 900], strict=True):
        path.parent.mkdir()
        wavfile.write(path, 16_000, noise(length))
    run(monkeypatch, *paths, "--output", tmp_path)
    written = sorted(tmp_path.glob("*.wav"))
    assert [len(wavfile.read(path)[1]) for path in written] == [700, 900]
    before = written[0].read_bytes()
    with pytest.raises(SystemExit, match=r"1-call\.wav: it is an input"):
        run(monkeypatch, paths[1], written[0], "--output", tmp_path / "a" / "..")
    assert written[0].read_bytes() == before
    with pytest.raises(SystemExit, match="Cannot write to"):
        run(monkeypatch, paths[0], "--output", paths[1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "as a WAV file"),
        (b"RIFF\x24\0\0\0WAVEfmt ", "header is damaged"),
        (b"RIFF\0\0\0\0WAVE", "header is damaged"),
        (b"ID3 an MP3 file", "as a WAV file"),
        ((44_100, np.zeros((0, 2), "i2")), "no samples"),
        ((16_000, np.float32([0, np.nan])), "NaN"),
        ((16_000, np.float32([0, 20_000])), "far outside"),
        ((1, noise(100)), "1 Hz"),
    ],
)
def test_a_bad_file_is_named_in_one_line(tmp_path, monkeypatch, content, message):
    path = tmp_path / "call.wav"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content:
        wavfile.write(path, *content)
    with pytest.raises(SystemExit, match=rf"\ACannot .*call\.wav.*{message}.*\Z"):
        run(monkeypatch, path)


def test_the_script_reports_both_runtimes(tmp_path):
    wavfile.write(tmp_path / "café.wav", 16_000, speech())
    wavfile.write(tmp_path / "quiet.wav", 16_000, np.zeros(4000, "i2"))
    code = f"""
        import pathlib, runpy, sys
        files = sorted(pathlib.Path({str(tmp_path)!a}).iterdir())
        sys.argv[1:] = [*map(str, files), "--callers", "5", "--precision", "int16"]
        runpy.run_path({str(EXAMPLES / "voice_service.py")!a}, run_name="__main__")
        assert not {{"torch", "livekit", "silero_vad"}} & set(sys.modules)
    """
    talk, quiet, ours, theirs = run_code(code, **ASCII_LOCALE).stdout.splitlines()
    assert re.fullmatch(r" [7-9]\d% speech  .*café\.wav", talk)
    assert re.fullmatch(r"  0% speech  .*quiet\.wav", quiet)
    figures = r": +a core carries [\d,]+ callers; .* 99th percentile .* is [\d.]+ ms"
    assert re.fullmatch("seqkern, int16" + figures, ours)
    assert re.fullmatch("ONNX Runtime" + figures, theirs)

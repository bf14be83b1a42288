import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile
from scipy.signal import lfilter, resample_poly, sawtooth
from threadpoolctl import threadpool_limits

import seqkern as sk
import speaker_embedding as example
from support import assert_close, assert_same, optional, run_code

from .scripts import EXAMPLES, needs, needs_files_of

SPEECH = Path("/usr/share/pocketsphinx/test/data")
needs_model = needs_files_of("resemblyzer")
needs_speech = needs(SPEECH.exists(), "Debian's pocketsphinx-testdata")


def vowel(seconds, pitch=120, formant=700):
    """A wavering buzz through one resonance, at 16 kHz and a quarter of full scale."""
    t = np.arange(int(seconds * 16_000)) / 16_000
    buzz = sawtooth(2 * np.pi * pitch * t + 3 * np.sin(20 * t)) * (1.5 + np.sin(25 * t))
    pole = 0.97 * np.exp(2j * np.pi * formant / 16_000)
    sound = lfilter([1], np.poly([pole, pole.conjugate()]), buzz)
    return np.float32(sound / np.abs(sound).max() / 4)


def synthetic_clips():
    sounds = vowel(0.3), vowel(2, 220, 400), vowel(5.1, 90, 1200)
    return [example.mel_frames(example.speech_of(sound)) for sound in sounds]


def real_clips():
    """Five clips of one speaker, then five of another."""
    folders = SPEECH / "librivox", SPEECH / "cards"
    return [example.read_clip(file) for folder in folders for file in sorted(folder.glob("*.wav"))]


@needs_model
@pytest.mark.parametrize("make", [synthetic_clips, pytest.param(real_clips, marks=needs_speech)])
def test_embeddings_match_pytorch(make):
    torch = optional("torch")
    state = torch.load(example.model_file(), "cpu", weights_only=True)["model_state"]
    weights = example.load_weights()
    assert list(weights) == list(state)
    for name, tensor in state.items():
        assert_same(weights[name], tensor)
    model = torch.nn.ModuleDict(
        {"lstm": torch.nn.LSTM(40, 256, 3), "linear": torch.nn.Linear(256, 256)}
    )
    assert not model.load_state_dict(state, strict=False).missing_keys
    clips = make()
    with torch.no_grad(), threadpool_limits(1):
        last = torch.stack([model.lstm(torch.tensor(clip))[0][-1] for clip in clips])
        expected = torch.nn.functional.normalize(model.linear(last).relu())
    batch = sk.concat(clips)
    assert_close(example.SpeakerEncoder(weights).embed(*batch), expected, 1e-4)
    cosines = (example.SpeakerEncoder(weights, "int16").embed(*batch) * expected.numpy()).sum(
        axis=1
    )
    assert cosines.min() > 0.995


@needs_model
@needs_speech
def test_clips_of_one_speaker_are_closest():
    encode, clips = example.SpeakerEncoder(example.load_weights()), real_clips()
    voices = encode(clips)
    assert_close(voices, np.vstack([encode([clip]) for clip in clips]))
    closest = np.argsort(-voices @ voices.T)[:, :5]
    assert (closest // 5).tolist() == [[0] * 5] * 5 + [[1] * 5] * 5


def test_a_tone_lands_in_its_mel_band():
    frames = example.mel_frames(np.sin(2 * np.pi * np.arange(1600, dtype="f") / 16))
    assert frames.shape == (11, 40)
    # From librosa.feature.melspectrogram, which made the model's training data.
    assert_close(frames[5, 11:16], [0, 88.421, 104.52, 3.129, 0], 1e-4)


@needs_model
def test_one_sound_saved_in_many_ways(tmp_path):
    sound = vowel(1.5)
    files = {
        "plain": (16_000, np.int16(sound * 2**15)),
        "32 bits": (16_000, np.int32(sound * 2**31)),
        "8 bits": (16_000, np.uint8(np.rint(sound * 128 + 128))),
        "stéréo": (44_100, np.stack([resample_poly(sound, 441, 160)] * 2, axis=1)),
        "with silence": (16_000, np.pad(sound, 48_000)),
        "another": (16_000, vowel(1, 260, 2000)),
    }
    for name, content in files.items():
        wavfile.write(tmp_path / name, *content)
    code = f"""
        import runpy, sys
        sys.argv[1:] = {[str(tmp_path / name) for name in files]!a}
        runpy.run_path({str(EXAMPLES / "speaker_embedding.py")!a}, run_name="__main__")
        assert "torch" not in sys.modules
    """
    rows = [line.split("\t") for line in run_code(code).stdout.splitlines()]
    assert [Path(row[-1]).name for row in rows] == list(files)
    *same, other = map(float, rows[0][:-1])
    assert min(same) > 0.9 > other


@pytest.mark.parametrize(
    "change",
    [
        lambda sound: sound + 0.05,
        lambda sound: sound * 32768,
        lambda sound: np.stack([sound, -sound], axis=1),
        lambda sound: np.stack([0.1 - sound / 2, 0.1 + sound * 1.5], axis=1),
    ],
)
@pytest.mark.parametrize("rate", [16_000, 48_000])
def test_a_quiet_voice_gives_the_same_frames_however_it_is_held(tmp_path, change, rate):
    sound = resample_poly(vowel(1), rate, 16_000) / 50
    for name, samples in ("clean", sound), ("changed", change(sound)):
        wavfile.write(tmp_path / name, rate, samples.astype("f"))
    clean, changed = (example.read_clip(tmp_path / name) for name in ("clean", "changed"))
    assert abs(changed - clean).max() < 1e-4 * clean.max()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not a whole WAV"),
        (b"RIFF\x24\0\0\0WAVEfmt ", "not a whole WAV"),
        (b"ID3 an MP3 file", "not a whole WAV"),
        ((16_000, np.zeros(16_000, "i2")), "silent"),
        ((44_100, np.zeros((0, 2), "i2")), "no samples"),
        ((16_000, vowel(1) * 2**31), "full scale is 1 or 32768"),
        ((16_000, vowel(0.1)), "shorter than"),
        ((16_000, np.float32([np.nan])), "NaN"),
        ((1, vowel(1)), "1 Hz"),
    ],
)
def test_bad_audio_is_named(tmp_path, monkeypatch, content, message):
    path = tmp_path / "clip.wav"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content:
        wavfile.write(path, *content)
    monkeypatch.setattr(sys, "argv", ["speaker_embedding.py", str(path), str(path)])
    with pytest.raises(SystemExit, match=rf"clip\.wav: .*{message}"):
        example.main()


def test_a_checkpoint_runs_no_code(tmp_path):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    (tmp_path / "model.pt").write_bytes(pickle.dumps(Call()))
    with pytest.raises(pickle.UnpicklingError, match=r"asks for _?io\.open"):
        example.read_checkpoint(tmp_path / "model.pt")
    assert not (tmp_path / "made").exists()


@needs_model
@pytest.mark.parametrize("kept", [0, 1000, -1])
def test_a_cut_checkpoint_is_refused(tmp_path, monkeypatch, kept):
    (tmp_path / "model.pt").write_bytes(example.model_file().read_bytes()[:kept])
    monkeypatch.setattr(example, "model_file", lambda: tmp_path / "model.pt")
    with pytest.raises(SystemExit, match="Install resemblyzer again"):
        example.load_weights()

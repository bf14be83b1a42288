"""The speaker encoder example beside the same trained model in PyTorch."""

from functools import partial

import numpy as np
import torch

import seqkern as sk
from examples import speaker_embedding as example

from ..timing import Table, race


def encoder(threads: int) -> Table:
    weights = example.load_weights()
    model = torch.nn.ModuleDict(
        {"lstm": torch.nn.LSTM(example.BANDS, 256, 3), "linear": torch.nn.Linear(256, 256)}
    )
    model.load_state_dict({name: torch.tensor(weights[name]) for name in model.state_dict()})
    precisions = {"seqkern": "full", "seqkern int16": "int16", "seqkern int8": "int8"}
    ours = {name: example.SpeakerEncoder(weights, each) for name, each in precisions.items()}

    @torch.inference_mode()
    def run_torch(frames: torch.Tensor) -> np.ndarray:
        _, (h, _) = model.lstm(frames)
        return torch.nn.functional.normalize(model.linear(h[-1]).relu()).numpy()

    table = Table("examples/speaker_embedding.py")
    table.note = "From mel frames to unit vectors. The frames are of noise at the level of speech."
    rng = np.random.default_rng(0)
    for case, count in (("a 2 s clip", 1), ("32 such clips", 32)):
        sounds = example.LEVEL * rng.standard_normal((count, 2 * example.RATE), np.float32)
        clips = list(map(example.mel_frames, sounds))
        calls = {name: partial(each.embed, *sk.concat(clips)) for name, each in ours.items()}
        calls["PyTorch"] = partial(run_torch, torch.tensor(np.stack(clips, axis=1)))
        np.testing.assert_allclose(calls["seqkern"](), calls["PyTorch"](), atol=1e-4)
        seconds = race(calls)
        ratios = {
            f"{each} speed-up": f"{seconds['PyTorch'] / seconds[name]:.2f}x"
            for name, each in precisions.items()
            if each != "full"
        }
        table.add(case, seconds, **ratios)
    return table

"""Streaming networks of several kinds, as PyTorch's two exporters write them."""

import io
import warnings

import numpy as np
import pytest

from onnx_session.sessions import InferenceSession
from plans.models import noise
from plans.planning import StreamingModel
from support import assert_close, optional

torch = optional("torch")
nn, functional = torch.nn, torch.nn.functional


class Temporal(nn.Module):
    """A sensor model: gated, dilated convolutions over cached frames."""

    shapes = (1, 6, 2), (1, 24, 4), (1, 24, 12)

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(6, 24, 1), nn.BatchNorm1d(24), nn.Hardswish())
        self.gated = nn.Conv1d(24, 48, 3, dilation=2)
        self.depthwise = nn.Conv1d(24, 24, 4, dilation=4, groups=24)
        self.norm, self.head = nn.GroupNorm(3, 24), nn.Linear(24, 5)

    def forward(self, x, near, far):
        near = torch.cat([near, self.first(x)], 2)
        far = torch.cat([far, functional.glu(self.gated(near), 1)], 2)
        y = functional.silu(self.norm(self.depthwise(far))).mean(2)
        return self.head(y).log_softmax(1), near[..., 2:], far[..., 2:]


class Attention(nn.Module):
    """An encoder block that attends to cached keys and values."""

    shapes = (1, 2, 32), (1, 4, 9, 8), (1, 4, 9, 8)

    def __init__(self):
        super().__init__()
        self.norm, self.parts = nn.LayerNorm(32), nn.Linear(32, 96)
        self.feed = nn.Sequential(nn.Linear(32, 70), nn.GELU(), nn.Linear(70, 32))

    def forward(self, x, keys, values):
        query, key, value = self.parts(self.norm(x)).view(1, 2, 3, 4, 8).permute(2, 0, 3, 1, 4)
        keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        mask = torch.ones(2, 11, dtype=torch.bool).tril(9)
        mixed = functional.scaled_dot_product_attention(query, keys, values, mask)
        x = x + torch.einsum("bhtd->bthd", mixed).flatten(2)
        return x + self.feed(x), keys[:, :, 2:], values[:, :, 2:]


class Recurrent(nn.Module):
    """A convolutional recurrent denoiser on a compressed spectrum."""

    shapes = (1, 2, 1, 41), (1, 3, 1, 41), (2, 1, 50), (2, 1, 50)

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 10, (2, 3), (1, 2)), nn.ELU(), nn.MaxPool2d((1, 2)))
        self.lstm, self.out = nn.LSTM(100, 50, 2, batch_first=True), nn.Linear(50, 100)
        self.up = nn.Sequential(
            nn.Upsample(scale_factor=(1, 2)), nn.ConvTranspose2d(10, 1, (1, 3), (1, 2)), nn.PReLU()
        )

    def forward(self, x, last, h, c):
        now = torch.cat([x, (x.square().sum(1, keepdim=True) + 1e-8) ** 0.15], 1)
        encoded = self.down(torch.cat([last, now], 2))
        y, (h, c) = self.lstm(encoded.permute(0, 2, 1, 3).flatten(2), (h, c))
        mask = self.up(self.out(y).view(1, 10, 1, 10) + encoded).clamp(-1, 1)
        return x * mask, now, h, c


class Waveform(nn.Module):
    """A separator on samples, with a spelled-out cell, a running level and overlap-add."""

    shapes = (1, 1, 80), (1, 36), (1, 1, 1), (1, 1, 8)

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv1d(1, 36, 16, 8), nn.ConvTranspose1d(36, 1, 16, 8)
        self.cell = nn.GRUCell(36, 36)

    def forward(self, x, h, level, tail):
        level = 0.9 * level + 0.1 * x.abs().amax(2, keepdim=True)
        x = torch.where(level > 0.05, x / (level.abs() + 1), x)
        frames, masks = functional.leaky_relu(self.encoder(x)), []
        for frame in frames.unbind(2):
            masks.append(h := self.cell(frame, h))
        y = self.decoder(frames * torch.stack(masks, 2).sigmoid())
        y = y + functional.pad(tail, (0, 72))
        return y[..., :72], h, level, y[..., 72:]


@pytest.mark.parametrize("dynamo", [False, True], ids=["TorchScript", "dynamo"])
@pytest.mark.parametrize("kind", [Temporal, Attention, Recurrent, Waveform])
def test_an_export_is_planned_and_follows_pytorch(kind, dynamo):
    torch.manual_seed(0)
    network, first = kind().eval(), tuple(map(torch.zeros, kind.shapes))
    inputs, outputs = ([f"{side}{i}" for i in range(len(first))] for side in ("in", "out"))
    names, file = {"input_names": inputs, "output_names": outputs}, io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            optional("onnxscript")
            program = torch.onnx.export(network, first, dynamo=True, verbose=False, **names)
            file.write(program.model_proto.SerializeToString())
        else:
            torch.onnx.export(network, first, file, dynamo=False, opset_version=17, **names)
    feeds = {name: each.numpy() for name, each in zip(inputs, first, strict=True)}
    model = StreamingModel(file.getvalue(), feeds, dict(zip(inputs[1:], outputs[1:], strict=True)))
    frames, states = noise(30, 9, *kind.shapes[0]), np.tile(model.initial_state, (9, 1))
    own = first[1:]
    for frame in frames:
        y = model.step_streams({"in0": frame}, states, range(9))["out0"]
        with torch.no_grad():
            expected, *own = network(torch.from_numpy(frame[4]), *own)
        assert_close(y[4], expected.numpy())
    assert_close(states[4], np.concatenate([each.numpy().ravel() for each in own]))
    session = InferenceSession(file.getvalue())
    session.run(None, feeds)
    assert [verdict[:8] for verdict in session.plans.values()] == ["planned:"]

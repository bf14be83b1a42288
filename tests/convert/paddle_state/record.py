"""Writes the state of a model of Paddle 3.3.1, and its layers' outputs on `x`."""

from pathlib import Path

import numpy as np
import paddle
from paddle import nn

paddle.seed(0)
model = nn.LayerDict(
    {
        "gru": nn.GRU(3, 2, num_layers=2, direction="bidirect"),
        "lstm": nn.LSTM(3, 3, num_layers=2),
        "projected": nn.LSTM(3, 4, num_layers=2, proj_size=2),
        "one_bias": nn.GRU(3, 2, bias_ih_attr=False),
        "no_bias": nn.LSTM(3, 2, bias_ih_attr=False, bias_hh_attr=False),
        "cell": nn.RNN(nn.GRUCell(3, 2)),
        "both": nn.BiRNN(nn.LSTMCell(3, 2), nn.LSTMCell(3, 2)),
        "square": nn.Linear(3, 3, bias_attr=nn.initializer.Uniform()),
        "wide": nn.Linear(3, 5, bias_attr=False),
    }
)
model.eval()
x = paddle.randn([2, 5, 3])
arrays = {"x": x} | {f"state/{name}": value for name, value in model.state_dict().items()}
for name, layer in model.items():
    runner = layer[0] if name.endswith("_bias") else layer  # Paddle's fused kernel crashes on those
    arrays[f"y/{name}"] = layer(x) if isinstance(layer, nn.Linear) else runner(x)[0]
np.savez_compressed(
    Path(__file__).with_name("model.npz"), **{k: v.numpy() for k, v in arrays.items()}
)

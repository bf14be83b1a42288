"""Files and converters, beside what other libraries take to get the same model ready."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import safetensors.numpy
import torch

import seqkern as sk

from ...timing import Call
from ...workloads import normal
from .draws import Draw, Rng, draw_dtype, spread

FOLDER = tempfile.TemporaryDirectory()


def files(rng: Rng, _: int) -> Draw:
    count, dtype = spread(rng, 200), draw_dtype(rng)
    size = spread(rng, 8e6 / count)
    arrays = {f"layer{i}.weight": normal((size,), dtype) for i in range(count)}
    return f"{count} arrays of {size} {dtype}", file_contenders(arrays)


def file_contenders(arrays: dict[str, np.ndarray]) -> dict[str, list[Call]]:
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    ours, *theirs = (Path(FOLDER.name, f"model.{end}") for end in ("sk", "npz", "pt", "st"))

    def durably(write: Callable[[Path], object], path: Path) -> None:
        """As save() does: the file gets its name only once it is on the disk."""
        write(partial_file := path.with_stem("partial"))
        with partial_file.open("r+b") as file:
            os.fsync(file.fileno())
        partial_file.replace(path)

    def numpy_load() -> dict[str, np.ndarray]:
        with np.load(theirs[0]) as archive:
            return dict(archive)

    writers = (
        partial(np.savez, **arrays),
        partial(torch.save, tensors),
        partial(safetensors.numpy.save_file, arrays),
    )
    saves = [partial(sk.save, ours, arrays), *map(partial, [durably] * 3, writers, theirs)]
    for save in saves:
        save()
    loads = [
        partial(sk.load, ours),
        numpy_load,
        partial(torch.load, theirs[1], weights_only=True),
        partial(safetensors.numpy.load_file, theirs[2]),
    ]
    return {"save": saves, "load": loads}


def converters(rng: Rng, threads: int) -> Draw:
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    inputs, hidden, cell = spread(rng, 512), spread(rng, 512), str(rng.choice(["GRU", "LSTM"]))
    module = getattr(torch.nn, cell)
    state, linear = (
        module(inputs, hidden).state_dict(),
        torch.nn.Linear(inputs, hidden).state_dict(),
    )
    model = keras.Sequential([keras.Input((None, inputs)), getattr(keras.layers, cell)(hidden)])
    model.save(path := Path(FOLDER.name, "model.keras"))
    weights = model.get_weights()

    def keras_layer() -> None:
        layer = getattr(keras.layers, cell)(
            hidden, kernel_initializer="zeros", recurrent_initializer="zeros"
        )
        layer.build((None, None, inputs))
        layer.set_weights(weights)

    def torch_layer(kind: type[torch.nn.Module], parameters: dict[str, torch.Tensor]) -> None:
        """With its own copy of the weights, as ours has, and no random initialisation."""
        copies = {name: tensor.clone() for name, tensor in parameters.items()}
        kind(inputs, hidden, device="meta").load_state_dict(copies, assign=True)

    helper, real = onnx.helper, onnx.TensorProto.FLOAT
    stored = {"w": state["weight_ih_l0"], "r": state["weight_hh_l0"]}
    graph = helper.make_graph(
        [helper.make_node(cell, ["x", *stored], ["y"], hidden_size=hidden)],
        "model",
        [helper.make_tensor_value_info("x", real, ["T", "B", inputs])],
        [helper.make_tensor_value_info("y", real, None)],
        [onnx.numpy_helper.from_array(each.numpy()[None], name) for name, each in stored.items()],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    onnx.save(proto, onnx_path := Path(FOLDER.name, "model.onnx"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads

    paddle_state = {f"0.cell.{k.removesuffix('_l0')}": v.numpy() for k, v in state.items()}
    convert = sk.convert
    calls = {
        "from_torch": [partial(convert.from_torch, state), partial(torch_layer, module, state)],
        "from_torch, linear": [
            partial(convert.from_torch, linear),
            partial(torch_layer, torch.nn.Linear, linear),
        ],
        "from_paddle_state": [
            partial(convert.from_paddle_state, paddle_state),
            partial(torch_layer, module, state),
        ],
        "from_keras, a list": [
            partial(convert.from_keras, weights, recurrent_activation="sigmoid"),
            keras_layer,
        ],
        "from_keras, a file": [
            partial(f, path) for f in (convert.from_keras, keras.models.load_model)
        ],
        "from_onnx": [
            partial(convert.from_onnx, onnx_path),
            partial(onnxruntime.InferenceSession, onnx_path, options),
        ],
    }
    return f"{cell} of E = {inputs}, H = {hidden}", calls

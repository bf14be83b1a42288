"""OpenVINO and tract behind ONNX Runtime's `run`, for fixed shapes and one thread in float32."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

Feeds = dict[str, np.ndarray]


def with_constants(model: bytes, feeds: Feeds) -> tuple[bytes, Feeds]:
    """Store the integer feeds in the model, and return it with the other feeds.

    A peer can then drop the branch for Silero's other rate, as a plan does.
    """
    proto = onnx.load_from_string(model)
    for value in [each for each in proto.graph.input if feeds[each.name].dtype.kind == "i"]:
        proto.graph.input.remove(value)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(feeds[value.name], value.name))
    return proto.SerializeToString(), {each.name: feeds[each.name] for each in proto.graph.input}


class OpenVino:
    def __init__(self, model: bytes, feeds: Feeds) -> None:
        sys.modules["openvino.tools.ovc"] = None  # importing this converter sends usage statistics
        import openvino

        model, feeds = with_constants(model, feeds)
        core = openvino.Core()
        graph = core.read_model(model)
        graph.reshape({name: list(array.shape) for name, array in feeds.items()})
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        self.request = core.compile_model(graph, "CPU", settings).create_infer_request()
        # Writing into its own tensors is quicker than handing it arrays.
        self.inputs = {name: self.request.get_tensor(name).data for name in feeds}

    def run(self, _: None, feeds: Feeds) -> list[np.ndarray]:
        for name, tensor in self.inputs.items():
            tensor[...] = feeds[name]
        return list(self.request.infer().values())


class Tract:
    def __init__(self, model: bytes, feeds: Feeds) -> None:
        import tract

        model, feeds = with_constants(model, feeds)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.onnx")).write_bytes(model)
            graph = tract.onnx().load(path)
        for index, array in enumerate(feeds.values()):
            graph.set_input_fact(index, ",".join([*map(str, array.shape), "f32"]))
        for index in range(graph.output_count()):
            graph.set_output_fact(index, None)  # the file's symbols would contradict the shapes
        self.names, self.runnable = list(feeds), graph.into_model().into_runnable()

    def run(self, _: None, feeds: Feeds) -> list[Any]:
        """Return the first output as an array. States stay tract's tensors, which it takes back."""
        # Reusing one spawned state from frame to frame gives wrong results on GTCRN.
        result, *states = self.runnable.run([feeds[name] for name in self.names])
        return [result.to_numpy(), *states]


def as_array(state: Any) -> np.ndarray:
    return state if isinstance(state, np.ndarray) else state.to_numpy()


PEERS: dict[str, Callable[[bytes, Feeds], Any]] = {"OpenVINO": OpenVino, "tract": Tract}

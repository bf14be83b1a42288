"""asv suites for the ONNX session and StreamingModel."""

import importlib.util

import numpy as np

from .workloads import normal


class Session:
    """One bidirectional LSTM node, with and without lengths."""

    params = ([(1, 1), (200, 1), (40, 32)], ["", "lengths"])
    param_names = ("steps and sequences", "sequence_lens")

    def setup(self, shape: tuple[int, int], lengths: str) -> None:
        if not importlib.util.find_spec("onnxruntime"):
            raise NotImplementedError  # asv's way to skip
        import onnx.parser

        import seqkern.onnx

        model = onnx.parser.parse_model(f"""
            <ir_version: 8, opset_import: ["": 14]>
            g (float[T, B, 128] x, int32[B] lengths) => (float[T, 2, B, 128] y) {{
                y = LSTM <hidden_size = 128, direction = "bidirectional"> (x, w, w, "", "{lengths}")
            }}""")
        weight = normal((2, 512, 128)) / 16
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
        self.session = seqkern.onnx.InferenceSession(model)
        steps, sequences = shape
        self.feeds = {
            "x": normal((steps, sequences, 128)),
            "lengths": np.linspace(steps, 1, sequences).astype(np.int32),
        }

    def time_run(self, *_: object) -> None:
        self.session.run(None, self.feeds)


def small_denoiser() -> tuple[bytes, dict[str, np.ndarray]]:
    """Build a dense layer, a GRU and a mask for one frame. Return it with a first call's feeds."""
    if not importlib.util.find_spec("onnxruntime"):
        raise NotImplementedError
    import onnx.parser

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 14]>
        g (float[1, 1, 257] x, float[1, 1, 128] h) => (float[1, 1, 257] y, float[1, 1, 128] next) {
            level = Abs (x)
            product = MatMul (level, first)
            features = Relu (product)
            all, next = GRU <hidden_size = 128, linear_before_reset = 1> (features, w, r, "", "", h)
            scores = MatMul (next, last)
            mask = Sigmoid (scores)
            y = Mul (x, mask)
        }""")
    shapes = {"first": (257, 64), "w": (1, 384, 64), "r": (1, 384, 128), "last": (128, 257)}
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(normal(shape) / 16, name))
    return model.SerializeToString(), {"x": normal((1, 1, 257)), "h": normal((1, 1, 128)) / 4}


class Frame:
    """One stream's frame, which the session runs as a plan."""

    params = (["full", "int16", "int8"],)
    param_names = ("precision",)

    def setup(self, precision: str) -> None:
        model, self.feeds = small_denoiser()
        import seqkern.onnx

        self.session = seqkern.onnx.InferenceSession(model, precision=precision)
        self.session.run(None, self.feeds)  # the first call plans

    def time_run(self, _: str) -> None:
        self.session.run(None, self.feeds)


class Streams:
    """A frame for each of some streams out of 1,000."""

    params = ([1, 9, 256], ["full", "int16", "int8"])
    param_names = ("streams", "precision")

    def setup(self, streams: int, precision: str) -> None:
        model, feeds = small_denoiser()
        import seqkern.onnx

        self.model = seqkern.onnx.StreamingModel(model, feeds, {"h": "next"}, precision=precision)
        self.states = np.tile(self.model.initial_state, (1000, 1))
        self.inputs = {"x": normal((streams, 257))}
        self.streams = np.random.default_rng(0).permutation(1000)[:streams]

    def time_step_streams(self, *_: object) -> None:
        self.model.step_streams(self.inputs, self.states, self.streams)

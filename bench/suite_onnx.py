"""asv suites for the ONNX session."""

import importlib.util

from .workloads import normal


class Session:
    """One bidirectional LSTM node, with and without lengths."""

    params = ([(1, 1), (200, 1), (40, 32)], ["", "lengths"])
    param_names = ("steps and sequences", "sequence_lens")

    def setup(self, shape: tuple[int, int], lengths: str) -> None:
        if not importlib.util.find_spec("onnxruntime"):
            raise NotImplementedError  # asv's way to skip
        import numpy as np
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

"""Runs small ONNX models wholly on seqkern, and the recurrent and dense layers of larger ones.

It needs ``pip install "seqkern[onnx]"`` and ONNX Runtime 1.19 or later.
``python -m seqkern.onnx model.onnx`` shows what a model would gain.
"""

from seqkern.onnx import _requirements  # noqa: F401 (it explains a missing or old package)
from seqkern.onnx._install import install
from seqkern.onnx._session import InferenceSession
from seqkern.onnx._streaming import StreamingModel

__all__ = ["InferenceSession", "StreamingModel", "install"]

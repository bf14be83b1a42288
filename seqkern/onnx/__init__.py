"""Whole ONNX models, with their recurrent and dense layers on seqkern and the rest on ONNX Runtime.

It needs ``pip install "seqkern[onnx]"`` and ONNX Runtime 1.19 or later.
``python -m seqkern.onnx model.onnx`` shows what a model would gain.
"""

from seqkern.onnx import _requirements  # noqa: F401 (it explains a missing or old package)
from seqkern.onnx._install import install
from seqkern.onnx._session import InferenceSession

__all__ = ["InferenceSession", "install"]

"""Converts trained models from other frameworks.

A framework is imported only when the argument is one of its objects or files. Nothing is unpickled,
and an option that seqkern cannot honour is refused by name.

Examples
--------
>>> state = {"rnn.weight_ih_l0": np.ones((12, 2)), "rnn.weight_hh_l0": np.ones((12, 4))}
>>> sk.convert.from_torch(state, prefix="rnn")(np.ones((5, 2)), offsets=[0, 3, 5]).y.shape
(5, 4)
"""

from seqkern.convert._fasttext import from_fasttext
from seqkern.convert._gensim import from_gensim
from seqkern.convert._keras import from_keras
from seqkern.convert._onnx import from_onnx
from seqkern.convert._paddle import from_paddle, read_paddle_tensor
from seqkern.convert._paddle_state import from_paddle_state
from seqkern.convert._torch import from_torch

__all__ = [
    "from_fasttext",
    "from_gensim",
    "from_keras",
    "from_onnx",
    "from_paddle",
    "from_paddle_state",
    "from_torch",
    "read_paddle_tensor",
]

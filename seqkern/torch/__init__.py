"""PyTorch modules that run on seqkern's kernels. Nothing else in seqkern imports PyTorch.

Examples
--------
>>> import torch, seqkern.torch
>>> gru = seqkern.torch.GRU(8, 16)
>>> gru.load_state_dict(torch.nn.GRU(8, 16).state_dict())
<All keys matched successfully>
"""

from seqkern.torch._crf import CRF
from seqkern.torch._gru import GRU
from seqkern.torch._hsoftmax import HierarchicalSoftmax
from seqkern.torch._lstm import LSTM
from seqkern.torch._models import accelerate, freeze
from seqkern.torch._pooling import sequence_pool, sequence_softmax
from seqkern.torch._report import formats, report

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "HierarchicalSoftmax",
    "accelerate",
    "formats",
    "freeze",
    "report",
    "sequence_pool",
    "sequence_softmax",
]

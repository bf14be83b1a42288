"""Fast GRUs and LSTMs on ragged batches, with the layers around them, for NumPy on a CPU."""

import importlib
from typing import TYPE_CHECKING

from seqkern import _fork  # noqa: F401 (it must look before _core loads OpenMP)

try:
    importlib.import_module("seqkern._core")
except ModuleNotFoundError as error:
    if error.name == "seqkern._core":
        error.add_note(
            "This is seqkern's source folder, not an installed build. "
            'Run Python from another folder, or build in place with "pip install -e .".'
        )
    raise

from seqkern import bitcode, crf, hsoftmax, optim
from seqkern._results import LossAndBackward, ResultAndBackward
from seqkern.arrow import from_arrow
from seqkern.code_tree import CodeTree, Paths
from seqkern.dense import Dense, DenseGradients, DenseWeights
from seqkern.files import load, save
from seqkern.indexing import SparseRows, gather, gather_grad, gather_nd, gather_nd_grad, scatter_add
from seqkern.paddle_ops import GRUUnitOutput, dynamic_gru, gru_unit, search_grnn
from seqkern.pooling import (
    PoolGradients,
    sequence_pool,
    sequence_pool_grad,
    sequence_softmax,
    sequence_softmax_grad,
)
from seqkern.ragged import (
    Ragged,
    TimeMajor,
    concat,
    from_time_major,
    offsets_from_lengths,
    pad,
    sequence_reverse,
    split,
    to_time_major,
    unpad,
)
from seqkern.recurrent import (
    GRU,
    LSTM,
    EmbeddedGRU,
    EmbeddedLSTM,
    GRUGradients,
    GRUOutput,
    GRUStack,
    GRUWeights,
    LSTMGradients,
    LSTMOutput,
    LSTMStack,
    LSTMStackGradients,
    LSTMState,
    LSTMWeights,
    StackGradients,
)
from seqkern.runtime import get_num_threads, info, set_num_threads

if TYPE_CHECKING:
    from seqkern import convert
else:

    def __getattr__(name):
        # Most programs convert nothing, and would pay a few milliseconds for the import.
        if name == "convert":
            return importlib.import_module("seqkern.convert")
        raise AttributeError(f"module 'seqkern' has no attribute {name!r}")


__version__ = "0.4.0"

__all__ = [
    "GRU",
    "LSTM",
    "CodeTree",
    "Dense",
    "DenseGradients",
    "DenseWeights",
    "EmbeddedGRU",
    "EmbeddedLSTM",
    "GRUGradients",
    "GRUOutput",
    "GRUStack",
    "GRUUnitOutput",
    "GRUWeights",
    "LSTMGradients",
    "LSTMOutput",
    "LSTMStack",
    "LSTMStackGradients",
    "LSTMState",
    "LSTMWeights",
    "LossAndBackward",
    "Paths",
    "PoolGradients",
    "Ragged",
    "ResultAndBackward",
    "SparseRows",
    "StackGradients",
    "TimeMajor",
    "bitcode",
    "concat",
    "convert",
    "crf",
    "dynamic_gru",
    "from_arrow",
    "from_time_major",
    "gather",
    "gather_grad",
    "gather_nd",
    "gather_nd_grad",
    "get_num_threads",
    "gru_unit",
    "hsoftmax",
    "info",
    "load",
    "offsets_from_lengths",
    "optim",
    "pad",
    "save",
    "scatter_add",
    "search_grnn",
    "sequence_pool",
    "sequence_pool_grad",
    "sequence_reverse",
    "sequence_softmax",
    "sequence_softmax_grad",
    "set_num_threads",
    "split",
    "to_time_major",
    "unpad",
]

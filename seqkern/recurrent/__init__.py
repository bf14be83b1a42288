"""Recurrent layers, stacks of them, and both behind an embedding."""

from seqkern._results import ResultAndBackward
from seqkern.recurrent.gru import (
    GRU,
    EmbeddedGRU,
    GRUGradients,
    GRUOutput,
    GRUStack,
    GRUWeights,
    StackGradients,
)
from seqkern.recurrent.lstm import (
    LSTM,
    EmbeddedLSTM,
    LSTMGradients,
    LSTMOutput,
    LSTMStack,
    LSTMStackGradients,
    LSTMState,
    LSTMWeights,
)

__all__ = [
    "GRU",
    "LSTM",
    "EmbeddedGRU",
    "EmbeddedLSTM",
    "GRUGradients",
    "GRUOutput",
    "GRUStack",
    "GRUWeights",
    "LSTMGradients",
    "LSTMOutput",
    "LSTMStack",
    "LSTMStackGradients",
    "LSTMState",
    "LSTMWeights",
    "ResultAndBackward",
    "StackGradients",
]

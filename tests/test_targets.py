"""Runs the arithmetic tests again under each choice that seqkern makes at import."""

import pytest

import seqkern as sk
from support import run_python

ARITHMETIC = [
    "linear/test_dense.py",
    "recurrent/test_activations.py",
    "recurrent/test_forward.py",
    "recurrent/test_paddle_ops.py",
    "recurrent/test_gradients.py",
    "recurrent/test_precision.py",
    "plans/test_functions.py",
    "plans/test_random_graphs.py",
    "plans/test_streaming.py",
    "ragged/test_indexing.py",
    "sequences/test_crf.py",
    "sequences/test_pooling.py",
    "test_optim.py",
    "trees/test_bitcode.py",
    "trees/test_hsoftmax.py",
]

info = sk.info()
SETTINGS = [{"SEQKERN_TARGET": name} for name in info["targets"] if name != info["target"]]
if info["matmul"] == "tile":
    # A forced BLAS may round a row by its neighbours, and only one thread always picks the same.
    SETTINGS.append({"SEQKERN_MATMUL": "blas", "OMP_NUM_THREADS": "1"})
else:
    SETTINGS.append({"SEQKERN_MATMUL": "tile"})


@pytest.mark.parametrize("setting", SETTINGS, ids=lambda s: "=".join(next(iter(s.items()))))
def test_arithmetic(setting):
    result = run_python("-m", "pytest", "-x", "-p", "no:cacheprovider", *ARITHMETIC, **setting)
    assert " passed" in result.stdout

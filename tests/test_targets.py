"""Runs the arithmetic tests again under each choice that seqkern makes at import."""

import pytest

import seqkern as sk
from support import TESTS, run_python

ARITHMETIC = (TESTS / "arithmetic.txt").read_text("utf-8").split()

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

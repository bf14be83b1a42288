import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import seqkern as sk

# For a long campaign, set SEQKERN_TEST_EXAMPLES=5000 and SEQKERN_TEST_SEED=fresh.
examples = int(os.environ.get("SEQKERN_TEST_EXAMPLES", 0))
settings.register_profile(
    "seqkern",
    max_examples=examples or (40 if os.environ.get("SEQKERN_CHECKED") == "1" else 100),
    derandomize=os.environ.get("SEQKERN_TEST_SEED") != "fresh",
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seqkern")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def default_threads():
    yield
    sk.set_num_threads(None)

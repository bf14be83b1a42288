"""What the tests of several examples need."""

import importlib.util
import os

import pytest

from support import TESTS

EXAMPLES = TESTS.parent / "examples"
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


def needs(present, what):
    """Skip a test that lacks something, unless every test must run."""
    required = os.environ.get("SEQKERN_TEST_ALL") == "1"
    return pytest.mark.skipif(not present and not required, reason=f"needs {what}")


def needs_files_of(package):
    """Like `support.optional`, for a package that must not be imported."""
    return needs(importlib.util.find_spec(package), package)

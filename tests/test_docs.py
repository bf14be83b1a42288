"""Every docstring example, and every Python block in the manual, runs."""

import doctest
import importlib
import pkgutil
import re

import numpy as np
import pytest

import seqkern as sk
from support import TESTS

MODULES = [m.name for m in pkgutil.walk_packages(sk.__path__, "seqkern.") if "._" not in m.name]
PAGES = [TESTS.parent / "README.md", *sorted(TESTS.parent.glob("docs/*.md"))]


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    result = doctest.testmod(importlib.import_module(name), extraglobs={"sk": sk, "np": np})
    assert result.attempted > 0
    assert result.failed == 0


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in python_blocks(page):
        exec(compile(block, page.name, "exec"), namespace)

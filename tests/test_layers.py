"""Imports go down only, and the recurrent drivers know no cell."""

import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "seqkern"
pytestmark = pytest.mark.skipif(not PACKAGE.exists(), reason="needs the source")

# From the bottom up. Modules may import their own layer, and those below.
LAYERS = [
    r"_base",
    r"_simd",
    r"_engine\.ragged",
    r"_engine\.linear",
    r"_engine|_types",
    r"_bind",
    r"_core",
    r"(?!convert|torch|onnx)\w*",
    r"convert",
    r"torch|onnx",
]


def layer_of(module):
    return next(i for i, name in enumerate(LAYERS) if re.match(rf"({name})(\.|$)", module))


def imported_by(path):
    pattern = r"^\s*(?:from seqkern\.?([\w.]*) c?import \(?([\w, ]*)|c?import seqkern\.([\w.]+))"
    for package, names, module in re.findall(pattern, path.read_text("utf-8"), re.MULTILINE):
        yield from [package or module] if package or module else re.findall(r"\w+", names)


def test_imports_go_down():
    sources = [p for p in PACKAGE.rglob("*") if p.suffix in (".py", ".pyx", ".pxd", ".pxi")]
    edges = {
        (".".join(path.relative_to(PACKAGE).with_suffix("").parts), target)
        for path in sources
        for target in imported_by(path)
    }
    assert ("_simd.tile", "_base.platform") in edges
    # The package's own __init__ gathers every public name.
    upward = [(a, b) for a, b in edges if layer_of(a) < layer_of(b) and a != "__init__"]
    assert upward == []


def test_the_drivers_name_no_cell_or_gate():
    words = r"\b(gru|lstm|reset|update|forget|candidate|peephole)"
    drivers = [p for p in (PACKAGE / "_engine/rnn").glob("*.p*") if p.stem not in ("gru", "lstm")]
    assert len(drivers) > 10
    assert [p.name for p in drivers if re.search(words, p.read_text("utf-8"), re.IGNORECASE)] == []


def test_one_file_has_pytorchs_private_names():
    private = r"torch\.(\w+\.)*_[a-zA-Z]|\._(parameters|version|cdata|\w*flat_weights|is_zero)"
    sources = [p for p in (PACKAGE / "torch").iterdir() if p.suffix in (".py", ".pyx", ".pxd")]
    texts = {p.name: p.read_text("utf-8").replace("seqkern.torch", "") for p in sources}
    assert [name for name, text in texts.items() if re.search(private, text)] == ["_internals.py"]

"""Imports go down only, and the recurrent drivers know no cell."""

import graphlib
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
    r"(?!convert|torch|onnx|_adapter_api)\w*",
    r"_adapter_api",
    r"convert",
    r"torch|onnx",
]


def layer_of(module):
    return next(i for i, name in enumerate(LAYERS) if re.match(rf"({name})(\.|$)", module))


def statements_in(path):
    """Each import's package and names, or else its module."""
    pattern = r"^\s*(?:from seqkern\.?([\w.]*) c?import (\([^)]*|.*)|c?import seqkern\.([\w.]+))"
    code = re.sub(r"#.*| as \w+", "", path.read_text("utf-8"))
    for package, names, module in re.findall(pattern, code, re.MULTILINE):
        yield package, re.findall(r"\w+", names), module


def imported_by(path):
    for package, names, module in statements_in(path):
        if module or (package and not (PACKAGE / package.replace(".", "/")).is_dir()):
            yield package or module
        else:  # of a package, the names may be modules
            yield from (f"{package}.{name}".lstrip(".") for name in names)


def imports():
    sources = [p for p in PACKAGE.rglob("*") if p.suffix in (".py", ".pyx", ".pxd", ".pxi")]
    return {
        (".".join(path.relative_to(PACKAGE).with_suffix("").parts), target)
        for path in sources
        for target in imported_by(path)
    }


def test_imports_go_down():
    edges = imports()
    assert ("_simd.tile", "_base.platform") in edges
    # The package's own __init__ gathers every public name.
    upward = [(a, b) for a, b in edges if layer_of(a) < layer_of(b) and a != "__init__"]
    assert upward == []


def test_no_engine_modules_import_each_other():
    needs = {}
    for module, target in imports():
        if module.startswith("_engine") and target != module:
            needs.setdefault(module, set()).add(target)
    assert "_engine.rnn.transposed" in needs["_engine.rnn.forward"]
    graphlib.TopologicalSorter(needs).prepare()


def test_the_adapters_import_one_private_module():
    adapters = "convert", "torch", "onnx"
    used = {b for a, b in imports() if a.startswith(adapters) and not b.startswith(adapters)}
    assert {each for each in used if re.search(r"(^|\.)_", each)} == {"_adapter_api"}
    sources = [
        p for name in adapters for p in (PACKAGE / name).rglob("*.py*") if p.suffix != ".pyc"
    ]
    statements = [each for path in sources for each in statements_in(path)]
    names = {
        n for package, names, _ in statements if not package.startswith(adapters) for n in names
    }
    assert "CELLS" in names and [name for name in names if re.match(r"_[a-zA-Z]", name)] == []
    private = r"\._(levels|network|bound|options|tables|lists|members|loss_grad)\b"
    code = {p.name: re.sub(r"(self|seqkern\.\w+)\.", "", p.read_text("utf-8")) for p in sources}
    assert [name for name, text in code.items() if re.search(private, text)] == []


def test_the_drivers_name_no_cell_or_gate():
    words = r"(?<![a-z])(gru|lstm|reset|update|forget|candidate|peephole|(in|out)put[_ ]gate)"
    assert all(re.search(words, each, re.I) for each in ("describe_lstm", "OUTPUT_GATE"))
    drivers = [p for p in (PACKAGE / "_engine/rnn").glob("*.p*") if p.stem not in ("gru", "lstm")]
    assert len(drivers) > 10
    assert [p.name for p in drivers if re.search(words, p.read_text("utf-8"), re.IGNORECASE)] == []


def test_one_file_has_pytorchs_private_names():
    private = r"torch\.(\w+\.)*_[a-zA-Z]|\._(parameters|version|cdata|\w*flat_weights|is_zero)"
    sources = [p for p in (PACKAGE / "torch").iterdir() if p.suffix in (".py", ".pyx", ".pxd")]
    texts = {p.name: p.read_text("utf-8").replace("seqkern.torch", "") for p in sources}
    assert [name for name, text in texts.items() if re.search(private, text)] == ["_internals.py"]

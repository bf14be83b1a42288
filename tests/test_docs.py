"""Every docstring example, and every Python block in the manual, runs."""

import doctest
import importlib.util
import inspect
import os
import pkgutil
import re
import runpy
import warnings

import numpy as np
import pytest

import g2p
import seqkern as sk
from support import TESTS, optional

MODULES = [f"seqkern.{m.name}" for m in pkgutil.iter_modules(sk.__path__) if m.name[0] != "_"]
MODULES.remove("seqkern.trees")  # it only reads old pickles
if not importlib.util.find_spec("torch"):
    MODULES.remove("seqkern.torch")
if not all(map(importlib.util.find_spec, ["onnx", "onnx_ir", "onnxruntime"])):
    MODULES.remove("seqkern.onnx")
PAGES = [TESTS.parent / "README.md", *sorted(TESTS.parent.glob("docs/*.md"))]
GENERATOR = runpy.run_path(str(TESTS.parent / "docs/make_reference.py"))
NEEDED_FIRST = {"keras": ["torch", "h5py"]}  # its back end here, and its files
os.environ["KERAS_BACKEND"] = "torch"
# Keras's get_weights() causes this on its PyTorch back end.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def need_imports(code):
    for name in re.findall(r"^(?:import|from) ([\w.]+)", code, re.MULTILINE):
        for needed in NEEDED_FIRST.get(name, ()):
            optional(needed)
        optional(name)
    if "from_onnx(" in code:
        optional("onnx_ir")
    # Importing g2p_en would start a download.
    if "g2p_en/" in code and not importlib.util.find_spec("g2p_en"):
        optional("g2p_en")


def public_things():
    """Every public module, function, class and method."""
    for module in map(importlib.import_module, ["seqkern", *MODULES]):
        yield module
        for thing in GENERATOR["public_names"](module).values():
            yield thing
            if inspect.isclass(thing):
                yield from GENERATOR["methods"](thing).values()


def docstrings():
    finder, names = doctest.DocTestFinder(), {"sk": sk, "np": np}
    tests = (test for thing in public_things() for test in finder.find(thing, extraglobs=names))
    # A function is also found through its module, under another name.
    return list({test.docstring: test for test in tests if test.examples}.values())


def test_everything_public_has_an_example():
    run = {test.docstring for test in docstrings()}
    missing = [t for t in public_things() if not inspect.ismodule(t) and t.__doc__ not in run]
    # The named results are shown by the calls that return them.
    assert [t for t in missing if not hasattr(t, "_fields")] == []


@pytest.mark.parametrize("test", docstrings(), ids=lambda test: test.name)
def test_docstrings(test):
    need_imports("".join(example.source for example in test.examples))
    assert doctest.DocTestRunner().run(test).failed == 0


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def readers_own_model():
    """The README assumes a PyTorch model, and its export in model.onnx."""
    torch, _, _ = map(optional, ["torch", "onnx", "onnxruntime"])
    model = torch.nn.LSTM(4, 8)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.ones(3, 1, 4),), "model.onnx", dynamo=False)
    return model


def trained_with(callback):
    """Fit a Lightning module, and give seqkern's report on it."""
    torch, lightning = optional("torch"), optional("lightning")

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return self.rnn(batch)[0].sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model = Model()
    model.rnn = torch.nn.GRU(3, 4)
    with warnings.catch_warnings(action="ignore"):
        options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
        lightning.Trainer(max_steps=2, callbacks=[callback], **options).fit(
            model, torch.utils.data.DataLoader([torch.ones(2, 3)] * 2)
        )
    return sk.torch.report(model)


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    if page.name == "README.md":
        namespace["model"] = readers_own_model()
    for block in python_blocks(page):
        need_imports(block)
        exec(compile(block, page.name, "exec"), namespace)
    if page.name == "pytorch.md":
        assert trained_with(namespace["Accelerate"]()).replaced == ["rnn"]
    if page.name == "README.md":
        said = [[g2p.PHONEMES[i] for i in word] for word in np.transpose(namespace["phonemes"][1:])]
        assert said == [["K", "AE1", "T"], ["SH", "UW1", "Z"]]
        assert namespace["session"].replaced


def test_the_reference_is_current():
    optional("torch"), optional("onnx"), optional("onnxruntime")
    listed = " ".join(GENERATOR["SUBJECTS"].values()).split()
    assert sorted(listed) == sorted([*sk.__all__, "torch", "onnx"])
    optional("seqkern.onnx")
    written = GENERATOR["PAGE"].read_text("utf-8")
    assert written == GENERATOR["reference"](), "run python docs/make_reference.py"


@pytest.mark.parametrize(
    "page", [*PAGES, TESTS.parent / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    for target, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", prose):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]

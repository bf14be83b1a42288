"""Checkpoints. The files in pickles/ were written by released versions; never rewrite them."""

import copy
import io

import numpy as np
import pytest

import seqkern as sk
from support import TESTS, optional

torch = optional("torch")
sktorch = optional("seqkern.torch")

TREES = sk.CodeTree.huffman([9, 5, 4, 3, 1]), sk.CodeTree.huffman([9, 4, 5, 1, 3])


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def heads():
    return [torch.nn.Sequential(sktorch.HierarchicalSoftmax(3, tree)) for tree in TREES]


@pytest.mark.skipif(np.__version__ == "1.26.0", reason="it opens no array that NumPy 2 pickled")
def test_old_modules_and_state_dicts_open_as_the_same_model():
    stored = torch.load(TESTS / "pickles/torch_modules.pt", weights_only=False)
    gru = sktorch.GRU(3, 2, num_layers=2, bidirectional=True, batch_first=True)
    head = sktorch.HierarchicalSoftmax(4, sk.CodeTree.huffman([3, 0, 9, 1, 0]), sparse=True)
    fresh = torch.nn.ModuleDict({"gru": gru, "head": head})
    fresh.load_state_dict(torch.load(TESTS / "pickles/torch_state_dict.pt", weights_only=True))
    for model in (stored["model"], copy.deepcopy(stored["model"]), fresh):
        y = model.gru(stored["x"], offsets=[0, 2, 5])[0]
        torch.testing.assert_close(model.head.log_probs(y), stored["log_probs"])
        model.head(y, [0, 1, -100, 3, 4]).sum().backward()
        assert repr(model) == repr(fresh)


@pytest.mark.parametrize("averaged", [False, True])
def test_loading_adopts_the_tree(averaged):
    (saved, fresh), x = heads(), torch.randn(4, 3)
    state = through_a_file(saved.state_dict())
    if averaged:
        state = {name: (value + value + value) / 3 for name, value in state.items()}
    fresh.load_state_dict(state)
    assert "0.tree_links" in state
    assert fresh[0].tree == TREES[0] != TREES[1]
    torch.testing.assert_close(fresh[0].log_probs(x), saved[0].log_probs(x))


def test_backward_uses_the_tree_of_its_call():
    (head,), x = heads()[0], torch.randn(4, 3, requires_grad=True)
    losses = [head(x, [0, 1, 2, 3]).sum() for _ in range(2)]
    expected = torch.autograd.grad(losses[0], x)
    head.tree = TREES[1]
    torch.testing.assert_close(torch.autograd.grad(losses[1], x), expected)


@pytest.mark.parametrize("spoil", [lambda t: t[1:], lambda t: t * 0, lambda t: t + 99])
def test_links_that_are_no_tree_change_nothing(spoil):
    saved, fresh = heads()
    state, before = saved.state_dict(), copy.deepcopy(fresh.state_dict())
    state["0.tree_links"] = spoil(state["0.tree_links"])
    with pytest.raises(RuntimeError, match=r"0\.tree_links is not a tree for this module"):
        fresh.load_state_dict(state)
    torch.testing.assert_close(fresh.state_dict(), before)


def test_a_module_built_on_the_meta_device_loads():
    with torch.device("meta"):
        fresh = heads()[1]
    saved, x = heads()[0], torch.randn(4, 3)
    fresh.to_empty(device="cpu").load_state_dict(saved.state_dict())
    torch.testing.assert_close(fresh[0].log_probs(x), saved[0].log_probs(x))


@pytest.mark.parametrize("tree", [*TREES, sk.CodeTree.balanced(7), sk.CodeTree.huffman([1])])
def test_a_tree_loads_with_weights_only(tree):
    assert through_a_file({"tree": tree})["tree"] == tree


def test_modules_of_format_2_open_as_the_same_model():
    stored = torch.load(TESTS / "pickles/torch_modules_2.pt", weights_only=False)
    for frozen in (stored["frozen"], copy.deepcopy(stored["frozen"])):
        assert sktorch.report(frozen).replaced == list(stored["results"])
        for name, layer in frozen.items():
            assert layer.precision == "int8"
            results = layer(stored["x"]), stored["results"][name]
            torch.testing.assert_close(*results, atol=2e-2, rtol=0)
    torch.testing.assert_close(stored["accelerated"](stored["x"]), stored["results"]["lstm"])
    torch.testing.assert_close(
        stored["crf"](stored["emissions"], [0, 3], [0, 2, 1]), stored["loss"]
    )

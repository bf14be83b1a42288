import numpy as np
import pytest

import seqkern as sk
from support import assert_close, optional, random_batch, run_code

torch = optional("torch")
nn, from_torch = torch.nn, sk.convert.from_torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_matches(stack, module, rng):
    x, offsets = random_batch(rng, [4, 1, 7, 2], module.input_size, stack.dtype)
    states = module.num_layers * (1 + module.bidirectional)
    h0 = rng.standard_normal((states, 4, module.hidden_size)).astype(stack.dtype)
    packed = nn.utils.rnn.pack_sequence(list(map(torch.tensor, sk.split(x, offsets))), False)
    with torch.no_grad():
        expected_y, expected_h = module.eval()(packed, torch.tensor(h0))
    y, h = stack(x, offsets, h0)
    assert_close(y, torch.cat(nn.utils.rnn.unpack_sequence(expected_y)))
    assert_close(h, expected_h)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("layers", "bias"), [(1, True), (2, False), (11, True)])
def test_modules(rng, layers, bias, bidirectional, dtype):
    module = nn.GRU(5, 7, layers, bias, bidirectional=bidirectional, dtype=dtype)
    assert_matches(from_torch(module), module, rng)


@pytest.mark.parametrize("bias", [False, True])
def test_cells(bias):
    cell, x, h = nn.GRUCell(5, 7, bias), torch.randn(3, 5), torch.randn(3, 7)
    assert_close(from_torch(cell).step(x, h[None])[0], cell(x, h).detach())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(rng, dtype):
    module = nn.GRU(5, 7, 2).to(dtype)
    stack = from_torch(dict(module.named_parameters()))
    assert stack.dtype == np.float32
    assert_matches(stack, module.float(), rng)


@pytest.mark.parametrize("prefix", ["module.rnn", "module.rnn."])
def test_saved_state_dicts_with_prefixes(rng, tmp_path, prefix):
    safetensors = optional("safetensors.numpy")
    parts = {"rnn": nn.GRU(5, 7, 2, bidirectional=True), "rnn2": nn.LSTM(2, 3)}
    model = nn.ModuleDict({"module": nn.ModuleDict(parts | {"fc": nn.Linear(2, 2)})})
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    np.savez(tmp_path / "m.npz", **arrays)
    safetensors.save_file(arrays, tmp_path / "m.safetensors")
    with np.load(tmp_path / "m.npz") as archive:
        for source in (model, archive, safetensors.load_file(tmp_path / "m.safetensors")):
            assert_matches(from_torch(source, prefix), parts["rnn"], rng)
    with pytest.raises(ValueError, match=r"under 'module\.rnn\.', 'module\.rnn2\.'"):
        from_torch(model)


def without(*parts):
    state = nn.GRU(2, 3, 3, bidirectional=True).state_dict()
    return {name: value for name, value in state.items() if not any(p in name for p in parts)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LSTM(2, 3), r"weight_hh_l0 has shape \(12, 3\), as in an LSTM"),
        (lambda: nn.LSTM(2, 3, proj_size=2), "weight_hr_l0"),
        (lambda: nn.RNNCell(2, 3), "plain RNN"),
        (lambda: nn.Linear(2, 3), "no GRU.*'weight', 'bias'"),
        (lambda: {"state_dict": without(), "epoch": 3}, "no GRU.*'state_dict', 'epoch'"),
        (lambda: without("bias_hh_l1_reverse"), "lacks 'bias_hh_l1_reverse'"),
        (lambda: without("l2_reverse"), "lacks .*weight_ih_l2_reverse"),
        (lambda: without("_l1"), "numbered 0, 2"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.GRU(2, 3), "weight_hh_l0"), "original0"),
        (lambda: optional("torch.nn.utils.prune").identity(nn.GRU(2, 3), "weight_ih_l0"), "_mask"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        from_torch(make())


def test_a_pickled_checkpoint_is_not_opened(tmp_path):
    torch.save(without(), tmp_path / "m.pt")
    with pytest.raises(TypeError, match="load a file first"):
        from_torch(tmp_path / "m.pt")


def test_arrays_need_no_framework():
    result = run_code("""
        import sys, numpy as np, seqkern as sk
        sk.convert.from_torch({"weight_ih": np.ones((3, 1)), "weight_hh": np.ones((3, 1))})
        sk.convert.from_keras([np.ones((1, 3))] * 2)
        sk.convert.from_paddle(np.ones((1, 3)), None, np.ones((1, 3)))
        frameworks = {"torch", "keras", "onnx", "paddle", "gensim", "fasttext", "pyarrow"}
        print(frameworks & set(sys.modules))
    """)
    assert result.stdout.strip() == "set()"

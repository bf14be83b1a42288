import pickle
from functools import partial

import numpy as np
import pytest

import seqkern as sk
from support import assert_close, optional, random_batch, run_code

torch = optional("torch")
nn, from_torch = torch.nn, sk.convert.from_torch
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_matches(stack, module, rng):
    x, offsets = random_batch(rng, [4, 1, 7, 2], module.input_size, stack.dtype)
    packed = nn.utils.rnn.pack_sequence(list(map(torch.tensor, sk.split(x, offsets))), False)
    with torch.no_grad():
        _, first = module.eval()(packed)  # some state that is not zero
        expected_y, expected_state = module(packed, first)
    y, state = stack(x, offsets, first)
    assert_close(y, torch.cat(nn.utils.rnn.unpack_sequence(expected_y)))
    for got, expected in zip(state, expected_state, strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("layers", "bias"), [(1, True), (2, False), (11, True)])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, partial(nn.LSTM, proj_size=3)])
def test_modules(rng, kind, layers, bias, bidirectional, dtype):
    module = kind(5, 7, layers, bias, bidirectional=bidirectional, dtype=dtype)
    assert_matches(from_torch(module), module, rng)


@pytest.mark.parametrize("bias", [False, True])
def test_cells(bias):
    x, h, c = torch.randn(3, 5), torch.randn(3, 7), torch.randn(3, 7)
    gru, lstm = nn.GRUCell(5, 7, bias), nn.LSTMCell(5, 7, bias)
    assert_close(from_torch(gru).step(x, h[None])[0], gru(x, h).detach())
    state = from_torch(lstm).step(x, (h[None], c[None]))
    assert_close(np.vstack(state), torch.stack(lstm(x, (h, c))).detach())


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_time_major_modules_input_is_never_misread(kind):
    module, table, ids = kind(5, 7, 2), torch.randn(9, 5), torch.randint(9, (4, 4))
    x, model = table[ids], nn.ModuleDict({"rnn": module})
    expected = module(x)[0].detach()
    for stack in (from_torch(module), from_torch(model, "rnn")):
        for each in (stack, stack.with_precision("int16"), pickle.loads(pickle.dumps(stack))):
            with pytest.raises(ValueError, match="batch_first"):
                each(x)
        with pytest.raises(ValueError, match="batch_first"):
            stack.with_embedding(table)(ids)
        assert_close(stack(x[:, 0]).y, expected[:, 0])
    assert_close(from_torch(module, batch_first=False).with_embedding(table)(ids).y, expected)
    stacks = [from_torch(module, batch_first=True), from_torch(module.state_dict())]
    module.batch_first = True
    for stack in (*stacks, from_torch(module)):
        assert_close(stack(x).y, module(x)[0].detach())
    with pytest.raises(ValueError, match="batch_first must be True or False"):
        from_torch(module, batch_first="False")


def test_subclasses_that_keep_a_standard_forward(rng):
    class Initialised(nn.LSTM):
        def reset_parameters(self):
            super().reset_parameters()
            nn.init.ones_(self.bias_ih_l0)

    ours = optional("seqkern.torch").GRU(5, 7)
    for module, plain in ((Initialised(5, 7), nn.LSTM(5, 7)), (ours, nn.GRU(5, 7))):
        plain.load_state_dict(module.state_dict())
        assert_matches(from_torch(module), plain, rng)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTMCell])
def test_a_layer_that_may_compute_something_else_is_refused(kind):
    def changed(self, x):
        return kind.forward(self, 2 * x)

    layers = [type("Own", (kind,), {name: changed})(2, 3) for name in ("forward", "__call__")]
    layers += [patched := kind(2, 3), before := kind(2, 3), after := kind(2, 3)]
    patched.forward = partial(changed, patched)
    before.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    after.register_forward_hook(lambda _, inputs, outputs: outputs[::-1])
    for layer in layers:
        for source, prefix in ((layer, ""), (nn.Sequential(nn.Sequential(layer)), "0.0")):
            with pytest.raises(ValueError, match=r"forward.*state_dict\(\)"):
                from_torch(source, prefix)
            assert from_torch(source.state_dict(), prefix).hidden_size == 3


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("bias", [False, True])
def test_linear_layers(bias, dtype):
    head = nn.Linear(5, 3, bias, dtype=dtype)
    model = nn.ModuleDict({"rnn": nn.GRU(2, 5), "head": head, "head2": nn.Linear(1, 1)})
    results = [from_torch(head), from_torch(model, "head"), from_torch(model.state_dict(), "head")]
    x = torch.randn(2, 4, 5).double()
    for dense in results:
        assert dense.dtype == (np.float64 if dtype == torch.float64 else np.float32)
        assert_close(dense(x), head.double()(x).detach())
    head.register_forward_hook(lambda *_: 0)
    with pytest.raises(ValueError, match="forward hooks"):
        from_torch(model, "head")


@pytest.mark.parametrize("wrapper", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_training_checkpoints(rng, wrapper):
    model = nn.ModuleDict({"rnn": nn.GRU(5, 7), "head": nn.Linear(7, 2)})
    weights, optimiser = model.state_dict(prefix=wrapper), torch.optim.SGD(model.parameters(), 0.1)
    rest = {"epoch": 3, "optimizer": optimiser.state_dict(), "options": {"weight_decay": 0.1}}
    for checkpoint in (weights, {"state_dict": weights} | rest, {"net": {"model": weights}} | rest):
        assert_matches(from_torch(checkpoint, "rnn"), model.rnn, rng)
        assert from_torch(checkpoint, "head").output_size == 2
        with pytest.raises(ValueError, match=f"recurrent weights under '{wrapper}rnn.'"):
            from_torch(checkpoint)


def test_a_checkpoint_with_two_models_is_not_guessed_at(rng):
    modules = nn.GRU(5, 7), nn.GRU(5, 7)
    source = {"model": modules[0].state_dict(), "ema": modules[1].state_dict()}
    with pytest.raises(ValueError, match="more than once") as caught:
        from_torch(source)
    advice = str(caught.value).partition("pass ")[2].replace(" with", ",").split(" or ")
    for arguments, module in zip(advice, modules, strict=True):
        assert_matches(eval(f"from_torch({arguments})"), module, rng)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.LSTMCell, nn.Linear])
def test_the_advice_for_a_quantised_layer(kind):
    model = nn.ModuleDict({"layer": kind(5, 7)})
    quantised = torch.ao.quantization.quantize_dynamic(model)
    for source in (quantised, quantised.state_dict()):
        with pytest.raises(ValueError, match=r"quantised.*with_precision"):
            from_torch(source, "layer")
    assert "int8" in repr(from_torch(model, "layer").with_precision("int8"))


def test_the_advice_for_pruned_and_parametrised_layers(rng):
    prune, module = optional("torch.nn.utils.prune"), nn.GRU(5, 7)
    prune.l1_unstructured(module, "weight_ih_l0", 0.5)
    nn.utils.parametrizations.weight_norm(module, "weight_hh_l0")
    prune.remove(module, "weight_ih_l0")
    nn.utils.parametrize.remove_parametrizations(module, "weight_hh_l0")
    assert_matches(from_torch(module), module, rng)


def without(*parts):
    state = nn.GRU(2, 3, 3, bidirectional=True).state_dict()
    return {name: value for name, value in state.items() if not any(p in name for p in parts)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: without() | {"weight_hr_l0": np.ones((2, 3))}, "lacks 'weight_hr_l0_reverse'"),
        (lambda: without() | {"norm.weight": np.ones(3)}, "has 'norm.weight'"),
        (lambda: nn.RNNCell(2, 3), "plain RNN"),
        (lambda: nn.Embedding(2, 3), "Embedding is no GRU, LSTM or Linear"),
        (lambda: nn.Conv1d(2, 3, 1).state_dict(), r"weight must have shape"),
        (lambda: nn.BatchNorm1d(2).state_dict(), "running_mean"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)), "original0"),
        (lambda: nn.Sequential(nn.Linear(2, 3)), r"other weights under '0\.'"),
        (lambda: {"step": 1, "epoch": 3}, "no weights at all, only 'step', 'epoch'"),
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
        sk.convert.from_keras([np.ones((1, 4))] * 2, recurrent_activation="sigmoid")
        sk.convert.from_paddle(np.ones((1, 3)), None, np.ones((1, 3)))
        frameworks = {"torch", "keras", "onnx", "paddle", "gensim", "fasttext", "pyarrow", "h5py"}
        print(frameworks & set(sys.modules))
    """)
    assert result.stdout.strip() == "set()"

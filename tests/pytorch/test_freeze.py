"""accelerate() and freeze() on whole models."""

import copy
import io
import types

import numpy as np
import pytest

import seqkern as sk
from support import optional, served

from .test_drop_in import FORMS, SLOW, assert_same, first_state, flat, padded, parts
from .uses import USES, Subject

torch = optional("torch")
sktorch = optional("seqkern.torch")
prune = optional("torch.nn.utils.prune")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore")


def step(cell, x):
    return torch.cat(parts(cell(x, cell(x))))


def rows(layer, x):
    return layer(x).flatten()


# A layer of a given width, how to call it, and the input's leading axes.
LAYERS = {
    "GRU": (lambda n: nn.GRU(n, n, 2, batch_first=True), padded, (2, 3)),
    "LSTM": (lambda n: nn.LSTM(n, n, bias=False, bidirectional=True), padded, (2, 3)),
    "GRUCell": (lambda n: nn.GRUCell(n, n, bias=False), step, ()),
    "LSTMCell": (lambda n: nn.LSTMCell(n, n), step, (2,)),
    "Linear": (lambda n: nn.Linear(n, 400), rows, (2, 1)),
}
WIDE = 128  # narrow matrices stay in float32 at any precision
each_layer = pytest.mark.parametrize("name", LAYERS)


def subject(name, dtype=torch.float64, width=3):
    make, call, axes = LAYERS[name]
    torch.manual_seed(0)
    return Subject(make(width).to(dtype), call, (*axes, width))


@pytest.fixture
def preparations(monkeypatch):
    found, snapshot = [], sktorch._snapshot
    for name in ("prepare_borrowed", "BoundDense"):
        real = getattr(snapshot, name)
        monkeypatch.setattr(snapshot, name, lambda *given, f=real: found.append(1) or f(*given))
    return found


def test_accelerate_changes_only_the_class():
    model = nn.ModuleList(
        [nn.GRU(3, 3), nn.LSTM(3, 3), nn.GRUCell(3, 3), nn.GRU(3, 3), nn.RNN(3, 3)]
    )
    model[3].forward, calls = lambda x: x, []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    optimizer, before = torch.optim.SGD(model.parameters(), 1), copy.deepcopy(model.state_dict())
    assert sktorch.accelerate(model) is model
    assert list(map(type, model)) == [sktorch.GRU, sktorch.LSTM, nn.GRUCell, nn.GRU, nn.RNN]
    assert_same([model.state_dict(), before])
    model[0](torch.ones(2, 3))[0].sum().backward()
    optimizer.step()
    assert calls == [1]
    assert not torch.equal(model[0].weight_ih_l0, before["0.weight_ih_l0"])


@each_layer
@pytest.mark.parametrize("precision", ["full", "int16", "int8"])
def test_a_frozen_copy_prepares_once_and_leaves_the_original(name, precision, preparations):
    model = subject(name, torch.float32, WIDE)
    kind, frozen, x = type(model.layer), sktorch.freeze(model, precision), model.input()
    assert (type(model.layer), model.training) == (kind, True)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert isinstance(frozen.layer, kind)
    assert f"precision='{precision}'" in repr(frozen)
    assert_same([frozen(x), model(x)], {"full": 1e-5, "int16": 1e-3, "int8": 5e-2}[precision])
    torch.save(frozen.state_dict(), io.BytesIO())
    is_exact = torch.equal(frozen(x), sktorch.freeze(model, "full")(x))
    assert is_exact == (served(precision) == "full")
    assert len(preparations) == 2


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_every_form_of_input_reaches_the_prepared_weights(form, dtype, batch_first, preparations):
    layer = nn.LSTM(3, WIDE, 2, proj_size=100, bidirectional=True, batch_first=batch_first)
    model = Subject(layer.to(getattr(torch, dtype)), *FORMS[form])
    x, frozen = model.input(), sktorch.freeze(model, "int8")
    preparations.clear()
    assert_same([frozen(x), model(x)], 5e-2)
    assert not preparations
    assert not torch.equal(frozen(x), sktorch.freeze(model)(x))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_states_and_strides_are_pytorchs(kind, batch_first):
    layer = getattr(nn, kind)(3, 3, 2, batch_first=batch_first).double()
    frozen, x = sktorch.freeze(layer), torch.randn(4, 4, 3).double()
    state = first_state(layer, x, 4)
    single = torch.utils._pytree.tree_map(lambda part: part[:, 0], state)
    for arguments in [(x, state), (x[:, 0], single), (x[:, 1],), (x, copy.copy(state))]:
        assert_same([frozen(*arguments), layer(*arguments)])
    assert frozen(x)[0].stride() == layer(x)[0].stride()
    for arguments in [(x, single), (x[0], state), (x[:2, :2], state), (x.float(),), (x[None],)]:
        with pytest.raises((RuntimeError, ValueError)) as theirs:
            layer(*arguments)
        with pytest.raises(theirs.type):
            frozen(*arguments)


@pytest.mark.parametrize("name", ["GRUCell", "LSTMCell", "Linear"])
def test_wrong_input_gets_pytorchs_error(name):
    frozen = sktorch.freeze(model := subject(name))
    for x in (torch.ones(2, 5).double(), model.input().float(), torch.tensor(1.0).double()):
        with pytest.raises((RuntimeError, ValueError)) as theirs:
            model(x)
        with pytest.raises(theirs.type):
            frozen(x)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        (name, use)
        for name in LAYERS
        for use in USES
        if use not in SLOW and (use != "mapped" or name == "Linear")
    ],
)
def test_each_use(name, use):
    frozen = sktorch.freeze(model := subject(name))
    if use not in ("copied", "traced", "exported", "lazily_negated_input", "tensor_subclass"):
        frozen.requires_grad_()
    assert_same(USES[use](each) for each in (frozen, model))


def halved(model):
    return {name: value / 2 for name, value in model.state_dict().items()}


@each_layer
def test_pickles_keep_the_precision(name):
    frozen, file = sktorch.freeze(subject(name, torch.float32, WIDE), "int8"), io.BytesIO()
    torch.save(frozen, file)
    for other in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        copy.deepcopy(frozen),
    ):
        assert torch.equal(other(frozen.input()), frozen(frozen.input()))


def test_owners_that_read_or_share_weights():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(40, 32), nn.Linear(32, 40)
            self.head.weight = self.embedding.weight
            self.attention = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
            self.rnn = prune.l1_unstructured(nn.GRU(32, 32), "weight_hh_l0", 0.5)
            self.extra = nn.utils.weight_norm(nn.Linear(32, 32))

        def forward(self, ids):
            x = self.extra(self.rnn(self.attention(self.embedding(ids)))[0])
            return self.head(x) + x @ self.head.weight.T + next(self.parameters()).new_ones(1)

    model, ids = Model().eval(), torch.arange(6).view(2, 3)
    frozen = sktorch.freeze(model)
    assert frozen.head.weight is frozen.embedding.weight
    assert type(frozen.attention.self_attn.out_proj) is type(model.attention.self_attn.out_proj)
    assert_same([frozen(ids), model(ids)], 1e-4)
    assert list(frozen.state_dict()) == list(model.state_dict())


def test_compile_keeps_the_prepared_weights():
    class Model(nn.Module):
        def __init__(self, n=WIDE):
            super().__init__()
            self.rnn, self.cell, self.head = nn.LSTM(3, n), nn.GRUCell(n, n), nn.Linear(n, n)

        def forward(self, x):
            return self.head(self.cell(self.rnn(x)[0][-1]))

    frozen, x = sktorch.freeze(Model(), "int8"), torch.randn(5, 2, 3)
    for whole in (True, False):
        torch.compiler.reset()
        with torch._dynamo.config.patch(allow_rnn=whole):
            program = torch.compile(frozen, backend="aot_eager", fullgraph=whole)
            assert torch.equal(program(x), frozen(x))
            frozen.load_state_dict(halved(frozen))
            assert torch.equal(program(x), frozen(x))


def test_a_frozen_layer_converts_and_scripts():
    frozen, x = sktorch.freeze(nn.GRU(3, 4)), torch.randn(5, 3)
    np.testing.assert_array_equal(sk.convert.from_torch(frozen)(x).y, frozen(x)[0])
    model = sktorch.freeze(nn.Sequential(nn.Linear(3, 400), nn.GRUCell(400, 2)))
    assert_same([model(x), torch.jit.script(model)(x)], 1e-5)
    assert_same([flat(frozen(x)), flat(sktorch.freeze(frozen, "int16")(x))], 1e-3)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="precision must be one of"):
        sktorch.freeze(nn.ReLU(), "int4")
    for call in (sktorch.freeze, sktorch.accelerate):
        with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not OrderedDict"):
            call(nn.GRU(3, 3).state_dict())
        with pytest.raises(TypeError, match=r"that it holds: model\.policy$"):
            call(types.SimpleNamespace(policy=nn.GRU(3, 3), steps=1))
        with pytest.raises(TypeError, match=r"TorchScript.*seqkern\.onnx"):
            call(torch.jit.script(nn.ReLU()))


def test_formats_names_each_weight_as_pytorch_does():
    model = torch.nn.ModuleDict(
        {"rnn": torch.nn.LSTM(8, 64, bidirectional=True), "head": torch.nn.Linear(128, 64)}
    )
    frozen = sktorch.freeze(model, "int8")
    with torch.no_grad():
        frozen["head"](torch.ones(4, 128) * torch.tensor([[1], [1], [1], [1e9]]))
    formats = sktorch.formats(frozen)
    assert list(formats) == [name for name, _ in model.named_parameters() if "weight" in name]
    assert formats["head.weight"] == {served("int8"): 0.75, "full": 0.25}
    assert formats["rnn.weight_ih_l0_reverse"] == {"full": 1} and sktorch.formats(model) == {}

"""What accelerate() and freeze() reach, and what they say about the rest."""

import abc
import copy
import functools
import pickle
import threading
import warnings
import weakref

import pytest

from support import optional, served

from .test_drop_in import assert_same, flat

torch = optional("torch")
sktorch = optional("seqkern.torch")
nn = torch.nn

WIDE = 96
CALLS = {"accelerate": sktorch.accelerate, "freeze": sktorch.freeze}
each_call = pytest.mark.parametrize("call", CALLS)


def operators_in(call):
    with torch.profiler.profile(acc_events=True) as profile:
        call()
    return {event.name for event in profile.events()}


class WithLengths(nn.LSTM):
    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [2, len(x)], enforce_sorted=False)
        return super().forward(packed)


class Doubling(abc.ABC, nn.RNNBase):
    """As in pytorch-forecasting, the forward is in a class that comes before PyTorch's."""

    def forward(self, x):
        y, state = super().forward(x)
        return self.factor() * y, state

    @abc.abstractmethod
    def factor(self): ...


class Mixed(Doubling, nn.GRU):
    def factor(self):
        return 2


def logged(method):
    return lambda *arguments: method(*arguments)


class Clashing(nn.GRU):
    """Its names are those that a replacement might want for itself."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.precision, self._prepared, self._cell = 16, 1, 2

    @logged
    def forward(self, x):
        return self._forward(x * self.precision / 16 * self._prepared)

    def _forward(self, x):
        return super(Clashing, self).forward(x)  # noqa: UP008


class OwnState(nn.LSTM):
    def __getstate__(self):
        return self.input_size, self.hidden_size, self.state_dict()

    def __setstate__(self, state):
        self.__init__(*state[:2])
        self.load_state_dict(state[2])


class OfOurs(sktorch.GRU):
    def forward(self, x):
        return super().forward(-x)


@each_call
@pytest.mark.parametrize("kind", [WithLengths, Mixed, Clashing, OwnState, OfOurs])
def test_a_subclass_runs_its_own_code_on_the_kernels(kind, call):
    model, x = nn.Sequential(kind(WIDE, WIDE)), torch.randn(3, 2, WIDE)
    expected, text = flat(model(x)), repr(model)
    fast = CALLS[call](CALLS[call](model))
    for each in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert type(each[0]) is type(fast[0])
        assert isinstance(each[0], kind)
        assert repr(each).replace(", precision='full'", "") == text
        assert sktorch.report(each) == (["0"], {})
        assert_same([flat(each(x)), expected], 1e-5)
        with torch.no_grad():
            names = operators_in(functools.partial(each, x))
        assert not names & {"aten::gru", "aten::lstm"}
        assert any(name.startswith("seqkern::frozen") for name in names) == (call == "freeze")


def test_a_subclass_trains():
    models, x = [Mixed(3, 4)], torch.randn(5, 2, 3)
    models.append(sktorch.accelerate(copy.deepcopy(models[0])))
    assert_same((torch.autograd.grad(m(x)[0].sum(), m.parameters()) for m in models), 1e-5)


def test_a_subclass_is_traced_once_and_may_copy_itself():
    class Own(nn.GRU):
        def forward(self, x):
            return super().forward(2 * x)

        def __deepcopy__(self, memo):
            (twin := type(self)(3, 4)).load_state_dict(self.state_dict())
            return twin

    model, x = nn.Sequential(Own(3, 4)), torch.randn(5, 2, 3)
    frozen = sktorch.freeze(model)
    for each in (torch.fx.symbolic_trace(frozen), copy.deepcopy(frozen)):
        assert_same([each(x), model(x)], 1e-5)


def test_a_subclass_of_a_cell_is_frozen():
    class Skipping(nn.GRUCell):
        def forward(self, x):
            return x + super().forward(x)

    cell, x = Skipping(WIDE, WIDE), torch.randn(WIDE)
    frozen = sktorch.freeze(cell, "int16")
    assert (frozen(x) - cell(x)).abs().max() < 1e-3
    assert list(sktorch.formats(frozen).values()) == [{served("int16"): 1}] * 2


class Direct(nn.GRU):
    def forward(self, x):
        return nn.GRU.forward(self, x)


class OwnType(nn.GRU):
    def forward(self, x):
        return super(type(self), self).forward(x)


class Permuting(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return 2 * hx


class BeneathDirect(Direct):
    def forward(self, x):
        return super().forward(x)


class Registering(nn.GRU):
    def __init_subclass__(cls, *, name):
        pass


def with_own_forward():
    layer = nn.GRU(3, 3)
    layer.forward = layer.forward
    return layer


def quantised():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(3, 3)))[0]


SKIPPED = {
    "only GRUs and LSTMs": lambda: nn.RNN(3, 3),
    "quantised": quantised,
    "TorchScript.*seqkern.onnx": lambda: torch.jit.trace(nn.GRU(3, 3), torch.ones(4, 2, 3)),
    "replaced on the instance": with_own_forward,
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.GRU(3, 3), "weight_hh_l0"),
    "never calls super": lambda: Direct(3, 3),
    "Direct's forward": lambda: BeneathDirect(3, 3),
    "each new subclass": lambda: Registering(3, 3),
    "its own type": lambda: OwnType(3, 3),
    "overrides permute_hidden": lambda: Permuting(3, 3),
}


@each_call
@pytest.mark.parametrize("reason", SKIPPED)
def test_a_line_that_changes_nothing_says_why(reason, call):
    with warnings.catch_warnings(action="ignore"):
        model, x = nn.Sequential(nn.Linear(400, 3), SKIPPED[reason]()), torch.randn(4, 2, 400)
        expected = model(x)
    with pytest.warns(UserWarning, match=reason) as said:
        fast = CALLS[call](model)
    assert [each.filename for each in said if "seqkern" in str(each.message)] == [__file__]
    assert list(sktorch.report(fast).skipped) == ["1"]
    assert sktorch.report(fast).replaced == ["0"] * (call == "freeze")
    assert_same([fast(x), expected], 2e-2)


def test_the_report_before_and_after():
    model = nn.ModuleDict({"rnn": nn.GRU(3, 3), "decoder_cell": nn.GRUCell(3, 3)})
    assert "call accelerate() or freeze()" in sktorch.report(model).skipped["rnn"]
    assert str(sktorch.report(sktorch.accelerate(model))).splitlines()[:2] == [
        "layer         runs on",
        "rnn           seqkern",
    ]
    assert "only freeze()" in sktorch.report(model).skipped["decoder_cell"]
    assert sktorch.report(frozen := sktorch.freeze(model)) == (["rnn", "decoder_cell"], {})
    assert "move it to the CPU" in sktorch.report(frozen.to("meta")).skipped["rnn"]
    assert sktorch.report(sktorch.accelerate(nn.ReLU())) == ([], {})


def test_a_scripted_part_is_left_as_it_is():
    with warnings.catch_warnings(action="ignore"):
        model = nn.Sequential(torch.jit.script(nn.Linear(WIDE, WIDE)), nn.LSTM(WIDE, WIDE))
    frozen, x = sktorch.freeze(model, "int16"), torch.randn(2, WIDE)
    assert sktorch.report(frozen).replaced == ["1"]
    assert not any(weight.requires_grad for weight in frozen.parameters())
    assert all(weight.requires_grad for weight in model.parameters())
    assert_same([frozen(x), model(x)], 1e-3)


class Shared(nn.Dropout):
    def __deepcopy__(self, memo):
        return self


def through_a_global(model):
    return eval("lambda x: [model.rnn(row) for row in x]", {"model": model})


def through_a_class(model):
    class Part(nn.Module):
        def encode(self, x):
            return model.rnn(x)

    return Part()


HOLDERS = {
    "method": through_a_class,
    "closure": lambda model: lambda x: model.rnn(x),
    "default": lambda model: {"steps": [lambda x, rnn=model.rnn: rnn(x)]},
    "global": through_a_global,
    "weight": lambda model: functools.partial(lambda w=model.rnn.bias_ih_l0: w),
    "weak": lambda model: weakref.ref(model),
    "shared": lambda model: Shared(),
    "lock": lambda model: threading.Lock(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_model_that_has_no_true_copy_is_frozen_only_in_place(holder):
    model = nn.ModuleDict({"rnn": nn.GRU(3, 3)})
    model.extra = HOLDERS[holder](model)
    with pytest.raises(TypeError, match="inplace=True"):
        sktorch.freeze(model)
    assert type(model.rnn) is nn.GRU
    assert all(each.training for each in model.modules())
    weights = list(model.parameters())
    assert sktorch.freeze(model, "int8", inplace=True) is model
    assert (model.rnn.precision, model.training) == ("int8", False)
    assert list(map(id, model.parameters())) == list(map(id, weights))


def test_harmless_functions_and_computed_tensors_are_copied():
    model, seen = nn.Sequential(nn.GRU(3, 3)), []
    model[0].register_forward_hook(lambda layer, *_: seen.append(type(layer).__name__))
    model.step, model.last = (
        model[0].forward,
        torch.distributions.Normal(model[0].bias_ih_l0 * 2, 1),
    )
    frozen = sktorch.freeze(model)
    frozen(torch.ones(1, 3))
    assert seen == ["FrozenGRU"]
    assert frozen.step.__self__ is frozen[0]


def test_the_profiler_names_seqkerns_time():
    x, layer = torch.randn(2, 3), sktorch.GRU(3, 3)
    assert {"seqkern::layers", "seqkern::layers_backward"} <= operators_in(
        lambda: layer(x)[0].sum().backward()
    )
    assert "seqkern::sequence_pool" in operators_in(lambda: sktorch.sequence_pool(x, [0, 2]))
    frozen = sktorch.freeze(nn.Linear(3, 400))
    assert "seqkern::frozen_linear" in operators_in(lambda: frozen(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.GRUCell, nn.LSTMCell, nn.Linear])
@pytest.mark.parametrize("x_type", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lower", [torch.bfloat16, torch.float16])
def test_under_autocast_frozen_layers_serve_in_pytorchs_types(kind, x_type, lower):
    layer, x = kind(WIDE, WIDE), torch.randn(2, WIDE).to(x_type)
    frozen = sktorch.freeze(layer)
    with torch.no_grad(), torch.autocast("cpu", lower):
        try:
            expected = layer(x)
        except RuntimeError:
            pytest.skip("PyTorch's own layer cannot run here")
        assert_same([frozen(x), expected], 3e-2)
        assert any(name.startswith("seqkern::frozen") for name in operators_in(lambda: frozen(x)))


@pytest.mark.parametrize("rate", [0.5, 2, 8])
def test_wide_bfloat16_work_goes_to_pytorch_only_where_that_is_faster(rate, monkeypatch):
    monkeypatch.setattr(optional("seqkern.torch._route"), "_BFLOAT16_RATE", rate)
    layer, x = sktorch.GRU(512, 512), torch.randn(2, 512, 512)
    frozen = sktorch.freeze(layer)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        calls = lambda: layer(x[:, :1]), lambda: layer(x), lambda: frozen(x)
        handed_over = ["aten::gru" in operators_in(call) for call in calls]
    assert handed_over == [False, rate > 1, rate > 2]


@pytest.mark.filterwarnings("ignore")
def test_compile_under_autocast():
    model = nn.Sequential(nn.Linear(WIDE, WIDE), nn.GRUCell(WIDE, WIDE))
    frozen, x = sktorch.freeze(model), torch.randn(2, WIDE)
    torch.compiler.reset()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(torch.compile(frozen, backend="aot_eager", fullgraph=True)(x), frozen(x))

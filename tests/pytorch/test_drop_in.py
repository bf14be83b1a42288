"""Whatever works with PyTorch's GRU and LSTM gives the same result with ours."""

import itertools
import tracemalloc

import pytest

from support import optional

from .uses import USES, Subject, checkpoint, through_onnx

torch = optional("torch")
sktorch = optional("seqkern.torch")
rnn = torch.nn.utils.rnn
prune = optional("torch.nn.utils.prune")

# PyTorch's tracers and oneDNN warn about their own limits.
pytestmark = pytest.mark.filterwarnings("ignore")

KINDS = {"GRU": ("GRU", {}), "LSTM": ("LSTM", {}), "projected": ("LSTM", {"proj_size": 2})}
each_kind = pytest.mark.parametrize("kind", KINDS)
OFFSETS = [0, 2, 2, 6, 7]


def twins(kind, dtype=torch.float64, **options):
    """Ours, then PyTorch's."""
    name, more = KINDS[kind]
    for library in (sktorch, torch.nn):
        torch.manual_seed(0)
        yield getattr(library, name)(3, 3, **more, **options, dtype=dtype)


def parts(state):
    return list(state) if isinstance(state, tuple) else [state]


def flat(result):
    y, state = result
    y = y.data if isinstance(y, rnn.PackedSequence) else y
    return torch.cat([part.flatten() for part in (y, *parts(state))])


def first_state(layer, x, sequences):
    """Computed from x, so that a use reaches its gradient too."""
    layers = layer.num_layers * (1 + layer.bidirectional)
    widths = layer.proj_size or layer.hidden_size, layer.hidden_size
    ramp = torch.arange(layers * sequences, device=x.device).view(layers, sequences, 1).cos()
    h, c = (ramp.to(x.dtype) * x.flatten().repeat(width)[:width] for width in widths)
    return h if layer.mode == "GRU" else (h, c)


def padded(layer, x):
    return flat(layer(x))


def packed(layer, x):
    steps, order = (
        torch.tensor([3, 2, 1, 1], device="cpu"),
        torch.tensor([1, 2, 0], device=x.device),
    )
    return flat(layer(rnn.PackedSequence(x, steps, order), first_state(layer, x, 3)))


def ragged(layer, x, offsets=OFFSETS):
    state = first_state(layer, x, len(offsets) - 1)
    if isinstance(layer, (sktorch.GRU, sktorch.LSTM)):
        return flat(layer(x, state, offsets=offsets))
    ys, states = [], []
    for i, (start, end) in enumerate(itertools.pairwise(offsets)):
        own = [part[:, i] for part in parts(state)]
        if start < end:
            y, last = layer(x[start:end], tuple(own) if len(own) == 2 else own[0])
            ys, own = [*ys, y], parts(last)
        states.append(own)
    return flat((torch.cat(ys), tuple(torch.stack(each, 1) for each in zip(*states, strict=True))))


FORMS = {"padded": (padded, (2, 3, 3)), "packed": (packed, (7, 3)), "ragged": (ragged, (7, 3))}
# PyTorch's own layers have no rule for vmap, and do none of these on a PackedSequence.
NOT_PACKED = {"functional_gradient", "tangent_by_jvp"}
# These take about a second each, so they get few cases.
SLOW = {
    "exported": [("GRU", "padded"), ("projected", "ragged")],
    "recorded_by_make_fx": [("GRU", "padded")],
    "compiled": [("LSTM", "packed")],
}
CASES = [
    (kind, form, use)
    for kind, form, use in itertools.product(KINDS, FORMS, USES)
    if use != "mapped"
    and not (form == "packed" and use in NOT_PACKED)
    and (use not in SLOW or (kind, form) in SLOW[use])
]


def assert_same(results, tolerance=1e-10):
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("kind", "form", "use"), CASES)
def test_each_use(kind, form, use):
    layers = twins(kind, bidirectional=True, batch_first=True)
    assert_same(USES[use](Subject(layer, *FORMS[form])) for layer in layers)


@each_kind
@pytest.mark.parametrize("form", FORMS)
def test_ordinary_calls_stay_on_the_kernels(kind, form):
    model = Subject(next(twins(kind, num_layers=2, dropout=0.5)), *FORMS[form])
    with torch.profiler.profile() as profile:
        USES["checkpointed"](model)
        USES["in_inference_mode"](model.eval())
    assert not {event.name for event in profile.events()} & {"aten::gru", "aten::lstm"}


@each_kind
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_residual_in_place(kind, checkpointed):
    def gradients(layer):
        def block(x):
            x = x * 1
            y = layer(x)[0]
            x[..., : y.shape[2]] += y
            return x

        x = Subject(layer, None, (4, 2, 3)).input()
        y = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
        return torch.autograd.grad(y.square().sum(), layer.parameters())

    assert_same(map(gradients, twins(kind, batch_first=True)))


@each_kind
@pytest.mark.parametrize("batch_first", [False, True])
def test_outputs_have_pytorchs_strides_and_own_their_memory(kind, batch_first):
    def outputs(layer):
        y, state = layer.requires_grad_(False)(torch.ones(4, 2, 3))
        for tensor in (y, *parts(state)):
            tensor.untyped_storage().resize_(1000)
        return y.stride(), torch.nn.functional.dropout(y)

    assert_same(map(outputs, twins(kind, torch.float32, batch_first=batch_first)), 1e-6)


@each_kind
@pytest.mark.parametrize("lengths", [None, [3, 3], [3, 1]])
@pytest.mark.parametrize("x_type", ["float32", "bfloat16"])
@pytest.mark.parametrize("state_type", [None, "float32", "bfloat16"])
def test_types_follow_autocast(kind, lengths, x_type, state_type):
    def run(layer):
        x = torch.randn(3, 2, 3).to(getattr(torch, x_type)).requires_grad_()
        state = state_type and first_state(layer, x.detach(), 2)
        state = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda part: part.to(getattr(torch, state_type)), state
        )
        with torch.autocast("cpu", torch.bfloat16):
            result = layer(rnn.pack_padded_sequence(x, lengths) if lengths else x, state)
        return result, torch.autograd.grad(flat(result).sum(), [x, *layer.parameters()])

    if kind == "LSTM" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("PyTorch's own LSTM needs oneDNN's bfloat16 here")
    assert_same(map(run, twins(kind, torch.float32)), 5e-2)


class Residual(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return x[:, :, :2] + self.layer(x)[0][:, :, :2]


CAPTURES = {
    "script": lambda model, x: torch.jit.script(model),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.parametrize(("kind", "how"), [("GRU", "script"), *(("LSTM", c) for c in CAPTURES)])
def test_captured_programs(kind, how):
    capture = CAPTURES[how]
    examples = torch.randn(2, 4, 2, 3).double()
    assert_same(capture(Residual(layer), examples[0])(examples[1]) for layer in twins(kind))


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_onnx_by_tracing(kind):
    ours, theirs = map(Residual, twins(kind, torch.float32))
    examples = torch.randn(2, 4, 2, 3)
    assert_same([through_onnx(ours, examples[0])(examples[1]), theirs(examples[1])], 1e-5)


class WithOffsets(Residual):
    def forward(self, x, offsets):
        return flat(self.layer(x, offsets=offsets))


@pytest.mark.parametrize(
    ("kind", "how"), [("LSTM", "trace"), ("GRU", "export"), ("GRU", "onnx"), ("LSTM", "onnx")]
)
def test_a_captured_program_follows_other_offsets(kind, how):
    model = WithOffsets(next(twins(kind, torch.float32, num_layers=2, bidirectional=True)))
    example = torch.randn(7, 3), torch.tensor([0, 3, 4, 7])
    if how == "export":
        shapes = [{0: torch.export.Dim.DYNAMIC}] * 2
        program = torch.export.export(model, example, dynamic_shapes=shapes).module()
    elif how == "onnx":
        program = through_onnx(model, *example, dynamic_axes={"input0": [0], "input1": [0]})
    else:
        program = torch.jit.trace(model, example)
    other = torch.randn(9, 3), torch.tensor([0, 1, 1, 7, 9])
    assert_same([program(*other), model(*other)], 1e-5)


@each_kind
@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]])
def test_a_batch_with_no_rows_is_handed_over_too(kind, offsets):
    layer, x = next(twins(kind)), torch.ones(0, 3).double()
    state = first_state(layer, torch.ones(3).double(), len(offsets) - 1)
    with torch.autograd.forward_ad.dual_level():
        handed_over = layer(x, state, offsets=offsets)
    assert_same([handed_over, layer(x, state, offsets=offsets)])
    assert_same([handed_over[1], state])


@pytest.mark.parametrize("offsets", [[1, 7], [0, 6], [0, 5, 3, 7], [0, 8]])
def test_offsets_are_checked_when_handed_over(offsets):
    with pytest.raises(RuntimeError, match="offsets must start at 0"):
        torch.func.grad(lambda x: sktorch.GRU(3, 3)(x, offsets=offsets)[0].sum())(torch.ones(7, 3))


@each_kind
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight_hh_l0", 0.5),
        lambda layer: torch.nn.utils.parametrizations.weight_norm(layer, "weight_ih_l0"),
        lambda layer: torch.nn.utils.weight_norm(layer, "weight_hh_l0"),
        lambda layer: setattr(layer, "bias_hh_l0", layer.bias_ih_l0),
        lambda layer: setattr(layer.weight_ih_l0, "data", layer.weight_ih_l0.T.contiguous().T),
    ],
    ids=["pruned", "parametrized", "weight_norm", "tied", "transposed"],
)
def test_changed_weights(kind, change):
    def run(layer):
        change(layer)
        return USES["gradient_penalty"](model := Subject(layer, *FORMS["padded"])), USES["trained"](
            model
        )

    assert_same(map(run, twins(kind)))


def test_complex_numbers():
    x = torch.randn(4, 2, 3, dtype=torch.complex128)
    assert_same(layer(x) for layer in twins("GRU", torch.complex128))


@each_kind
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "spoil", [lambda w: w.float(), lambda w: w[:, :1], lambda w: w[1:], lambda w: w.ravel()]
)
@pytest.mark.parametrize("name", ["weight_ih_l1", "weight_hh_l1", "weight_hh_l0"])
def test_a_weight_that_does_not_fit_is_refused(kind, form, spoil, name):
    model = Subject(next(twins(kind, num_layers=2)), *FORMS[form])
    setattr(model.layer, name, torch.nn.Parameter(spoil(getattr(model.layer, name).detach())))
    with pytest.raises((RuntimeError, ValueError)):
        model(model.input())


def test_compile_keeps_the_kernels_where_it_admits_recurrent_layers():
    model, graphs = WithOffsets(next(twins("projected", num_layers=2))), []

    def record(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    program = torch.compile(model, backend=record, fullgraph=True, dynamic=True)
    for offsets in ([0, 2, 2, 2, 7], [0, 1, 1, 4, 4, 9]):
        arguments = torch.randn(offsets[-1], 3).double(), torch.tensor(offsets)
        with torch._dynamo.config.patch(allow_rnn=True, error_on_recompile=True):
            results = program(*arguments), model(*arguments)
        assert_same(torch.autograd.grad(y.sin().sum(), model.parameters()) for y in results)
    assert "seqkern.layers" in graphs[-1]


@each_kind
def test_checkpointing_frees_what_backward_would_keep(kind):
    layer, x = next(twins(kind)), torch.ones(100, 100, 3).double()

    def kept(call):
        call(x[:1])
        tracemalloc.start()  # it sees NumPy's memory, where the saved rows are, and not PyTorch's
        result = call(x)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert result[0].requires_grad
        return size

    assert kept(lambda x: checkpoint(layer, x, use_reentrant=False)) < kept(layer) / 20
